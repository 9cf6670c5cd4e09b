from typing import Annotated

import typer

from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import DistlmError


@takes_settings("[DATA]...", "Prepared data, or none for made-up words; settings as for train, and bench.*.")
def command(
    line: CommandLine,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for measurements, tables and plots.")
    ] = "bench",
) -> None:
    """Time the trainer and PyTorch baselines. The same command again goes on.

    \b
    Example:
      distlm bench model=mlp9 'bench.layouts=[1x1,2x1]' 'bench.vocab_sizes=[20000,200000]'
      distlm bench data/corpus 'bench.softmaxes=[exact,sampled]' bench.repeats=5 bench.seconds=2
    """
    from distlm.config.schema import BenchConfig

    config = line.settings(BenchConfig).load()

    from distlm.corpus.dataset import Dataset
    from distlm.experiments.bench import OUT_OF_MEMORY, run_bench
    from distlm.experiments.grid import points
    from distlm.experiments.results import publish
    from distlm.runs.mirror import how_to_open
    from distlm.runtime.cluster import Cluster
    from distlm.store.folder import Folder

    folder = Folder.for_output(out)
    datasets = [Dataset(Folder(path)) for path in line.paths or config.data_paths]
    with Cluster(config) as cluster:
        cluster.await_nodes()
        grid = points(
            config,
            datasets,
            cluster.gpus if config.device == "cuda" else cluster.cores,
            cluster.hardware.cores,
        )
        cluster.check(
            max((point.layout for point in grid), key=lambda layout: (layout.workers, layout.cores))
        )
        measured = run_bench(config, grid, cluster, folder)
    print(publish(config, measured, folder))
    if where := how_to_open(folder, config.tracking):
        print(f"MLflow: {where}")
    if any(
        each.get("failure", OUT_OF_MEMORY) != OUT_OF_MEMORY for done in measured.values() for each in done
    ):
        raise DistlmError("some points failed; the same command tries them again")
