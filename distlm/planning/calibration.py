"""This machine's speeds for the cost model, from a few seconds of real steps on small vocabularies."""

import time
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from distlm.config.schema import TrainConfig
from distlm.corpus.examples import Examples
from distlm.machine import local_cores
from distlm.network.encoders import encoder_size
from distlm.network.tuned import denormals_flushed
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh, WorkerContext
from distlm.planning.costs import Job, Speeds, Work
from distlm.training.optimizers import OPTIMIZERS
from distlm.training.schedule import Rate
from distlm.training.shard import Shard
from distlm.training.updater import Updater

_MOST_WEIGHTS = 4_000_000
_ROUNDS, _TURN_SECONDS = 5, 0.1
_PROBES = (  # softmax, share of the largest vocabulary, batch size
    ("exact", 1 / 64, 128),
    ("exact", 1 / 64, 1024),
    ("exact", 1, 64),
    ("exact", 1 / 2, 1024),
    ("sampled", 1, 256),
    ("sampled", 1, 2048),
    ("exact", 1, 256),
)
_PRIOR_WEIGHT = 0.05


def calibrate(config: TrainConfig, counts: np.ndarray) -> Speeds:
    """Fit the price of each kind of work to steps of this model. Probes take turns, to share the noise."""
    largest, probes = max(_MOST_WEIGHTS // encoder_size(config.model)[0], 256), []
    for name, share, size in _PROBES:
        probe = replace(
            config,
            model=replace(config.model, subwords=False),  # the made-up words have no spelling
            softmax=replace(config.softmax, name=name),
            train=replace(config.train, batch_size=size),
        )
        probes.append(_Probe(probe, np.resize(counts, int(largest * share)) + 0.1))
    turns = [*((probe, 1) for probe in probes), (probes[-1], min(local_cores(), 2))]
    threads_before = torch.get_num_threads()
    try:
        *seconds, with_two = np.median(
            [[probe.seconds(threads) for probe, threads in turns] for _ in range(_ROUNDS)], axis=0
        )
        torch.set_num_threads(1)
        copy_rate = _copy_rate()
    finally:
        torch.set_num_threads(threads_before)

    prices, work = fit_prices([probe.work for probe in probes], seconds), probes[-1].work
    threaded = work.product * prices.product + work.update * prices.update
    gain = threaded / max(with_two - (seconds[-1] - threaded), 1e-9) - 1
    typical = Speeds().thread_gain  # counts for half, as a small difference of two timings is noisy
    return Speeds(
        prices, (float(np.clip(gain, 0, 1)) + typical) / 2 if local_cores() > 1 else typical, copy_rate
    )


def fit_prices(works: list[Work], seconds: list[float]) -> Work:
    """Least squares on relative errors. What the timings cannot tell apart keeps its typical proportions."""
    typical = np.array(Speeds().seconds)
    shares = np.array(works) * typical / np.array(seconds)[:, None]
    overall = 1 / np.median(shares.sum(axis=1))
    system = np.vstack([shares * overall, _PRIOR_WEIGHT * np.eye(len(typical))])
    wanted = np.concatenate([np.ones(len(seconds)), np.full(len(typical), _PRIOR_WEIGHT)])
    return Work(*(np.linalg.lstsq(system, wanted)[0].clip(0.05) * overall * typical).tolist())


class _Probe:
    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        mesh = Mesh(WorkerContext(Layout()))
        self.work, self._shard = Job(config, counts).work(Layout()), Shard(config, counts, mesh)
        self._updater = Updater(self._shard.parameters, OPTIMIZERS[config.optimizer.name](), mesh.data)
        self._edges = np.cumsum(counts / counts.sum())[:-1]
        self._shape = (config.train.batch_size, config.model.order)
        self._step = 0

    def seconds(self, threads: int) -> float:
        """A step's time, leaving out the first, which warms the caches."""
        torch.set_num_threads(threads)
        times: list[float] = []
        with denormals_flushed():
            while len(times) < 2 or sum(times[1:]) < _TURN_SECONDS:
                self._step += 1
                words = np.searchsorted(self._edges, np.random.default_rng(self._step).random(self._shape))
                start = time.perf_counter()
                with self._updater.step(Rate(self._step, 1e-4, 0.9999)) as gradients:
                    self._shard.step(self._step, Examples(words[:, 1:], words[:, 0]), gradients)
                times.append(time.perf_counter() - start)
        return median(times[1:])


def _copy_rate() -> float:
    source, target, seconds = torch.ones(2**24), torch.ones(2**24), []
    for _ in range(5):
        start = time.perf_counter()
        target += source
        seconds.append(time.perf_counter() - start)
    return source.nbytes / median(seconds)
