"""The commands that predict and measure: `plan`, `bench` and `reproduce`."""

import json
from typing import Annotated

from typer import Option

from distlm.cli.arguments import Json
from distlm.cli.runs import print_mlflow
from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import BenchConfig, PlanConfig, TrainConfig
from distlm.config.units import as_time
from distlm.errors import DistlmError, UserError
from distlm.tables import as_text


@takes_settings("DATA...", "Prepared data, settings as for train, and cluster.*.")
def plan(line: CommandLine, as_json: Json = False) -> None:
    """Predict a run's speed and memory, and recommend settings.

    \b
    Example:
      distlm plan data/corpus model=mlp9 cluster.nodes=4 cluster.cores=16 cluster.link_gbps=10
    """
    settings = line.settings(PlanConfig, data=line.paths)
    config = settings.unchecked()
    if not config.data_paths:
        raise UserError("give prepared data: distlm plan DATA")
    if (config.device, config.parallel.scheme) != ("cpu", "mesh"):
        raise UserError("plan has a model of a mesh of CPUs only; measure GPUs and hogwild with distlm bench")
    from distlm.commands.plan import plan
    from distlm.planning.planner import COLUMNS
    from distlm.step.schedule import epochs_of

    rows, best, data, hardware, config = plan(settings)
    memory = hardware.node_bytes
    if as_json:
        return print(json.dumps({"predictions": rows, "recommended": best}))
    epochs, budget = epochs_of(config, data.tokens("train")), config.train.budget
    length = f"{as_time(budget)} on" if budget else f"{epochs:.4g} epoch{'s' * (epochs != 1)} of"
    work = f"{length} {data.tokens('train'):,} tokens, V={data.vocab_size:,}"
    nodes = f"{hardware.nodes} x {hardware.cores} cores like this machine's, {memory / 2**30:.0f} GiB a node"
    print(f"Predicted for {work}, on {nodes}")
    note = ", ".join(filter(None, ("recommended", best["note"])))
    print(as_text([*(row for row in rows if row != best), best | {"note": note}], COLUMNS))
    print("A layout is vocabulary shards x data shards x threads. Hours leave validation out.")
    if any("extrapolated" in row["note"] for row in (*rows, best)):
        print("Extrapolated rows go beyond the two cores on which these predictions were checked.")
    print("Recommended:", *best["overrides"])


@takes_settings("[DATA]...", "Prepared data, or none for made-up words; settings as for train, and bench.*.")
def bench(
    line: CommandLine,
    out: Annotated[
        str, Option(metavar="DIR", help="The folder for measurements, tables and plots.")
    ] = "bench",
) -> None:
    """Time the trainer and PyTorch baselines. The same command again goes on.

    \b
    Example:
      distlm bench model=mlp9 'bench.layouts=[1x1,2x1]' 'bench.vocab_sizes=[20000,200000]'
      distlm bench data/corpus 'bench.softmaxes=[exact,sampled]' bench.repeats=5 bench.seconds=2
    """
    settings = line.settings(BenchConfig, data=line.paths)
    settings.unchecked()  # A mistyped setting is refused before the slow imports.
    from distlm.commands.experiments import bench
    from distlm.training.request import fill_in_bench

    result = bench(line.paths, out, fill_in_bench(settings))
    print(result.summary)
    print_mlflow(result.mlflow)
    if result.failed:
        raise DistlmError("some points failed; the same command tries them again")


@takes_settings(
    "[ARCHIVE|DATA]",
    "NLTK's brown.zip, downloaded if left out, or other prepared data; settings as for train.",
)
def reproduce(
    line: CommandLine,
    out: Annotated[
        str, Option(metavar="DIR", help="The folder for the data, the models and the table.")
    ] = "table1",
) -> None:
    """Reproduce the paper's Table 1. The same command again goes on.

    \b
    Example:
      distlm reproduce brown.zip --out table1
    """
    if len(line.paths) > 1:
        raise UserError("give one archive at most: distlm reproduce [ARCHIVE] --out DIR")
    if fixed := [each for each in line.overrides if each.lstrip("+~").startswith(("model=", "recipe"))]:
        raise UserError(f"the table chooses its own models; drop {fixed[0]}")
    from distlm.commands.experiments import reproduce
    from distlm.studies.table1 import COLUMNS, RECIPE

    folder, rows = reproduce(next(iter(line.paths), None), out, line.settings(TrainConfig, [RECIPE]))
    if rows is None:
        return print(f"{folder}: paused; the same command goes on, if its limits allow")
    print(as_text(rows, COLUMNS))
    print(f"Perplexities. KN5 is the Kneser-Ney 5-gram. The table is in {folder / 'table.csv'}")
