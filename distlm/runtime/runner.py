"""This module runs independent tasks in this process, on a private Ray, or on the user's cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distlm.config.schema import RayConfig
from distlm.data.workspace import Runner
from distlm.errors import Interrupted
from distlm.machine import local_cores
from distlm.runtime import connection
from distlm.runtime.signals import StopSignal

_MOST_TASKS_A_CORE = 4


@contextmanager
def runner(config: RayConfig, workers: int | None) -> Iterator[Runner]:
    """Yield a function that runs `workers` tasks at once, or one on each core. One worker needs no Ray."""
    address = connection.address_of(config)
    if workers is None and address == "local":
        workers = local_cores()
    with StopSignal() as stop:

        def check_stop() -> None:
            if stop():
                raise Interrupted("the finished pieces are kept; run the same command again to go on")

        if workers == 1:
            yield partial(_run_in_process, check_stop=check_stop)
            return
        cpus = min(workers or 1, _MOST_TASKS_A_CORE * local_cores())  # Ray starts a process for each.
        with connection.private_ray(cpus, 0) if address == "local" else connection.joined(address):
            from distlm.runtime.placement import Placer  # Importing Ray is slow.
            from distlm.runtime.tasks import on_ray

            stop.install()
            yield partial(
                on_ray, most=workers, placer=Placer(config.wait_seconds, stop), check_stop=check_stop
            )


def _run_in_process(
    tasks: list[Callable[[], Iterator[Any]]], check_stop: Callable[[], None]
) -> Iterator[Any]:
    for task in tasks:
        for result in task():
            check_stop()
            yield result
