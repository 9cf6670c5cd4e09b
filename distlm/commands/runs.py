"""`distlm status`, `report` and `sync` read run folders."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from distlm.config.schema import SyncConfig
from distlm.config.units import seconds_in
from distlm.data.dataset import Dataset
from distlm.errors import UserError
from distlm.store.folder import Folder
from distlm.store.ledger import LEDGER, ResultFolder, adopt
from distlm.store.run_folder import REPORT, read_status
from distlm.tables import as_csv
from distlm.tracking.mirror import how_to_open
from distlm.tracking.sync import send_results
from distlm.tracking.sync import sync as send

if TYPE_CHECKING:
    from distlm.studies.report import Comparison

_TABLES = "report.csv", REPORT
_TABLE_START = re.compile(rb'data,|\[\s*{\s*"data":')


class Report(NamedTuple):
    comparisons: list["Comparison"]
    folder: Folder
    files: list[str]


def status(run: str) -> tuple[Folder, dict[str, Any]]:
    folder = Folder(run)
    if folder.is_folder():
        folder.kind()  # refuses a format from a newer distlm
    return folder, read_status(folder)


def report(places: Sequence[str], out: str, data: str | None = None, budget: str | None = None) -> Report:
    """Compare runs and models, and add the result to the MLflow run of each sweep among them."""
    folders, seconds = list(map(Folder, places)), None if budget is None else seconds_in("--budget", budget)
    if seconds is not None and not 0 < seconds < math.inf:
        raise UserError(f"--budget {budget} is not allowed: it must be above 0, and finite")
    results = report_folder(Folder.for_output(out))
    written = write_report(folders, results, Dataset(Folder(data)) if data else None, seconds)
    for folder in folders:
        if folder.is_folder() and folder.kind() in ("sweep", "run"):
            send_results(folder, written.folder)
    return written


def report_folder(folder: Folder, option: str = "--out") -> ResultFolder:
    """Open a folder for a report. It is refused if a report could replace one of the user's files."""
    # These import torch and matplotlib, which `status` does not need.
    from distlm.studies.figures import files_of
    from distlm.studies.report_plots import PLOTS

    names = [*_TABLES, *files_of(PLOTS)]
    if not folder.exists(LEDGER) and _holds_a_sweeps_report(folder):
        adopt(folder, names)
    return ResultFolder(folder, names, option)


def _holds_a_sweeps_report(folder: Folder) -> bool:
    """A stored sweep must resume, even if its report is from a release that kept no ledger."""
    tables = [folder.get(name) for name in _TABLES if folder.is_file(name)]
    return bool(tables) and all(map(_TABLE_START.match, tables)) and folder.kind() == "sweep"


def write_report(
    places: Sequence[Folder], out: ResultFolder, data: Dataset | None = None, budget: float | None = None
) -> Report:
    from distlm.studies.report import compare
    from distlm.studies.report_plots import plot_report

    comparisons = compare(places, data, budget)
    out.put("report.csv", as_csv([{"data": each.title, **row} for each in comparisons for row in each.rows]))
    out.put_json(REPORT, [each.as_json() for each in comparisons])
    return Report(comparisons, out, [*_TABLES, *plot_report(comparisons, out)])


def sync(run: str, config: SyncConfig) -> tuple[Folder, int, str | None]:
    """Send MLflow what it lacks of a run. Return the folder, the number of rows sent, and how to see them."""
    folder = Folder(run)
    tracking, rows = send(folder, config.tracking)
    return folder, rows, how_to_open(folder, tracking)
