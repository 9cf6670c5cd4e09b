"""Text files to prepared data.

The input is read and tokenised once. Its tokens wait in temporary files under provisional ids until the
counts have settled the vocabulary, so memory holds the distinct words and never the text.
"""

import hashlib
import itertools
import logging
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from distlm.config.schema import PrepareConfig
from distlm.corpus import dataset
from distlm.corpus.dataset import SPLITS, Dataset, fingerprint, write_dataset
from distlm.corpus.readers import check_readable, read_records
from distlm.corpus.tokenizers import tokenize
from distlm.corpus.vocabulary import END, MARKS, SPECIAL_WORDS, UNKNOWN, Vocabulary
from distlm.errors import UserError
from distlm.storage import MANIFEST, Folder

_REPORT_TOKENS = 100_000

log = logging.getLogger(__name__)


class _Spill:
    """One split's provisional ids, on disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.records = 0

    def add(self, ids: array) -> None:
        ids.append(END)
        self._file.write(ids)
        self.records += 1

    def chunks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while content := self._file.read(dataset.BLOCK_TOKENS * dataset.SHARD_BLOCKS * 4):
            yield np.frombuffer(content, np.int32)

    def final_chunks(self, final_ids: np.ndarray) -> Iterator[np.ndarray]:
        return (final_ids[chunk] for chunk in self.chunks())

    def counts(self, distinct: int) -> np.ndarray:
        counts = np.zeros(distinct, np.int64)
        for chunk in self.chunks():
            counts += np.bincount(chunk, minlength=distinct)
        return counts


def prepare(
    inputs: Sequence[str],
    out: Folder,
    config: PrepareConfig,
    valid: str | None = None,
    test: str | None = None,
    on_progress: Callable[[int], None] = lambda tokens: None,
) -> Dataset:
    """Prepare `inputs`. A held-out split that is not given as a file is drawn from them by hash."""
    given = {name: path for name, path in (("valid", valid), ("test", test)) if path is not None}
    for path in (*inputs, *given.values()):
        check_readable(path, config.encoding)
    for name, path in given.items():
        if _resolved(path) in map(_resolved, inputs):
            raise UserError(f"{Folder(path)} is both training text and --{name}; leave it out of the inputs")
    if out.is_file():
        raise UserError(f"{out} is a file; give --out a folder")
    earlier = Dataset(out) if out.exists(MANIFEST) else None
    fractions = {name: part for name, part in asdict(config.split).items() if name not in given}

    with ExitStack() as files:
        spills = {name: _Spill(files.enter_context(tempfile.TemporaryFile())) for name in SPLITS}
        provisional: dict[str, int] = defaultdict(itertools.count(len(SPECIAL_WORDS)).__next__)
        provisional.update(dict.fromkeys(MARKS, UNKNOWN))
        done = 0
        for split, path in [*((None, path) for path in inputs), *given.items()]:
            for record in read_records(path, config.encoding):
                if tokens := tokenize(record, config.tokenizer):
                    ids = array("i", map(provisional.__getitem__, tokens))
                    spills[split or _split_of(tokens, fractions)].add(ids)
                    done += len(ids)
                    if done // _REPORT_TOKENS > (done - len(ids)) // _REPORT_TOKENS:
                        on_progress(done)
        _check_splits(spills, inputs, given, fractions)

        words = [*SPECIAL_WORDS, *itertools.islice(provisional, len(MARKS), None)]
        counts = {name: spill.counts(len(words)) for name, spill in spills.items()}
        vocabulary, final_ids = _choose_vocabulary(words, counts, config)
        streams = {name: partial(spill.final_chunks, final_ids) for name, spill in spills.items()}
        if earlier and earlier.fingerprint != fingerprint(vocabulary, streams):
            raise UserError(f"{out} already holds other prepared data; delete it, or choose another --out")
        data = write_dataset(out, vocabulary, streams, vocab=asdict(config.vocab))
    for name, fraction in fractions.items():
        if fraction and not spills[name].records:
            log.warning("no record fell in the %s split; raise split.%s, or give --%s", name, name, name)
    return data


def _resolved(path: str) -> str:
    return os.path.realpath(Folder(path).location)


def _split_of(tokens: list[str], fractions: dict[str, float]) -> str:
    """Equal records share a split, wherever they are in the input."""
    point = int.from_bytes(hashlib.blake2b(" ".join(tokens).encode(), digest_size=8).digest()) / 2**64
    if point < fractions.get("valid", 0):
        return "valid"
    return "test" if 1 - point < fractions.get("test", 0) else "train"


def _check_splits(
    spills: dict[str, _Spill], inputs: Sequence[str], given: dict[str, str], fractions: dict[str, float]
) -> None:
    if not spills["train"].records:
        if any(spills[name].records for name in fractions):
            raise UserError("every record was held out; add more lines, or set split.valid=0 split.test=0")
        raise UserError(f"the corpus is empty: no text in {', '.join(str(Folder(path)) for path in inputs)}")
    for name, path in given.items():
        if not spills[name].records:
            raise UserError(f"the {name} split is empty: no text in {Folder(path)}")


def _choose_vocabulary(
    words: list[str], counts: dict[str, np.ndarray], config: PrepareConfig
) -> tuple[Vocabulary, np.ndarray]:
    """The vocabulary, and the id in it of each provisional id.

    Held-out counts may decide which words are members. Order and stored counts come from training alone.
    """
    specials, training = len(SPECIAL_WORDS), counts["train"]
    deciding = np.sum(list(counts.values()), axis=0) if config.vocab.count_on == "all" else training
    members = (specials + np.flatnonzero(deciding[specials:] >= config.vocab.min_count)).tolist()
    if not members:
        raise UserError(f"no word occurs vocab.min_count={config.vocab.min_count} times; lower it")
    if config.vocab.max_size is not None:
        members.sort(key=lambda index: (-deciding[index], words[index]))
        del members[config.vocab.max_size - specials :]
    members.sort(key=lambda index: (-training[index], words[index]))
    kept = [*range(specials), *members]

    final_ids = np.full(len(words), UNKNOWN, np.int32)
    final_ids[kept] = np.arange(len(kept))
    kept_counts = training[kept]
    kept_counts[UNKNOWN] = training[final_ids == UNKNOWN].sum()
    kept_words = pa.array([words[index] for index in kept], pa.large_string())
    return Vocabulary(kept_words, kept_counts, config.tokenizer), final_ids
