"""Scores of raw text, record by record, in log10."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distlm.corpus.examples import CHUNK_EXAMPLES, Examples, chunks_of_records, concatenate
from distlm.corpus.readers import lines_of
from distlm.corpus.vocabulary import END, UNKNOWN
from distlm.scoring.models import StorableModel

LN_10 = math.log(10)


class Scores(NamedTuple):
    """Each is (records,)."""

    log10_prob: np.ndarray
    tokens: np.ndarray
    oov: np.ndarray

    @property
    def perplexity(self) -> np.ndarray:
        """NaN where there is no token."""
        with np.errstate(invalid="ignore"):
            return 10 ** np.minimum(-self.log10_prob / self.tokens, 300)


@dataclass(frozen=True)
class Marks:
    """What is assumed at a record's edges."""

    start: bool = True
    end: bool = True
    when_blank: bool = True
    """Whether a record without words is still predicted to end."""


@dataclass
class Scorer:
    model: StorableModel
    share_unknown: bool = True
    infer_unknown: bool = False

    def reading(self, records: pa.Array) -> "Scorer":
        """For one pass over the records' examples, in order."""
        if not self.infer_unknown:
            return self
        from distlm.scoring.unknown_words import learning  # it imports torch

        return replace(self, model=learning(self.model, self.model.vocabulary.unknown_words(records)))

    def scores(self, records: pa.Array, marks: Marks, together: int = CHUNK_EXAMPLES) -> Iterator[Scores]:
        """Of consecutive runs of records, each of about `together` tokens or of one long record."""
        ids, lengths = self.model.vocabulary.ids_and_lengths(records)
        return self.reading(records)._runs(ids, lengths, np.arange(len(records) + 1), marks, together)

    def of_rows(self, texts: pa.Array, split_lines: bool) -> Iterator[Scores]:
        """As `eval` counts them: a blank or null row has no token. Its lines may each be a sequence."""
        texts, marks = texts.fill_null(""), Marks(when_blank=False)
        if not split_lines:
            return self.scores(texts, marks)
        lines = lines_of(texts)
        ids, lengths = self.model.vocabulary.ids_and_lengths(lines.flatten())
        return self.reading(lines.flatten())._runs(
            ids, lengths, lines.offsets.to_numpy(), marks, CHUNK_EXAMPLES
        )

    def examples(self, ids: np.ndarray, marks: Marks) -> Examples:
        """Of one record's ids."""
        every = concatenate(list(self._chunks(np.append(ids, END), marks, CHUNK_EXAMPLES)))
        return every.take(range(len(ids) + marks.end))

    def log10_probs(self, examples: Examples) -> np.ndarray:
        """Training saw the unknown word c times. Each counts as a word of its own, and gets 1 / c."""
        found = self.model.log_probs(examples) / LN_10
        if self.share_unknown:
            found[examples.targets == UNKNOWN] -= math.log10(max(self.model.vocabulary.counts[UNKNOWN], 1))
        return found

    def next_log10_probs(self, ids: np.ndarray, start: bool = True) -> np.ndarray:
        """Of every word after the given ones: (V,). The unknown word is one symbol."""
        size, recent = len(self.model.vocabulary), ids[-self.model.order :]
        context = self.examples(recent, Marks(start)).contexts[-1]
        return (
            self.model.log_probs(Examples(np.broadcast_to(context, (size, len(context))), np.arange(size)))
            / LN_10
        )

    def _runs(
        self, ids: np.ndarray, lengths: np.ndarray, firsts: np.ndarray, marks: Marks, together: int
    ) -> Iterator[Scores]:
        """`lengths` are of sequences, and `firsts` has each record's first sequence, and the end."""
        is_marked = (lengths > 0) | marks.when_blank
        ids = np.insert(ids, np.cumsum(lengths)[is_marked], END)
        edges = np.concatenate([[0], np.cumsum(lengths + is_marked)])[firsts]
        cuts = np.flatnonzero(np.diff(edges[1:] // together)) + 1
        for first, stop in itertools.pairwise([0, *cuts, len(edges) - 1]):
            its, starts = ids[edges[first] : edges[stop]], edges[first : stop + 1] - edges[first]
            chunks = self._chunks(its, marks, 2 * together)
            found = np.concatenate([np.empty(0), *map(self.log10_probs, chunks)])
            counted = (its != END) | marks.end
            found[~counted] = 0
            yield Scores(*(_sums(each, starts) for each in (found, counted, its == UNKNOWN)))

    def _chunks(self, ids: np.ndarray, marks: Marks, size: int) -> Iterator[Examples]:
        start = len(self.model.vocabulary)
        for examples in chunks_of_records(ids, self.model.order, start, size):
            if not marks.start:
                examples.contexts[examples.contexts == start] = END
            yield examples


def joined(parts: Iterator[Scores]) -> Scores:
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def _sums(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    sums, filled = np.zeros(len(edges) - 1, np.result_type(values, np.int64)), np.diff(edges) > 0
    sums[filled] = np.add.reduceat(values, edges[:-1][filled], dtype=sums.dtype)
    return sums
