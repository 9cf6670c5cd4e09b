"""Prepare text or a standard corpus, in this process or on Ray, for the commands and the Python interface."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace

from distlm.config.compose import Settings
from distlm.config.schema import PrepareConfig
from distlm.config.unused import warn_of_unused
from distlm.config.values import check
from distlm.data.preparation.driver import Preparation, Prepared
from distlm.data.standard import Corpus
from distlm.errors import UserError
from distlm.runtime.tasks import runner
from distlm.store.folder import Folder


def prepare(
    inputs: Sequence[str],
    held_out: Mapping[str, str],
    out: str,
    settings: Settings[PrepareConfig],
    corpus: Corpus | None = None,
) -> Prepared:
    """Prepare `inputs`, or a standard corpus from a copy, which is downloaded if there is no input.

    `held_out` maps "valid" and "test" to paths. A split that it leaves out is drawn from `inputs`.
    """
    check(config := settings.unchecked())
    folder = Folder.for_output(out)
    if not corpus:
        prepared = _prepare_text(inputs, held_out, folder, config)
    elif len(inputs) > 1 or held_out or settings.typed & {"split.valid", "split.test"} or config.joins_lines:
        raise UserError(
            f"--corpus {corpus.name} has its own splits and records; give it one copy, and no other text"
        )
    else:
        prepared = _prepare_standard(corpus, next(iter(inputs), None), folder, config)
    warn_of_unused(config, settings.typed, prepared.unused)
    return prepared


def _prepare_text(
    inputs: Sequence[str], held_out: Mapping[str, str], out: Folder, config: PrepareConfig
) -> Prepared:
    preparation = Preparation(inputs, held_out, out, config)
    if prepared := preparation.finished():
        return prepared
    in_process = preparation.sources.has_pipe or (preparation.is_small and config.workers is None)
    with preparation.tidied(), runner(config.ray, 1 if in_process else config.workers) as run:
        return preparation.execute(run)


def _prepare_standard(corpus: Corpus, source: str | None, out: Folder, config: PrepareConfig) -> Prepared:
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: text.encode() for name, text in corpus.splits(source).items()}
        Folder(scratch).put_all(files)
        paths = {name: f"{scratch}/{name}" for name in files}
        return _prepare_text([paths.pop("train")], paths, out, replace(config, workers=1))
