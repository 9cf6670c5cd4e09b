"""One call of `score --out`."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from distlm.config.schema import ScoreConfig
from distlm.errors import DistlmError
from distlm.runs.progress import Meter
from distlm.runtime.runner import runner
from distlm.scoring.files import Job, Tally, Task, plan

_SMALL_BYTES = 2**19
_READERS = 16

log = logging.getLogger(__name__)


def score_files(job: Job, inputs: Sequence[str], config: ScoreConfig) -> list[Tally]:
    """Returns a tally for each output file."""
    tasks = plan(job, inputs)
    left = [task for task, tally in zip(tasks, _tallies(tasks), strict=True) if tally is None]
    if len(left) < len(tasks):
        log.info("%s of %s files are already scored", f"{len(tasks) - len(left):,}", f"{len(tasks):,}")
    is_small = len(left) < 2 or sum(task.span.text_bytes for task in left) < _SMALL_BYTES
    workers = config.workers or (1 if is_small and not config.ray.address else None)
    with runner(config.ray, workers if left else 1) as run, closing(Meter()) as meter:
        done = 0
        for tokens in run(list(left)):
            done += tokens
            meter.show(done, f"scored {done:,} tokens")
    tallies = [tally for tally in _tallies(tasks) if tally]
    if len(tallies) < len(tasks):
        raise DistlmError(f"files have gone from {job.out} while it was written; run the same command again")
    return tallies


def _tallies(tasks: list[Task]) -> list[Tally | None]:
    with ThreadPoolExecutor(_READERS) as threads:
        return list(threads.map(Task.tally, tasks))
