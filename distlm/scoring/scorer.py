"""Score raw text record by record, in log10."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import ReadingConfig
from distlm.data.examples import CHUNK_EXAMPLES
from distlm.data.readers import lines_of
from distlm.data.tokens import as_records, record_bytes, string_buffers, without_marks
from distlm.data.vocabulary import END, SPECIAL_WORDS, UNKNOWN, Encoded, Vocabulary
from distlm.data.words import all_closed_up, chunks_of
from distlm.kernels.spellings import KEY_BYTES, SLOT_BITS, key_of, look_up_words, slots_of
from distlm.scoring.mixture import Mixture
from distlm.scoring.models import StorableModel
from distlm.scoring.predictors import Predictor, chunks_alone, predictor_of
from distlm.scoring.unknown_words import SYMBOL_BITS, bits_per_byte, unknown_shares

LN_10 = math.log(10)

_TABLE_BYTES = range(2**18, 3 * 2**20)
"""Less text does not repay the making of a table of words, and more is tokenised in pieces to save memory."""
_TABLE_WORDS = 2**16


class Scores(NamedTuple):
    """Each array has one entry for each record."""

    log10_prob: np.ndarray
    tokens: np.ndarray
    oov: np.ndarray
    bits_per_byte: np.ndarray
    """This is NaN for a record without a token. Only `Scorer.of_rows` measures it."""
    difference: np.ndarray
    """This is the loss in bits for each byte, less that of any model that `Scorer.of_rows` was given."""

    @property
    def perplexity(self) -> np.ndarray:
        """Return each record's perplexity, which is NaN if it has no token."""
        with np.errstate(invalid="ignore"):
            return 10 ** np.minimum(-self.log10_prob / self.tokens, 300)


@dataclass(frozen=True)
class Marks:
    """These say whether a record is scored after a start mark, and with an end mark."""

    start: bool = True
    end: bool = True
    when_blank: bool = True
    """This says whether a record without words still has its end mark predicted."""


@dataclass
class Scorer:
    model: StorableModel
    share_unknown: bool = True
    infer_unknown: bool = False

    @cached_property
    def predictor(self) -> Predictor:
        return predictor_of(self.model)

    @cached_property
    def _common_words(self) -> "CommonWords":
        return CommonWords(self.model.vocabulary)

    @cached_property
    def unknown_log10_share(self) -> float:
        """Return the log10 of the share of `<unk>`'s probability that an unknown word gets."""
        return -math.log10(unknown_shares(self.model.vocabulary)) * self.share_unknown

    def of_text(self, text: str, start: bool, end: bool) -> tuple[float, int]:
        """Return one record's log10 probability and number of tokens, with as little overhead as possible."""
        scorer = self._for_one_pass(as_records([text])) if self.infer_unknown else self
        ids = self.model.vocabulary.ids_in(text, bool(end))
        total = float(np.add.reduce(scorer.predictor.of_record(ids, bool(start)))) / LN_10
        return total + int(np.count_nonzero(ids == UNKNOWN)) * self.unknown_log10_share, len(ids)

    def of_tokens(self, text: str, start: bool, end: bool) -> Iterator[tuple[float, int, bool]]:
        """Yield each token's log10 probability, how many words that rests on, and whether it is unknown."""
        model, ids = self._for_one_pass(as_records([text])).model, self.model.vocabulary.ids_in(text)
        for examples in chunks_alone(model, np.append(ids, END) if end else ids, start, CHUNK_EXAMPLES):
            is_unknown = examples.targets == UNKNOWN
            found = model.log_probs(examples) / LN_10 + is_unknown * self.unknown_log10_share
            yield from zip(found.tolist(), model.matched(examples).tolist(), is_unknown.tolist(), strict=True)

    def scores(
        self, records: pa.Array, marks: Marks, together: int = CHUNK_EXAMPLES, split_lines: bool = False
    ) -> Iterator[Scores]:
        """Yield scores for consecutive runs of records, each about `together` tokens or one record."""
        texts, firsts = _sequences(records, split_lines)
        return self._for_one_pass(texts)._runs(texts, firsts, marks, together)

    def of_rows(
        self, texts: pa.Array, config: ReadingConfig, against: "Scorer | None" = None
    ) -> Iterator[Scores]:
        """Score rows as `eval` does: by default a blank one has no token. Lines may be separate sequences."""
        theirs = join_scores(against.of_rows(texts, config)).difference if against else None
        texts, firsts = _sequences(texts.fill_null(""), config.split_lines)
        texts, marks = without_marks(texts), Marks(when_blank=config.keep_blank)
        scorer = self._for_one_pass(texts)
        for part in scorer._runs(texts, firsts, marks, CHUNK_EXAMPLES, record_bytes(texts)):
            if theirs is not None:
                own, theirs = np.split(theirs, [len(part.tokens)])
                # Both models find it easy to predict only unknown words. The cube spares a text with a few.
                unknown_share = (part.bits_per_byte - part.difference) / SYMBOL_BITS
                part = part._replace(difference=part.difference - own + unknown_share**3)
            yield part

    def next_log_probs(self, ids: np.ndarray, start: bool = True) -> np.ndarray:
        """Return every word's log probability after `ids`, in nats. `<unk>` keeps its whole probability."""
        return self.predictor.distribution(ids[-self.model.reach.history - 1 :], start)

    def _for_one_pass(self, records: pa.Array) -> "Scorer":
        """Return a scorer for one pass, in order, over the examples of these records."""
        if not self.infer_unknown:
            return self
        return replace(self, model=_inferring(self.model, self.model.vocabulary.unknown_words(records)))

    def _runs(
        self,
        sequences: pa.Array,
        firsts: np.ndarray,
        marks: Marks,
        together: int,
        sequence_bytes: np.ndarray | None = None,
    ) -> Iterator[Scores]:
        """Yield scores for runs of records. Record i consists of `sequences[firsts[i] : firsts[i + 1]]`."""
        vocabulary = self.model.vocabulary
        has_table = sequences.nbytes in _TABLE_BYTES and not vocabulary.tokenizer.definition
        ids, lengths, spellings = (self._common_words if has_table else vocabulary).ids_and_lengths(sequences)
        is_marked = (lengths > 0) | marks.when_blank
        ids = np.insert(ids, np.cumsum(lengths)[is_marked], END)
        edges = np.concatenate([[0], np.cumsum(lengths + is_marked)])[firsts]
        unknown_edges = np.flatnonzero(ids == UNKNOWN).searchsorted(edges)
        cuts = np.flatnonzero(np.diff(edges[1:] // together)) + 1
        for first, stop in itertools.pairwise([0, *cuts, len(edges) - 1]):
            own = slice(first, stop + 1)
            run, starts = ids[edges[first] : edges[stop]], edges[own] - edges[first]
            found, tokens = self.predictor.of_records(run, marks.start, 2 * together), np.diff(starts)
            if not marks.end:
                found[run == END], tokens = 0, tokens - _counts(run == END, starts)
            log_probs, oov = _sums(found, starts), np.diff(unknown_edges[own])
            bits = loss = np.full(len(tokens), np.nan)
            if sequence_bytes is not None:
                text_bytes = np.where(tokens > 0, _sums(sequence_bytes * is_marked, firsts[own]), np.nan)
                unknown_bytes = _sums(spellings, unknown_edges[own])
                bits = bits_per_byte(vocabulary, log_probs, oov, unknown_bytes, text_bytes)
                loss = (oov * math.log2(unknown_shares(vocabulary)) - log_probs / math.log(2)) / text_bytes
            yield Scores(log_probs / LN_10 + oov * self.unknown_log10_share, tokens, oov, bits, loss)


def _sequences(records: pa.Array, split_lines: bool) -> tuple[pa.Array, np.ndarray]:
    """Return the records or their lines, and the place among those of each record's first."""
    if not split_lines:
        return records, np.arange(len(records) + 1)
    lines = lines_of(records)
    return lines.flatten(), lines.offsets.to_numpy()


def join_scores(parts: Iterable[Scores]) -> Scores:
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def _inferring(model: StorableModel, spellings: list[str]) -> StorableModel:
    """Make the model's networks guess features for a text's unknown words, which are `spellings`."""
    from distlm.model.inference import NeuralModel  # These import torch.
    from distlm.model.new_words import InferringModel

    if isinstance(model, Mixture):
        return replace(model, parts=[_inferring(part, spellings) for part in model.parts])
    return InferringModel(model, spellings) if isinstance(model, NeuralModel) else model


def _sums(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    sums, filled = np.zeros(len(edges) - 1), edges[1:] > edges[:-1]
    sums[filled] = np.add.reduceat(values[: edges[-1]], edges[:-1][filled])
    return sums


def _counts(mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(mask).searchsorted(edges))


class CommonWords:
    """Most chunks of a text are common words as they stand. Looking those up spares them the tokenizer.

    The tokenizer must work on each chunk between spaces alone, which one of subwords does not.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        words = vocabulary.words.take(np.argsort(-vocabulary.counts, kind="stable")[:_TABLE_WORDS])
        ids, lengths, _ = vocabulary.ids_and_lengths(words)
        ids = np.append(ids, UNKNOWN)[np.cumsum(lengths) - 1]
        is_usable = (lengths == 1) & (pc.binary_length(words).to_numpy() < KEY_BYTES)
        # The table keeps no spellings, so `<unk>` itself is the only unknown word in it.
        is_usable &= (ids != UNKNOWN) | pc.equal(words, SPECIAL_WORDS[UNKNOWN]).to_numpy(zero_copy_only=False)
        self._ids = np.append(ids[is_usable], [-1, -1])
        spelled = b"".join(key_of(word.encode()) for word in words.filter(is_usable).to_pylist())
        spelled += b"\xff" * KEY_BYTES  # The last key matches nothing.
        self._keys = np.frombuffer(spelled, np.int64).reshape(-1, 2)
        slots, commonest = np.unique(slots_of(self._keys), return_index=True)
        self._slots = np.zeros(2**SLOT_BITS, np.int32)
        self._slots[slots] = commonest

    def ids_and_lengths(self, records: pa.Array) -> Encoded:
        """Return what the vocabulary's method of this name does."""
        records = all_closed_up(records) if self._vocabulary.tokenizer.closes_rows else records
        chunks, firsts = chunks_of(records)
        (text, edges), rows = string_buffers(chunks), np.empty(len(chunks), np.int64)
        look_up_words(rows, np.append(text, np.zeros(KEY_BYTES, np.uint8)), edges, self._slots, self._keys)
        ids, others = self._ids.take(rows), np.flatnonzero(rows < 0)
        other_ids, lengths, other_bytes = self._vocabulary.ids_and_lengths(chunks.take(others))
        if (lengths != 1).any():
            sizes = np.ones(len(ids), np.int64)
            sizes[others] = lengths
            ids = ids.repeat(sizes)
            others = np.flatnonzero(ids < 0)
            firsts = np.append(0, np.cumsum(sizes))[firsts]
        ids[others] = other_ids
        unknown = np.flatnonzero(ids == UNKNOWN)
        unknown_bytes = np.full(len(unknown), len(SPECIAL_WORDS[UNKNOWN]))
        unknown_bytes[unknown.searchsorted(others[other_ids == UNKNOWN])] = other_bytes
        return Encoded(ids, np.diff(firsts), unknown_bytes)
