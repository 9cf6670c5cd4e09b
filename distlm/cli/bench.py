from typing import Annotated

import typer

from distlm.cli.arguments import Cfg, ConfigDir, ConfigName, Resolve, load_or_show, split_arguments
from distlm.errors import DistlmError


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DATA]... [KEY=VALUE]...",
            help="Prepared data, or none for made-up words; settings as for train, and bench.*.",
        ),
    ] = None,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for measurements, tables and plots.")
    ] = "bench",
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Time the trainer and PyTorch baselines. The same command again goes on.

    \b
    Example:
      distlm bench model=mlp9 'bench.layouts=[1x1,2x1]' 'bench.vocab_sizes=[20000,200000]'
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import BenchConfig

    paths, overrides = split_arguments(arguments)
    config = load_or_show(Settings(BenchConfig, overrides, config_dir, config_name), cfg, resolve)

    from distlm.corpus.dataset import Dataset
    from distlm.experiments.bench import OUT_OF_MEMORY, run_bench
    from distlm.experiments.grid import points
    from distlm.experiments.results import publish
    from distlm.runtime.site import Site
    from distlm.storage import Folder
    from distlm.tracking.mirror import how_to_open

    folder = Folder.for_output(out)
    datasets = [Dataset(Folder(path)) for path in paths or config.data_paths]
    with Site(config) as site:
        site.await_nodes()
        grid = points(
            config, datasets, site.gpus if config.device == "cuda" else site.cores, site.hardware.cores
        )
        site.check(max((point.layout for point in grid), key=lambda layout: (layout.workers, layout.cores)))
        measured = run_bench(config, grid, site, folder)
    print(publish(config, measured, folder))
    if where := how_to_open(folder, config.tracking):
        print(f"MLflow: {where}")
    if any(
        each.get("failure", OUT_OF_MEMORY) != OUT_OF_MEMORY for done in measured.values() for each in done
    ):
        raise DistlmError("some points failed; the same command tries them again")
