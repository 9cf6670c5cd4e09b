"""Calibration measures this machine's prices for the cost model, by a few seconds of real steps."""

import time
from dataclasses import replace
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distlm.config.schema import TrainConfig
from distlm.data.examples import Examples
from distlm.model.size import Size
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh
from distlm.planning.costs import Job, Speeds, Work
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.step.step import step_for

_MOST_WEIGHTS = 4_000_000
_ROUNDS, _TURN_SECONDS = 5, 0.1
# Each probe has a softmax, a share of the largest vocabulary that is tried, and a batch size.
_PROBES = (
    ("exact", 1 / 64, 32),
    ("exact", 1 / 64, 1024),
    ("exact", 1, 32),
    ("exact", 1 / 4, 256),
    ("sampled", 1, 128),
    ("sampled", 1, 4096),
)
_PRIOR_WEIGHT = 0.05


def calibrate(config: TrainConfig, counts: np.ndarray) -> Speeds:
    """Fit the price of each kind of work to steps of this model. Probes take turns, to share the noise."""
    largest, probes = max(_MOST_WEIGHTS // Size(config, counts).width, 256), []
    for name, share, size in _PROBES:
        probe = replace(
            config,
            device="cpu",
            model=replace(config.model, subwords=False),  # The made-up words have no spelling.
            softmax=replace(config.softmax, name=name),
            train=replace(config.train, batch_size=size, span=min(config.train.span, size)),
        )
        probes.append(_Probe(probe, np.resize(counts, int(largest * share)) + 0.1))
    seconds = np.median([[probe.seconds() for probe in probes] for _ in range(_ROUNDS)], axis=0)
    return Speeds(fit_prices([probe.work for probe in probes], seconds.tolist()))


def fit_prices(works: list[Work], seconds: list[float]) -> Work:
    """Minimise the relative errors. Prices that the timings cannot tell apart keep their typical ratios."""
    typical = np.array(Speeds().seconds)
    shares = np.array(works) * typical / np.array(seconds)[:, None]
    overall = 1 / np.median(shares.sum(axis=1))
    system = np.vstack([shares * overall, _PRIOR_WEIGHT * np.eye(len(typical))])
    wanted = np.concatenate([np.ones(len(seconds)), np.full(len(typical), _PRIOR_WEIGHT)])
    return Work(*(np.linalg.lstsq(system, wanted)[0].clip(0.05) * overall * typical).tolist())


class _Probe:
    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        self.work = Job(config, counts).work(Layout())
        self._step = step_for(Shard(config, counts, Mesh.alone()), threads=1)
        self._edges = np.cumsum(counts / counts.sum())[:-1]
        self._size, self._order, span = config.train.batch_size, config.model.order, config.train.span
        self._shape = -(-self._size // span), span + self._order - 1
        self._number = 0

    def seconds(self) -> float:
        """Return the time of a step on one thread. The first is left out, since it warms the caches."""
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < _TURN_SECONDS:
            self._number += 1
            spans = np.searchsorted(self._edges, np.random.default_rng(self._number).random(self._shape))
            words = sliding_window_view(spans, self._order, 1).reshape(-1, self._order)[: self._size, ::-1]
            start = time.perf_counter()
            plan = self._step.plan(self._number, Examples(words[:, 1:], words[:, 0]), 0)
            self._step.run(plan, Rate(self._number, 1e-4, 0.9999))
            times.append(time.perf_counter() - start)
        return median(times[1:])
