"""This module runs independent tasks in this process, on a private Ray, or on the user's cluster.

Ray retries a task if its process or its node is lost. Importing Ray is slow, so one worker does without it.
"""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from distlm.config.schema import RayConfig
from distlm.errors import DistlmError, Interrupted, UserError
from distlm.machine import local_cores
from distlm.runtime import connection
from distlm.runtime.probes import differences, versions
from distlm.runtime.signals import StopSignal

_MOST_TASKS_A_CORE = 4
_MOST_SUBMITTED = 1024
_POLL_SECONDS = 0.5

Task = Callable[[], Iterator[Any]]


@contextmanager
def runner(
    config: RayConfig, workers: int | None, device: str = "cpu"
) -> Iterator[Callable[[list[Task]], Iterator[Any]]]:
    """Yield a function that runs `workers` tasks at once, or one on each core, and yields what they yield."""
    address = connection.address_of(config)
    if workers is None and address == "local":
        workers = local_cores()
    with StopSignal() as stop:
        if workers == 1:
            yield partial(_in_process, stop=stop)
            return
        cpus = min(workers or 1, _MOST_TASKS_A_CORE * local_cores())  # Ray starts a process for each.
        is_local = address == "local"
        with connection.private_ray(cpus, _local_gpus(device)) if is_local else connection.joined(address):
            stop.install()
            yield partial(_on_ray, most=workers, wait_seconds=config.wait_seconds, stop=stop, device=device)


def _local_gpus(device: str) -> int:
    return import_module("torch").cuda.device_count() if device == "cuda" else 0


def _obey(stop: StopSignal) -> None:
    if stop():
        raise Interrupted("the finished pieces are kept; run the same command again to go on")


def _in_process(tasks: list[Task], stop: StopSignal) -> Iterator[Any]:
    for task in tasks:
        for result in task():
            _obey(stop)
            yield result


def _on_ray(
    tasks: list[Task], most: int | None, wait_seconds: float, stop: StopSignal, device: str
) -> Iterator[Any]:
    import ray
    from ray.exceptions import RayError, RayTaskError

    from distlm.parallel.layout import Layout
    from distlm.runtime.placement import Placer, working_nodes

    gpus = int(device == "cuda")
    remote, waiting, running = ray.remote(num_cpus=1, num_gpus=gpus)(_execute), deque(tasks), list[Any]()
    while waiting or running:
        while waiting and len(running) < (most or _MOST_SUBMITTED):
            running.append(remote.remote(waiting.popleft(), versions(), socket.gethostname()))
        ready, _ = ray.wait(running, timeout=_POLL_SECONDS)
        _obey(stop)
        if not ready and not any(node["Resources"].get("GPU", 0) >= gpus for node in working_nodes()):
            Placer(wait_seconds, stop).available_nodes(Layout(device=device), 1, 1)
        for generator in ready:
            if (result := next(generator, None)) is None:
                running.remove(generator)
                continue
            try:
                yield ray.get(result)
            except RayError as error:
                raise _explain(error, error.cause if isinstance(error, RayTaskError) else error) from error


def _execute(task: Task, driver_versions: dict[str, str], driver_host: str) -> Iterator[Any]:
    connection.restore_home()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a task has one core
    host = socket.gethostname()
    if faults := differences(versions(), driver_versions):
        raise UserError(f"{host} {faults[0]}")
    try:
        yield from task()
    except UserError as error:
        if host == driver_host:
            raise
        raise UserError(f"on {host}: {error}") from error


def _explain(error: Exception, cause: Exception) -> Exception:
    if isinstance(cause, DistlmError | OSError):
        return cause
    if "No module named" in str(error):
        module = str(error).partition("No module named")[2].split()[0]
        return UserError(
            f"a node cannot import {module}; install the same distlm on all, or use distlm submit"
        )
    reason = str(cause).strip().partition("\n")[0]
    return DistlmError(
        f"a task failed with {type(cause).__name__}: {reason}; run the same command again to go on"
    )
