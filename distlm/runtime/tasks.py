"""This module runs generators as Ray tasks, which Ray retries if their process or their node is lost."""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from distlm.errors import DistlmError, UserError
from distlm.parallel.layout import Layout
from distlm.runtime.connection import restore_home
from distlm.runtime.placement import Placer, working_nodes
from distlm.runtime.versions import differences, versions

_MOST_SUBMITTED = 1024
_POLL_SECONDS = 0.5

Task = Callable[[], Iterator[Any]]


def on_ray(
    tasks: list[Task], most: int | None, placer: Placer, check_stop: Callable[[], None]
) -> Iterator[Any]:
    """Yield what the tasks yield, with at most `most` running. `check_stop` may raise to stop them."""
    remote, waiting, running = ray.remote(num_cpus=1)(_execute), deque(tasks), list[Any]()
    while waiting or running:
        while waiting and len(running) < (most or _MOST_SUBMITTED):
            running.append(remote.remote(waiting.popleft(), versions(), socket.gethostname()))
        ready, _ = ray.wait(running, timeout=_POLL_SECONDS)
        check_stop()
        if not ready and not working_nodes():
            placer.available_nodes(Layout(), 1, 1)
        for generator in ready:
            if (result := next(generator, None)) is None:
                running.remove(generator)
                continue
            try:
                yield ray.get(result)
            except RayError as error:
                raise _explain(error) from error


def _execute(task: Task, driver_versions: dict[str, str], driver_host: str) -> Iterator[Any]:
    restore_home()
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


def _explain(error: RayError) -> Exception:
    cause = error.cause if isinstance(error, RayTaskError) else error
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
