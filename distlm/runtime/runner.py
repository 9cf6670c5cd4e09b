"""Where independent tasks run: in this process, on a private Ray, or on the user's cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distlm.config.schema import RayConfig
from distlm.errors import Interrupted
from distlm.machine import local_cores
from distlm.preparation.workspace import Runner
from distlm.runtime import connection
from distlm.runtime.signals import StopSignal


@contextmanager
def runner(config: RayConfig, workers: int | None) -> Iterator[Runner]:
    """For at most `workers` at once, or for one on every core. One alone works in this process."""
    address = connection.address_of(config)
    if workers is None and address == "local":
        workers = local_cores()
    with StopSignal() as stop:

        def check_stop() -> None:
            if stop():
                raise Interrupted("the finished pieces are kept; run the same command again to go on")

        if workers == 1:
            yield partial(_here, check_stop=check_stop)
            return
        with connection.embedded(workers or 1, 0) if address == "local" else connection.joined(address):
            from distlm.runtime.placement import Placer  # Ray must be imported after its guards
            from distlm.runtime.tasks import on_ray

            stop.install()
            yield partial(
                on_ray, most=workers, placer=Placer(config.wait_seconds, stop), check_stop=check_stop
            )


def _here(tasks: list[Callable[[], Iterator[Any]]], check_stop: Callable[[], None]) -> Iterator[Any]:
    for task in tasks:
        for news in task():
            check_stop()
            yield news
