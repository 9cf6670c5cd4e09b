"""Two vocabulary shards against two-worker DistributedDataParallel: MLP9, batch 256, the same cores.

    python benchmarks/against_ddp.py DATA

The two take turns. distlm's rate is read from the metrics of a real run, so it includes reading data,
logging and the MLflow mirror. DDP is credited with the best of the plain and the chunked losses.
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial

from distlm.config.compose import Settings
from distlm.config.schema import ParallelConfig, TrainConfig
from distlm.experiments.baselines import Ddp
from distlm.runtime.driver import train
from distlm.runtime.signals import StopSignal
from distlm.runtime.site import Site
from distlm.storage import Folder
from distlm.tracking.run_folder import read_metrics

REPEATS, STEPS = 3, 400
SETTINGS = ["model=mlp9", "parallel.vocab=2", "parallel.threads=1", f"train.log_every={STEPS}"]


def distlm_rate(data: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*SETTINGS, f"train.max_steps={2 * STEPS}", f"tracking.uri=sqlite:///{folder}/mlflow.db"]
        train(Settings(TrainConfig, overrides, literals={"data": data, "run": f"{folder}/run"}).load())
        return read_metrics(Folder(folder) / "run")[0][-1]["tokens_per_second"]


def ddp_rate(data: str, chunk: int | None) -> float:
    config = Settings(TrainConfig, SETTINGS).load()
    with ExitStack() as stack:
        site = Site(ParallelConfig(vocab=1, data=2, threads=1), config.ray, 0, stack)
        with site.crew(partial(Ddp, config=config, data=Folder(data), chunk=chunk), StopSignal()) as crew:
            crew.call("train", range(1, 31))
            seconds = crew.call("train", range(31, 181))[0].seconds
    return len(seconds) * config.train.batch_size / sum(seconds)


def main(data: str) -> None:
    methods = {"distlm": distlm_rate}
    methods |= {f"DDP, chunk {chunk}": partial(ddp_rate, chunk=chunk) for chunk in (None, 64, 128)}
    rounds = [[measure(data) for measure in methods.values()] for _ in range(REPEATS)]
    medians = []
    for name, rates in zip(methods, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(rates))
        print(f"{name:18}{medians[-1]:10,.0f} tokens/s   of", *(f"{rate:,.0f}" for rate in rates))
    print(f"distlm is {medians[0] / max(medians[1:]):.2f} times as fast as the best DDP")


if __name__ == "__main__":
    main(sys.argv[1])
