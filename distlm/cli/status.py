import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distlm.cli.arguments import Json

if TYPE_CHECKING:
    from distlm.store.folder import Folder


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")], as_json: Json = False
) -> None:
    """Show where a run has got to.

    \b
    Example:
      distlm status runs/first
    """
    from distlm.runs.run_folder import read_status
    from distlm.store.folder import Folder

    folder = Folder(run)
    if folder.is_folder():
        folder.kind()  # which refuses a newer format
    status = read_status(folder)
    if as_json:
        print(json.dumps(status))
        return
    print(headline(folder, status))
    if layout := status["layout"]:
        print(f"layout: {layout['vocab']} vocabulary x {layout['data']} data shards")
    print(f"restarts: {status['restarts']}")
    for worker in status["workers"] if status["state"] == "running" else ():
        print(f"worker {worker['rank']}: process {worker['pid']} on {worker['node']}")
    if failure := status.get("last_failure"):
        print(f"last restarted because: {failure}")
    if error := status.get("error"):
        print(f"cause: {error}")


def headline(run: "Folder", status: dict[str, Any]) -> str:
    line = f"{run}: {status['state']} at step {status['step']:,}"
    if total := status.get("total_steps"):
        line += f" of {total:,}"
    if best := status.get("best"):
        line += f"; best validation perplexity {best['valid_perplexity']:.2f}, at step {best['step']:,}"
    return line
