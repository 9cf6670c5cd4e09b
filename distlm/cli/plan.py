import json

from distlm.cli.arguments import Json
from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError


@takes_settings("DATA...", "Prepared data, settings as for train, and cluster.*.")
def command(
    line: CommandLine,
    as_json: Json = False,
) -> None:
    """Predict a run's speed and memory, and recommend settings.

    \b
    Example:
      distlm plan data/corpus model=mlp9 cluster.nodes=4 cluster.cores=16 cluster.link_gbps=10
    """
    from distlm.config.schema import PlanConfig

    config = line.settings(PlanConfig, data=line.paths).load()
    if not config.data_paths:
        raise UserError("give prepared data: distlm plan DATA")
    if (config.device, config.parallel.scheme) != ("cpu", "mesh"):
        raise UserError("plan has a model of a mesh of CPUs only; measure GPUs and hogwild with distlm bench")

    import psutil

    from distlm.corpus.dataset import Dataset
    from distlm.machine import local_cores
    from distlm.parallel.layout import Hardware
    from distlm.planning.calibration import calibrate
    from distlm.planning.layouts import check_layout
    from distlm.planning.planner import COLUMNS, Planner
    from distlm.tables import as_text

    data, cluster = Dataset.at(config.data_paths), config.cluster
    check_layout(config, data.vocab_size)
    counts = data.counts()
    hardware = Hardware(cluster.nodes, cluster.cores or local_cores(), cluster.link_gbps)
    memory = cluster.memory_gib * 2**30 if cluster.memory_gib else psutil.virtual_memory().total
    rows, best = Planner(config, counts, hardware, memory, calibrate(config, counts)).plan()

    if as_json:
        print(json.dumps({"predictions": rows, "recommended": best}))
        return
    work = f"{config.train.epochs} epochs of {data.tokens('train'):,} tokens, V={data.vocab_size:,}"
    nodes = f"{hardware.nodes} x {hardware.cores} cores like this machine's, {memory / 2**30:.0f} GiB a node"
    print(f"Predicted for {work}, on {nodes}")
    note = ", ".join(filter(None, ("recommended", best["note"])))
    print(as_text([*(row for row in rows if row != best), best | {"note": note}], COLUMNS))
    print("A layout is vocabulary shards x data shards x threads. Hours leave validation out.")
    if any("extrapolated" in row["note"] for row in (*rows, best)):
        print("Extrapolated rows go beyond the two cores on which these predictions were checked.")
    print("Recommended:", *best["overrides"])
