"""This module removes a private Ray's processes and files when its driver ends, however it ends.

Otherwise Ray's agents would outlive a killed driver by a minute or more, and its folder would stay.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def reaper(folder: Path) -> Iterator[Callable[[], None]]:
    """Start the reaper, and yield a function that hands it every process started since then."""
    command = [sys.executable, "-P", "-m", "distlm.runtime.reaper", str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:
        earlier = set(psutil.Process().children(recursive=True))

        def adopt() -> None:
            started = set(psutil.Process().children(recursive=True)) - earlier
            print(*(each.pid for each in started), file=process.stdin, flush=True)

        yield adopt


def main() -> None:
    adopted = []
    for line in sys.stdin:  # ends when the driver closes the pipe, or dies
        for pid in line.split():
            with suppress(psutil.Error):
                adopted.append(psutil.Process(int(pid)))  # psutil notices if the id is reused later
    for process in adopted:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
