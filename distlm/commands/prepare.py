"""One call of `prepare`."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace

from distlm.config.schema import PrepareConfig
from distlm.corpus import brown
from distlm.corpus.dataset import Dataset
from distlm.preparation.driver import Preparation
from distlm.runtime.runner import runner
from distlm.store.folder import Folder


def prepare(
    inputs: Sequence[str], held_out: Mapping[str, str], out: Folder, config: PrepareConfig
) -> Dataset:
    """A held-out split that is not given as a path is drawn from `inputs` by hash."""
    preparation = Preparation(inputs, held_out, out, config)
    if data := preparation.finished():
        return data
    is_alone = preparation.sources.has_pipe or (preparation.is_small and config.workers is None)
    with preparation.tidied(), runner(config.ray, 1 if is_alone else config.workers) as run:
        return preparation.execute(run)


def prepare_brown(archive: str | None, out: Folder, config: PrepareConfig) -> Dataset:
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: text.encode() for name, text in brown.splits(archive).items()}
        Folder(scratch).put_all(files)
        paths = {name: f"{scratch}/{name}" for name in files}
        return prepare([paths.pop("train")], paths, out, replace(config, workers=1))
