from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from distlm.store.folder import Folder


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or folders of runs.")],
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for the table and the plots.")
    ] = "report",
) -> None:
    """Compare runs, in a table and with learning curves.

    \b
    Example:
      distlm report runs/sweep runs/first --out report
    """
    from distlm.store.folder import Folder

    report([Folder(run) for run in runs], Folder.for_output(out))


def report(runs: Sequence["Folder"], out: "Folder") -> None:
    from distlm.experiments.plots import plot_curves
    from distlm.experiments.report import RESULTS, compare
    from distlm.tables import Column, as_csv, as_text

    comparisons = compare(runs)
    out.put("report.csv", as_csv([{"data": each.title, **row} for each in comparisons for row in each.rows]))
    panels = {each.title: each.curves for each in comparisons if each.curves}
    written = ["report.csv", *(plot_curves(panels, out) if panels else [])]
    for each in comparisons:
        print(
            each.title, as_text(each.rows, [*(Column(key, key) for key in each.keys), *RESULTS]), "", sep="\n"
        )
    if len(comparisons) > 1:
        print("Perplexities on different vocabularies or data cannot be compared, and are ranked apart.")
    print(f"In {out}: {', '.join(written)}")
