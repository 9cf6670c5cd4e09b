"""Where independent tasks run: in this process, on a private Ray, or on the user's cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distlm.config.schema import RayConfig
from distlm.errors import Interrupted
from distlm.preparation.workspace import Runner
from distlm.runtime import cluster
from distlm.runtime.machine import local_cores
from distlm.runtime.signals import StopSignal


@contextmanager
def runner(config: RayConfig, workers: int | None) -> Iterator[Runner]:
    """For at most `workers` at once, or for one on every core. One alone works in this process."""
    address = cluster.address_of(config)
    if workers is None and address == "local":
        workers = local_cores()
    with StopSignal() as stop:

        def heed() -> None:
            if stop():
                raise Interrupted("the finished pieces are kept; run the same command again to go on")

        if workers == 1:
            yield partial(_here, heed=heed)
            return
        with cluster.embedded(workers or 1, 0) if address == "local" else cluster.joined(address):
            from distlm.runtime.placement import Placer  # Ray must be imported after its guards
            from distlm.runtime.tasks import on_ray

            stop.install()
            yield partial(on_ray, most=workers, placer=Placer(config.wait_seconds, stop), heed=heed)


def _here(tasks: list[Callable[[], Iterator[Any]]], heed: Callable[[], None]) -> Iterator[Any]:
    for task in tasks:
        for news in task():
            heed()
            yield news
