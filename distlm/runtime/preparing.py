"""Where the tasks of `prepare` run: in this process, on a private Ray, or on the user's cluster."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from distlm.config.schema import PrepareConfig
from distlm.corpus import brown
from distlm.corpus.dataset import Dataset
from distlm.errors import Interrupted
from distlm.preparation.driver import Preparation
from distlm.preparation.workspace import Runner
from distlm.runtime import cluster
from distlm.runtime.machine import local_cores
from distlm.runtime.signals import StopSignal
from distlm.storage import Folder


def prepare(
    inputs: Sequence[str], held_out: Mapping[str, str], out: Folder, config: PrepareConfig
) -> Dataset:
    """A held-out split that is not given as a path is drawn from `inputs` by hash."""
    preparation = Preparation(inputs, held_out, out, config)
    if data := preparation.finished():
        return data
    with preparation.tidied(), _runner(preparation, config) as run:
        return preparation.carry_out(run)


def prepare_brown(archive: str | None, out: Folder, config: PrepareConfig) -> Dataset:
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: text.encode() for name, text in brown.splits(archive).items()}
        Folder(scratch).put_all(files)
        paths = {name: f"{scratch}/{name}" for name in files}
        return prepare([paths.pop("train")], paths, out, replace(config, workers=1))


@contextmanager
def _runner(preparation: Preparation, config: PrepareConfig) -> Iterator[Runner]:
    address, workers = cluster.address_of(config.ray), config.workers
    if workers is None and (preparation.is_small or address == "local"):
        workers = 1 if preparation.is_small else local_cores()
    with StopSignal() as stop:

        def heed() -> None:
            if stop():
                raise Interrupted("the finished pieces are kept; run the same command again to go on")

        if workers == 1 or preparation.sources.has_pipe:
            yield partial(_here, heed=heed)
            return
        with cluster.embedded(workers or 1, 0) if address == "local" else cluster.joined(address):
            from distlm.runtime.placement import Placer  # Ray must be imported after its guards
            from distlm.runtime.tasks import on_ray

            stop.install()
            yield partial(on_ray, most=workers, placer=Placer(config.ray.wait_seconds, stop), heed=heed)


def _here(tasks: list[Callable[[], Iterator[Any]]], heed: Callable[[], None]) -> Iterator[Any]:
    for task in tasks:
        for news in task():
            heed()
            yield news
