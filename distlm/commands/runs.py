"""`distlm status`, `report` and `sync` read run folders."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distlm.config.schema import SyncConfig
from distlm.experiments.report import Comparison, compare
from distlm.runs.mirror import how_to_open
from distlm.runs.run_folder import read_status
from distlm.runs.sync import sync as send
from distlm.store.folder import Folder
from distlm.tables import as_csv


class Report(NamedTuple):
    comparisons: list[Comparison]
    folder: Folder
    files: list[str]


def status(run: str) -> tuple[Folder, dict[str, Any]]:
    folder = Folder(run)
    if folder.is_folder():
        folder.kind()  # refuses a format from a newer distlm
    return folder, read_status(folder)


def report(runs: Sequence[str], out: str) -> Report:
    return write_report([Folder(run) for run in runs], Folder.for_output(out))


def write_report(runs: Sequence[Folder], out: Folder) -> Report:
    from distlm.experiments.plots import plot_curves  # only a report needs matplotlib

    comparisons = compare(runs)
    out.put("report.csv", as_csv([{"data": each.title, **row} for each in comparisons for row in each.rows]))
    panels = {each.title: each.curves for each in comparisons if each.curves}
    return Report(comparisons, out, ["report.csv", *(plot_curves(panels, out) if panels else [])])


def sync(run: str, config: SyncConfig) -> tuple[Folder, int, str | None]:
    """Send MLflow what it lacks of a run. Return the folder, the number of rows sent, and how to see them."""
    folder = Folder(run)
    tracking, rows = send(folder, config.tracking)
    return folder, rows, how_to_open(folder, tracking)
