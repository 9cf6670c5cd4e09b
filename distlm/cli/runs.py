"""The commands that read run folders: `status`, `report` and `sync`."""

import json
import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from distlm.cli.arguments import CommandLine, Json, option, takes_settings
from distlm.config.schema import SyncConfig
from distlm.config.values import as_time, seconds_in
from distlm.errors import UserError
from distlm.parallel.layout import Layout
from distlm.tables import as_text, printable

if TYPE_CHECKING:
    from distlm.studies.report import Report


def status(run: Annotated[str, Argument(metavar="RUN", help="A run folder.")], as_json: Json = False) -> None:
    """Show where a run has got to.

    \b
    Example:
      distlm status runs/first
    """
    from distlm.store.folder import Folder
    from distlm.store.run_folder import read_status

    folder = Folder(run)
    if folder.is_folder():
        folder.kind()  # refuses a format from a newer distlm
    status = read_status(folder)
    if as_json:
        return print(json.dumps(status))
    print_headline(str(folder), status)
    is_running = status["state"] == "running"
    if "loss" in status:
        left = f"; about {as_time(status['seconds_left'])} left" if is_running else ""
        print(f"loss: {status['loss']:.3f}, at {status['tokens_per_second']:,.0f} tokens/s{left}")
    if node := status.get("slowest_node"):
        print(f"waiting: {status['waiting_share']:.0%} of a step; the slowest worker is on {printable(node)}")
    if layout := status["layout"]:
        print(f"layout: {Layout(layout['vocab'], layout['data'], layout['threads'])}")
    print(f"restarts: {status['restarts']}")
    for worker in status["workers"] if is_running else ():
        print(f"worker {worker['rank']}: process {worker['pid']} on {worker['node']}")
    if failure := status.get("last_failure"):
        print(f"last restarted because: {printable(failure)}")
    if error := status.get("error"):
        print(f"cause: {printable(error)}")


def report(
    runs: Annotated[list[str], Argument(metavar="RUN|MODEL...", help="Runs, models, or folders of them.")],
    out: str = option("DIR", "The folder for the table and the plots.", "report"),
    data: str | None = option("DATA", "The held-out text, if no run leads to it.", names="--data"),
    budget: str | None = option("TIME", "Say what size suits this much training."),
    as_json: Json = False,
) -> None:
    """Compare runs and models, with plots and a scaling law.

    \b
    Example:
      distlm report runs/sweep runs/first models/kn5 --out report --budget 1h
    """
    seconds = None if budget is None else seconds_in("--budget", budget)
    if seconds is not None and not 0 < seconds < math.inf:
        raise UserError(f"--budget {budget} is not allowed: it must be above 0, and finite")
    from distlm.data.dataset import Dataset
    from distlm.store.folder import Folder
    from distlm.studies.report import report_folder, write_report
    from distlm.tracking.mirror import send_results

    places, folder = list(map(Folder, runs)), report_folder(Folder.for_output(out))
    result = write_report(places, folder, Dataset(Folder(data)) if data else None, seconds)
    for place in places:
        if place.is_folder() and place.kind() in ("sweep", "run"):
            send_results(place, folder)
    if as_json:
        return print(json.dumps([comparison.as_json() for comparison in result.comparisons]))
    print_report(result, explain_law=budget is not None)


@takes_settings("RUN", "A run or a sweep, and tracking.* settings.")
def sync(line: CommandLine) -> None:
    """Send MLflow whatever it lacks of a run.

    \b
    Example:
      distlm sync runs/first tracking.uri=http://mlflow.example:5000
    """
    config = line.settings(SyncConfig).load()
    if len(line.paths) != 1:
        raise UserError("give one run folder: distlm sync RUN")
    from distlm.store.folder import Folder
    from distlm.tracking.mirror import how_to_open, sync

    folder = Folder(line.paths[0])
    tracking, rows = sync(folder, config.tracking)
    print(f"{folder}: sent {rows:,} missing rows of metrics")
    print(f"MLflow: {how_to_open(folder, tracking)}")


def print_headline(run: str, status: dict[str, Any]) -> None:
    line = f"{run}: {status['state']} at step {status['step']:,}"
    if total := status.get("total_steps"):
        line += f" of {total:,}"
    if best := status.get("best"):
        line += f"; best validation perplexity {best['valid_perplexity']:.2f}, at step {best['step']:,}"
    print(line)


def print_report(report: "Report", explain_law: bool = False) -> None:
    from distlm.studies.scaling_law import FEWEST_POINTS, FEWEST_VALUES

    no_law = (
        f"A scaling law needs {FEWEST_POINTS} finished runs that differ in size or length, "
        f"with {FEWEST_VALUES} sizes and {FEWEST_VALUES} lengths among them."
    )
    for comparison in report.comparisons:
        lines = [printable(comparison.title), as_text(comparison.rows, comparison.columns), *comparison.notes]
        if comparison.study:
            lines += comparison.study.lines()
        elif explain_law:
            lines.append(no_law)
        print(*lines, "", sep="\n")
    if len(report.comparisons) > 1:
        print(
            "Figures cannot be compared unless their held-out text is known to be the same, "
            "and to be folded alike, so these are ranked apart."
        )
    print(f"In {report.folder}: {', '.join(report.files)}")


def print_mlflow(where: str | None) -> None:
    if where:
        print(f"MLflow: {where}")
