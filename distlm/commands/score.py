"""`distlm score` scores each record of some text, as a stream or into files."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from distlm.commands.paths import expand_stdin
from distlm.config.schema import ScoreConfig
from distlm.corpus.inputs import input_files
from distlm.corpus.readers import describe_skipped, read_rows
from distlm.corpus.readers.spans import Reading, Span
from distlm.errors import DistlmError
from distlm.runs.progress import Meter
from distlm.runtime.runner import runner
from distlm.scoring.files import Bounds, Job, Tally, Task, plan
from distlm.scoring.handle import Handle
from distlm.scoring.results import Columns
from distlm.store.folder import Folder

_SMALL_BYTES = 2**19
_READERS = 16

log = logging.getLogger(__name__)


def score(model: Handle, inputs: Sequence[str], config: ScoreConfig, prefix: str = "") -> Iterator[str]:
    """Yield a line of JSON for each record, a batch at a time, so that a pipe is answered as it is read."""
    scorer, columns = model.open(), Columns(prefix, approximate=model.fast)
    files = input_files([expand_stdin(path) for path in inputs or ["-"]])
    for reading in [Reading(Span.of(file, config), config, follows_pipe=True) for file in files]:
        for rows in read_rows(reading):
            for scores in scorer.of_rows(rows.texts, config):
                yield "".join(f"{{{members}}}\n" for members in columns.members(scores))
        if reading.skipped:
            log.warning("%s", describe_skipped(reading.span, reading.skipped))


def score_files(
    model: Handle, inputs: Sequence[str], out: str, config: ScoreConfig, prefix: str, bounds: Bounds
) -> tuple[Folder, list[Tally]]:
    """Copy the records within `bounds` to `out` with their scores. Return it, and a tally for each file."""
    _scorer = model.open()  # refuses a bad model before any output, and keeps it loaded for the tasks
    job = Job(model, config, Columns(prefix, approximate=model.fast), bounds, Folder.for_output(out))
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
    for tally in tallies:
        if tally.skipped:
            log.warning("%s", tally.skipped)
    return job.out, tallies


def _tallies(tasks: list[Task]) -> list[Tally | None]:
    with ThreadPoolExecutor(_READERS) as threads:
        return list(threads.map(Task.tally, tasks))
