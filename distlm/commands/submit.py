"""`distlm submit` runs another command as a Ray job."""

import logging
from collections.abc import Callable, Sequence

from distlm.errors import UserError
from distlm.store.folder import redact

log = logging.getLogger(__name__)


def submit(
    command: Sequence[str],
    address: str,
    runtime_env: str | None = None,
    submission_id: str | None = None,
    follow: Callable[[str], None] | None = None,
) -> tuple[str, int | None]:
    """Start a job and return its id. With `follow`, pass it the job's log and return the exit code too."""
    if secret := next((redact(word) for word in command if redact(word) != word), None):
        cure = "put them in the nodes' environment"
        raise UserError(f"{secret} holds credentials, which Ray would show and log; {cure}")
    from distlm.runtime.jobs import Jobs, read_environment  # Ray is slow to import

    environment = read_environment(runtime_env) if runtime_env else {}
    jobs = Jobs(address)
    name = jobs.submit(command, environment, submission_id)
    if follow is None:
        return name, None
    log.info("submitted job %s; Ctrl-C leaves it running", name)
    return name, jobs.follow(name, follow)
