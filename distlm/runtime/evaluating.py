"""Networks on a mesh, for `eval`. This process reads the text, and holds none of their weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

from distlm.config.schema import EvalConfig, TrainConfig
from distlm.corpus.examples import Examples
from distlm.errors import Interrupted
from distlm.model.stored_network import StoredNetwork
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh, Seat
from distlm.runtime.checks import Needs
from distlm.runtime.site import Site
from distlm.runtime.sizing import check_shards
from distlm.scoring.loading import Runner
from distlm.scoring.models import Terms
from distlm.scoring.neural import Network, NeuralModel
from distlm.training.crew import Crew
from distlm.training.worker import set_up_torch


@contextmanager
def on_mesh(config: EvalConfig) -> Iterator[Runner]:
    """The workers start when the first network needs them."""
    layout = Layout(config.parallel.vocab, config.parallel.data, config.parallel.threads)
    with Site(TrainConfig(ray=config.ray)) as site, ExitStack() as stack:

        @cache
        def crew() -> Crew:
            site.check(layout)
            found = stack.enter_context(site.crew(layout, "packed", Needs()))
            found.build(_Worker)
            return found

        def run(stored: StoredNetwork) -> Network:
            check_shards(layout.vocab, stored.softmax, stored.vocab_size)
            return _Spread(stored, crew(), site.stop)

        yield run


class _Spread(Network):
    def __init__(self, stored: StoredNetwork, crew: Crew, signalled: Callable[[], bool]) -> None:
        super().__init__(stored)
        self._crew, self._signalled, self._number = crew, signalled, crew.call("load", stored)[0]

    def terms(self, examples: Examples) -> Terms:
        if self._signalled():
            raise Interrupted("stopped before the end; run the same command again")
        by_data_shard = self._crew.call("terms", self._number, examples)[:: self._crew.layout.vocab]
        return Terms(*map(np.concatenate, zip(*by_data_shard, strict=True)))


class _Worker:
    def __init__(self, seat: Seat) -> None:
        set_up_torch(seat.layout)
        self._mesh, self._networks = Mesh(seat), list[NeuralModel]()

    def load(self, stored: StoredNetwork) -> int:
        stored.folder.trust()
        self._networks.append(NeuralModel(stored, self._mesh.vocab))
        return len(self._networks) - 1

    def terms(self, number: int, examples: Examples) -> Terms:
        return self._networks[number].terms(examples.take(self._mesh.data.share(examples.size)))

    def waited_seconds(self) -> float:
        return self._mesh.vocab.waited_seconds()
