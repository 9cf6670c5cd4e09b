"""This runs networks on a mesh for `eval`. The driver reads the text, and holds none of their weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

from distlm.config.schema import EvalConfig, TrainConfig
from distlm.data.examples import Examples
from distlm.errors import Interrupted
from distlm.model.inference import NeuralModel, NeuralModelBase, Terms
from distlm.model.softmax import check_shards
from distlm.model.stored import StoredNetwork
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh, WorkerContext
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.group import WorkerGroup
from distlm.runtime.local_group import set_up_torch
from distlm.scoring.loading import Runner


@contextmanager
def on_mesh(config: EvalConfig) -> Iterator[Runner]:
    """Yield a function that loads a network on the workers, which start when it is first called."""
    layout = Layout(config.parallel.vocab, config.parallel.data, config.parallel.threads, config.device)
    loaded: list[_ShardedModel] = []
    with Cluster(TrainConfig(ray=config.ray, device=config.device)) as cluster, ExitStack() as stack:

        @cache
        def group() -> WorkerGroup[_Worker]:
            cluster.check(layout)
            return stack.enter_context(cluster.group(layout, "packed", Requirements())).build(_Worker)

        def run(stored: StoredNetwork) -> NeuralModelBase:
            check_shards(layout.vocab, stored.vocab_size)
            # A load that fails leaves its number to the next, which replaces what some workers did load.
            loaded.append(_ShardedModel(len(loaded), stored, group(), cluster.stop))
            return loaded[-1]

        yield run


class _ShardedModel(NeuralModelBase):
    def __init__(
        self, number: int, stored: StoredNetwork, group: "WorkerGroup[_Worker]", signalled: Callable[[], bool]
    ) -> None:
        super().__init__(stored)
        self._group, self._signalled = group, signalled
        self._number = number
        group.call(lambda worker: worker.load(number, stored))

    def terms(self, examples: Examples) -> Terms:
        if self._signalled():
            raise Interrupted("stopped before the end; run the same command again")
        number = self._number  # so that the lambda does not carry `self` to the workers
        by_rank = self._group.call(lambda worker: worker.terms(number, examples))
        by_data_shard = by_rank[:: self._group.layout.vocab]
        return Terms(*map(np.concatenate, zip(*by_data_shard, strict=True)))

    def states(self, contexts: np.ndarray) -> np.ndarray:
        number = self._number
        by_rank = self._group.call(lambda worker: worker.states(number, contexts))
        return np.concatenate(by_rank[:: self._group.layout.vocab])


class _Worker:
    def __init__(self, context: WorkerContext) -> None:
        set_up_torch(context.layout)
        self._device = context.layout.device
        self._mesh, self._networks = Mesh.connect(context), dict[int, NeuralModel]()

    def load(self, number: int, stored: StoredNetwork) -> None:
        stored.folder.mark_reachable()
        self._networks.pop(number, None)
        self._networks[number] = NeuralModel(stored.on(self._device), self._mesh.vocab)

    def terms(self, number: int, examples: Examples) -> Terms:
        return self._networks[number].terms(examples.take(self._mesh.data.share(examples.size)))

    def states(self, number: int, contexts: np.ndarray) -> np.ndarray:
        share = self._mesh.data.share(len(contexts))
        return self._networks[number].states(contexts[share.start : share.stop])

    def waited_seconds(self) -> float:
        return self._mesh.vocab.waited_seconds()
