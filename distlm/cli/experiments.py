"""The commands that predict and measure: `plan`, `bench` and `reproduce`."""

import json
import logging
from typing import Annotated

from typer import Option

from distlm.cli.arguments import CommandLine, Json, takes_settings
from distlm.cli.runs import print_mlflow
from distlm.config.schema import BenchConfig, PlanConfig, PrepareConfig, TrainConfig
from distlm.config.unused import warn_of_unused
from distlm.config.values import as_time
from distlm.errors import DistlmError, UserError
from distlm.parallel.layout import Hardware, Layout
from distlm.tables import as_csv, as_text

_CORES_A_GPU = 8

log = logging.getLogger(__name__)


@takes_settings("DATA...", "Prepared data, settings as for train, and cluster.*.")
def plan(line: CommandLine, as_json: Json = False) -> None:
    """Predict a run's speed and memory, and recommend settings.

    \b
    Example:
      distlm plan data/corpus model=mlp9 cluster.nodes=4 cluster.cores=16 cluster.link_gbps=10
      distlm plan data/corpus train.budget=1h device=cuda cluster.gpus=8
    """
    settings = line.settings(PlanConfig, data=line.paths)
    config = settings.unchecked()
    if not config.data_paths:
        raise UserError("give prepared data: distlm plan DATA")
    if config.parallel.scheme != "mesh":
        raise UserError("plan has a model of the mesh only; measure hogwild with distlm bench")
    from distlm.config.compose import AUTOMATIC
    from distlm.data.dataset import Dataset
    from distlm.planning.costs import TYPICAL_GPU_TFLOPS, Speeds
    from distlm.planning.layouts import check_layout
    from distlm.planning.planner import COLUMNS, Planner, calibrate, slowness
    from distlm.planning.recipe import explained, speed_up
    from distlm.step.schedule import epochs_of
    from distlm.training.request import fill_in

    on_cpus, gpu_slowness = config.device == "cpu", TYPICAL_GPU_TFLOPS / config.cluster.gpu_tflops
    request = fill_in(
        settings,
        _planned_hardware,
        lambda trial, counts, _: slowness(trial, counts, Layout()) if on_cpus else gpu_slowness,
    )
    config, data = request.config, Dataset.at(request.config.data_paths)
    check_layout(config, data.vocab_size)
    counts, hardware = data.counts(), _planned_hardware(config)
    speeds = calibrate(config, counts) if on_cpus else Speeds.typical("cuda", gpu_slowness)
    rows, best = Planner(config, counts, hardware, speeds).plan(is_automatic := request.recipe in AUTOMATIC)
    if on_cpus and is_automatic and config.optimizer.name == "muon":  # Only there is a batch's cost known.
        best["speed_up"] = speed_up(config, counts, best["tokens_per_second"], speeds)
    if request.choices:
        log.info("%s", explained(request.choices))
    warn_of_unused(config, request.typed)

    if as_json:
        return print(json.dumps({"predictions": rows, "recommended": best}))
    epochs, budget = epochs_of(config, data.tokens("train")), config.train.budget
    length = f"{as_time(budget)} on" if budget else f"{epochs:.4g} epoch{'s' * (epochs != 1)} of"
    work = f"{length} {data.tokens('train'):,} tokens, V={data.vocab_size:,}"
    node = f"{hardware.cores} cores like this machine's, {hardware.node_bytes / 2**30:.0f} GiB a node"
    if not on_cpus:
        cards = f"{config.cluster.gpus} GPU{'s' * (config.cluster.gpus > 1)}"
        kind = f"{config.cluster.gpu_tflops:g} TFLOP/s and {config.cluster.gpu_gib:g} GiB"
        node = f"{hardware.cores} cores, with {cards} of {kind} a node"
    print(f"Predicted for {work}, on {hardware.nodes} x {node}")
    note = ", ".join(filter(None, ("recommended", best["note"])))
    print(as_text([*(row for row in rows if row != best), best | {"note": note}], COLUMNS))
    print("A layout is vocabulary shards x data shards x threads. Hours leave validation out.")
    if any("extrapolated" in row["note"] for row in (*rows, best)):
        print("Extrapolated rows go beyond the two cores on which these predictions were checked.")
    if hardware.gpus > hardware.nodes * hardware.cores:
        print("Each GPU needs a core, so some of these would stay idle.")
    if not on_cpus:
        print("A GPU's speed is an unchecked guess. Measure the recommended settings with distlm bench.")
    if "speed_up" in best and hardware.nodes * hardware.cores > 1:
        print(f"The run reaches its perplexity {best['speed_up']:.3g} times as soon as one core would.")
    print("Recommended:", *best["overrides"])


def _planned_hardware(config: PlanConfig) -> Hardware:
    from distlm.machine import local_cores, topology, total_bytes

    cluster = config.cluster
    memory = cluster.memory_gib * 2**30 if cluster.memory_gib else total_bytes()
    cores, built = (cluster.cores, None) if cluster.cores else (local_cores(), topology())
    gpus = cluster.nodes * cluster.gpus * (config.device == "cuda")
    if gpus and not cluster.cores:  # The machine that plans is seldom one of the GPUs' nodes.
        cores, built = _CORES_A_GPU * cluster.gpus, None
    return Hardware(cluster.nodes, cores, cluster.link_gbps, memory, built, gpus, cluster.gpu_gib * 2**30)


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
      distlm bench data/corpus 'bench.budgets=[25s,100s]'    # perplexities, beside an LSTM and a transformer
    """
    settings = line.settings(BenchConfig, data=line.paths)
    budgets = settings.unchecked().bench.budgets  # A mistyped setting is refused before the slow imports.
    from distlm.studies.bench import OUT_OF_MEMORY, run_bench
    from distlm.studies.race import race
    from distlm.studies.results import bench_folder, publish
    from distlm.tracking.mirror import how_to_open
    from distlm.training.request import fill_in_bench

    if budgets:
        return print(race(settings, bench_folder(out)))
    config, folder = fill_in_bench(settings), bench_folder(out)
    measured = run_bench(config, folder)
    print(publish(config, measured, folder))
    print_mlflow(how_to_open(folder, config.tracking))
    failures = {repeat.get("failure") for repeats in measured.values() for repeat in repeats}
    if failures - {None, OUT_OF_MEMORY}:  # A lack of memory counts as a measurement.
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
    if fixed := [text for text in line.overrides if text.lstrip("+~").startswith(("model=", "recipe"))]:
        raise UserError(f"the table chooses its own models; drop {fixed[0]}")
    from distlm.config.compose import Settings
    from distlm.data.dataset import Dataset
    from distlm.data.standard import BROWN, is_address
    from distlm.store.folder import Folder
    from distlm.store.results import ResultFolder
    from distlm.studies.table1 import COLUMNS, RECIPE, SCORES, Table1
    from distlm.tools.prepare import prepare

    settings = line.settings(TrainConfig, [RECIPE])
    folder = ResultFolder(Folder.for_output(out), [SCORES, "table.csv"])
    table = Table1(folder, settings)
    if line.paths and not is_address(line.paths[0]) and Folder(line.paths[0]).is_folder():
        data = Dataset.at(line.paths)
    else:
        brown = Settings(PrepareConfig, BROWN.settings, implied=BROWN.settings)
        data = prepare(line.paths, {}, (folder / "data").location, brown, BROWN).data
    if (rows := table.rows(data)) is None:
        return print(f"{folder}: paused; the same command goes on, if its limits allow")
    folder.put("table.csv", as_csv(rows))
    print(as_text(rows, COLUMNS))
    print(f"Perplexities. KN5 is the Kneser-Ney 5-gram. The table is in {folder / 'table.csv'}")
