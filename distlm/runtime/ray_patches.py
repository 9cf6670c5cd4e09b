"""This module changes the private parts of Ray for which there is no public setting.

Each fails aloud if its target has gone, and `pyproject.toml` bounds Ray to the versions that were tested.
"""

import pkgutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import DEFAULT, patch

import ray

from distlm.errors import UserError

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient


@contextmanager
def lean_start() -> Iterator[None]:
    """Leave out the services that a private Ray has no use for, as every worker waits whenever one runs."""
    # In sessions of their own, Ray's processes miss a signal that is sent to the whole process group,
    # and so last for as long as the save takes.
    popen = "ray._private.services.ConsolePopen"
    with (
        _patched(popen, partial(_private(popen), start_new_session=True)),
        _patched("ray._private.node.Node.start_monitor"),
        _patched("ray._private.node.Node.start_log_monitor"),
        _patched("ray._private.utils.get_dashboard_dependency_error", ImportError),  # opens no metrics port
        without_error_echo(),
    ):
        yield


def without_error_echo() -> AbstractContextManager[object]:
    """Stop Ray from printing a paragraph about each dead worker, which the supervisor names in a line."""
    return _patched("ray._private.worker.listen_error_messages")


def stay_on_loopback() -> None:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 even if Ray was imported before the variable was set."""
    _private("ray._private.ray_constants.ENABLE_RAY_CLUSTER")
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False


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
