"""This module removes a private Ray's processes and files when its driver ends, however it ends.

Otherwise Ray's agents would outlive a killed driver by a minute or more, and its folder would stay.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_END = "end\n"


@contextmanager
def reaper(folder: Path) -> Iterator[Callable[[Iterable[subprocess.Popen]], None]]:
    """Start the reaper, and yield a function that hands it some processes and their present descendants."""
    command = [sys.executable, "-P", "-m", "distlm.runtime.reaper", str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:

        def adopt(started: Iterable[subprocess.Popen]) -> None:
            for pid in (each.pid for each in started if each.poll() is None):
                with suppress(psutil.Error):
                    descendants = psutil.Process(pid).children(recursive=True)
                    print(pid, *(each.pid for each in descendants), file=process.stdin, flush=True)

        try:
            yield adopt
        finally:
            process.communicate(_END)  # Closing the pipe is not enough if a fork of the driver holds it too.


def main() -> None:
    adopted = []
    for line in sys.stdin:  # ends when the driver dies
        if line == _END:
            break
        for pid in line.split():
            with suppress(psutil.Error):
                adopted.append(psutil.Process(int(pid)))  # psutil notices if the id is reused later
    for process in adopted:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
