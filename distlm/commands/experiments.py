"""`distlm bench` times the trainer and its baselines, and `reproduce` builds the paper's Table 1."""

from collections.abc import Sequence
from typing import NamedTuple

from distlm.commands.prepare import prepare_standard
from distlm.config.compose import Settings
from distlm.config.schema import BenchConfig, PrepareConfig, TrainConfig
from distlm.data.dataset import Dataset
from distlm.data.standard import BROWN, is_address
from distlm.runtime.cluster import Cluster
from distlm.store.folder import Folder
from distlm.store.ledger import ResultFolder
from distlm.store.run_folder import MIRRORS
from distlm.studies.bench import MEASUREMENTS, OUT_OF_MEMORY, run_bench
from distlm.studies.grid import points
from distlm.studies.results import PUBLISHED, publish
from distlm.studies.table1 import SCORES, Table1
from distlm.tables import Row, as_csv
from distlm.tracking.mirror import how_to_open


class BenchResult(NamedTuple):
    summary: str
    mlflow: str | None
    failed: bool
    """Whether a point failed for any reason but a lack of memory, which counts as a measurement."""


def bench(data: Sequence[str], out: str, config: BenchConfig) -> BenchResult:
    folder = ResultFolder(Folder.for_output(out), [MEASUREMENTS, *PUBLISHED], later=[MIRRORS])
    datasets = [Dataset(Folder(path)) for path in data or config.data_paths]
    with Cluster(config) as cluster:
        cluster.await_nodes()
        units = cluster.gpus if config.device == "cuda" else cluster.cores
        grid = points(config, datasets, units, cluster.hardware.cores)
        cluster.check(max((point.layout for point in grid), key=lambda each: (each.workers, each.cores)))
        measured = run_bench(config, grid, cluster, folder)
    summary = publish(config, measured, folder)
    failures = {each["failure"] for repeats in measured.values() for each in repeats if "failure" in each}
    return BenchResult(summary, how_to_open(folder, config.tracking), bool(failures - {OUT_OF_MEMORY}))


def reproduce(
    source: str | None, out: str, settings: Settings[TrainConfig]
) -> tuple[Folder, list[Row] | None]:
    """Return the folder and the table's rows, or None for the rows if a limit paused the training.

    `source` is prepared data or the Brown corpus's archive. Without it, the archive is downloaded.
    """
    folder = ResultFolder(Folder.for_output(out), [SCORES, "table.csv"])
    table = Table1(folder, settings)
    if source and not is_address(source) and Folder(source).is_folder():
        data = Dataset(Folder(source))
    else:
        config = Settings(PrepareConfig, BROWN.settings).load()
        data = prepare_standard(BROWN, source, folder / "data", config).data
    if (rows := table.rows(data)) is not None:
        folder.put("table.csv", as_csv(rows))
    return folder, rows
