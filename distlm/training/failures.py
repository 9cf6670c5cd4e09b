"""An error is reported in one line. Its traceback, including a worker's part, is kept in the run folder."""

import os
import re
import traceback
from contextlib import suppress
from datetime import UTC, datetime

from distlm.errors import DistlmError, Unreachable
from distlm.store.folder import Folder, redact
from distlm.store.run_folder import STATUS

FAILURES = "failures"

_COLOURS = re.compile(r"\x1b\[\d+m")  # Ray puts these into a worker's traceback.


def is_debugging() -> bool:
    return os.environ.get("DISTLM_DEBUG", "0") not in ("", "0")


def traceback_of(error: BaseException) -> str:
    return redact(_COLOURS.sub("", "".join(traceback.format_exception(error)))).rstrip()


def keep_traceback(run: Folder, error: BaseException) -> None:
    """Store the traceback if the storage allows it, which may be the very thing that failed."""
    with suppress(OSError, DistlmError):
        if not isinstance(error, Unreachable) and run.is_file(STATUS):  # A deleted run stays deleted.
            name = f"{FAILURES}/{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.txt"
            run.put(name, f"{traceback_of(error)}\n".encode(errors="replace"), durable=False)
