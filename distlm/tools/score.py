"""Score each record of some text, as a stream or into files."""

import itertools
import logging
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, closing

from distlm.config.schema import ScoreConfig
from distlm.data.inputs import input_files
from distlm.data.readers import read_rows
from distlm.data.readers.forms import as_trained
from distlm.data.readers.spans import JOINED, Reading, Span
from distlm.data.workspace import Runner
from distlm.errors import DistlmError
from distlm.progress import Meter
from distlm.runtime.connection import address_of
from distlm.runtime.tasks import runner
from distlm.scoring.handle import Handle
from distlm.scoring.mixture import networks_in
from distlm.scoring.unknown_words import warn_if_mostly_unknown
from distlm.store.folder import Folder
from distlm.tools.filtering import resume
from distlm.tools.filtering.files import Job, Piece, check_forms, plan
from distlm.tools.filtering.report import Report, summarise
from distlm.tools.filtering.results import Columns
from distlm.tools.filtering.selection import Bounds, Selection
from distlm.tools.filtering.tasks import ScoreTask, WriteTask, bundles

_SMALL_BYTES, _SMALL_BYTES_IF_EXACT = 2**25, 2**19
"""One process scores this much text in the time that Ray takes to start. An exact network is far slower."""

log = logging.getLogger(__name__)


def columns_for(model: Handle, against: Handle | None, prefix: str) -> Columns:
    is_approximate = any(each.is_approximate for each in (model, against) if each)
    return Columns(prefix, is_approximate, "difference" if against else "perplexity")


def score(
    model: Handle, against: Handle | None, inputs: Sequence[str], config: ScoreConfig, columns: Columns
) -> Iterator[str]:
    """Yield a line of JSON for each record, a batch at a time, so that a pipe is answered as it is read."""
    scorer = model.open()
    config = as_trained(config, scorer.model.vocabulary.reading)
    files = input_files(inputs)
    check_forms(files, config, follows_pipe=True)
    is_checked = False
    for file in files:
        reading = Reading(Span.of(file, config), config, follows_pipe=True)
        for rows in read_rows(reading):
            if not is_checked:
                warn_if_mostly_unknown(scorer.model.vocabulary, rows.texts, reading.span.file.place)
                is_checked = True
            for scores in scorer.of_rows(rows.texts, config, against.open() if against else None):
                yield "".join(f"{{{members}}}\n" for members in columns.members(scores))
        if reading.span.format == JOINED:
            log.info("%s was read with record=%s, as the model's text was", file.place, reading.config.record)
        for warning in reading.warnings():
            log.warning("%s", warning)


def score_files(
    model: Handle,
    against: Handle | None,
    inputs: Sequence[str],
    out: str,
    config: ScoreConfig,
    columns: Columns,
    selection: Selection,
) -> Report:
    """Copy the selected records to `out` with their scores, and return the report."""
    folder, config = Folder.for_output(out), as_trained(config, model.open().model.vocabulary.reading)
    with ExitStack() as stack:
        held = stack.enter_context(model.held_in(folder))
        against = against and stack.enter_context(against.held_in(folder, "other"))
        job = Job(held, against, config, columns, selection, folder)
        workers = stack.enter_context(closing(_Workers(job)))
        pieces = plan(job, inputs)
        for rows in itertools.islice(read_rows(Reading(pieces[0].span, config)), 1):
            warn_if_mostly_unknown(held.open().model.vocabulary, rows.texts, pieces[0].span.file.place)
        bounds = (_write_by_rank if selection.shares else _write_within_bounds)(job, pieces, workers)
    tallies = resume.tallies(job, pieces, bounds)
    _require_all(job, len(tallies), pieces)
    for tally in tallies.values():
        for warning in tally.warnings:
            log.warning("%s", warning)
    return summarise(str(job.out), columns.ranked, selection.parts, bounds, list(tallies.values()))


class _Workers:
    """This runs stages of tasks. It starts Ray once at most, and only if there is enough work for it."""

    def __init__(self, job: Job) -> None:
        self._config, self._stack = job.reading, ExitStack()
        networks = [each for each in (job.model, job.against) if each and any(networks_in(each.open().model))]
        self._small_bytes = (
            _SMALL_BYTES if all(each.is_approximate for each in networks) else _SMALL_BYTES_IF_EXACT
        )
        self._device = job.reading.device if networks else "cpu"
        self._run: Runner | None = None

    def run(self, tasks: Sequence[ScoreTask | WriteTask], verb: str, ahead: Sequence[Piece]) -> None:
        """Run one stage. `ahead` has the pieces that this stage or a later one may work on."""
        if not tasks:
            return
        if not self._run:
            is_small = len(ahead) < 2 or sum(piece.span.text_bytes for piece in ahead) < self._small_bytes
            config = self._config
            has_one_gpu = self._device == "cuda" and address_of(config.ray) == "local"
            is_alone = has_one_gpu or (is_small and not config.ray.address)
            workers = config.workers or (1 if is_alone else None)
            self._run = self._stack.enter_context(runner(config.ray, workers, self._device))
        with closing(Meter()) as meter:
            for done in itertools.accumulate(self._run(list(tasks))):
                meter.show(done, f"{verb} {done:,} tokens")

    def close(self) -> None:
        self._stack.close()


def _write_within_bounds(job: Job, pieces: list[Piece], workers: _Workers) -> list[Bounds]:
    """Score and write each piece in one pass, because the bounds are known."""
    bounds = [job.selection.bounds]
    left = _left_to_score(pieces, resume.tallies(job, pieces, bounds))
    workers.run([WriteTask(job, bundle, bounds) for bundle in bundles(left)], "scored", left)
    return bounds


def _write_by_rank(job: Job, pieces: list[Piece], workers: _Workers) -> list[Bounds]:
    """Store every record's score, find the thresholds from those, and then write the pieces."""
    left = _left_to_score(pieces, resume.scored(job, pieces))
    workers.run([ScoreTask(job, bundle) for bundle in bundles(left)], "scored", pieces)
    scored = resume.scored(job, pieces)
    _require_all(job, len(scored), pieces)
    tables = resume.by_table(job, pieces, scored)
    bounds = job.selection.bounds_of_parts([stored.ranked for _, stored in tables])
    finished = resume.tallies(job, pieces, bounds)
    left = [piece for piece in pieces if piece.name not in finished]
    tasks = [WriteTask(job, bundle, bounds, stored) for bundle, stored in resume.by_table(job, left, scored)]
    workers.run(tasks, "filtered", left)
    return bounds


def _left_to_score(pieces: list[Piece], finished: Container[str]) -> list[Piece]:
    left = [piece for piece in pieces if piece.name not in finished]
    if len(left) < len(pieces):
        log.info("%s of %s files are already scored", f"{len(pieces) - len(left):,}", f"{len(pieces):,}")
    return left


def _require_all(job: Job, finished: int, pieces: list[Piece]) -> None:
    if finished < len(pieces):
        raise DistlmError(f"files have gone from {job.out} while it was written; run the same command again")
