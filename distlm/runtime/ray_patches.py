"""This module changes the private parts of Ray for which there is no public setting.

Each fails aloud if its target has gone, and `pyproject.toml` bounds Ray to the versions that were tested.
"""

import pkgutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import DEFAULT, patch

import ray

from distlm.environment import random_state_kept
from distlm.errors import UserError

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient


@contextmanager
def lean_start(variables: Mapping[str, str], started: list[subprocess.Popen]) -> Iterator[None]:
    """Leave out the services that a private Ray has no use for, as every worker waits whenever one runs.

    The others get `variables` in their environment, and are added to `started`.
    """
    popen = "ray._private.services.ConsolePopen"
    original = _private(popen)

    def start(command: list[str], env: dict[str, str], **options: Any) -> subprocess.Popen:
        # In sessions of their own, Ray's processes miss a signal that is sent to the whole process group,
        # and so last for as long as the save takes.
        started.append(original(command, env={**env, **variables}, start_new_session=True, **options))
        return started[-1]

    with (
        _patched(popen, start),
        _patched("ray._private.node.Node.start_monitor"),
        _patched("ray._private.node.Node.start_log_monitor"),
        _patched("ray._private.utils.get_dashboard_dependency_error", ImportError),  # opens no metrics port
        unobtrusive_init(),
    ):
        yield


@contextmanager
def unobtrusive_init() -> Iterator[None]:
    """Keep `ray.init` away from this process's output, its handlers for crashes and its random state."""
    with (
        # It would print a paragraph about each dead worker, which the supervisor names in a line.
        _patched("ray._private.worker.listen_error_messages"),
        _patched("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        random_state_kept(),
    ):
        yield


@contextmanager
def on_this_machine() -> Iterator[None]:
    """Stay on loopback and ship no code. Ray read the variables for these two when it was imported."""
    with (
        _patched("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        _patched("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        yield


def forget_token() -> None:
    """Make Ray read its authentication token again, as each private Ray has one of its own."""
    _private("ray._raylet.AuthenticationTokenLoader").instance().reset_cache()


def job_client(address: str, connect_seconds: float, answer_seconds: float) -> "JobSubmissionClient":
    """Return a client for jobs whose requests time out. Ray's own would wait for ever."""
    from ray.job_submission import JobSubmissionClient

    _private("ray.dashboard.modules.dashboard_sdk.SubmissionClient._do_request")

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            seconds = (connect_seconds, answer_seconds) if self._server_ray_version else connect_seconds
            return super()._do_request(*arguments, **{"timeout": seconds} | options)

    return Client(address)


def _patched(name: str, replacement: Any = DEFAULT) -> AbstractContextManager[object]:
    _private(name)
    return patch(name, replacement)


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        cure = "install a version of Ray that `pip check` accepts"
        raise UserError(f"Ray {ray.__version__} has no {name}, which distlm needs; {cure}") from error
