"""Give each record a few keys, of which its copies and near copies have at least one too.

Records are compared by their words, in any case and without punctuation. There are two kinds of key.

- A gap key is the hash of a record less a short run of words. The runs cover the record, so two records share
  such a key if they differ in one place alone.
- A long record also has the bands of a MinHash of its trigrams, some of which survive scattered edits.
"""

import logging
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.shards import NO_RANGES, Split
from distlm.data.tokens import batch_ranges, string_buffers
from distlm.data.trees import CLOSE
from distlm.data.vocabulary import END

FEWEST_TOKENS = 6
"""A shorter record recurs by chance in any text, so its copies are no leak."""

_FEWEST_WORDS = 4  # A key stands for at least this many.
_WIDER_GAPS = (12, 24, 64)  # The gap's width doubles at each of these lengths.
_LONG_WORDS, _BANDS, _BAND_BINS, _FEWEST_BINS = 48, 12, 12, 6
_LONGEST_TEMPLATE, _MOST_VARIANTS = 24, 4
_BASE = 0x9E3779B97F4A7C15
_AT_ONCE = 2**16  # This many tokens fit in the cache.
_MOST_KEYS = 2**23
_EMPTY = np.iinfo(np.uint64).max

log = logging.getLogger(__name__)


class Keys(NamedTuple):
    values: np.ndarray
    records: np.ndarray
    """For each key, this is the index of its record."""


class Words:
    """This holds a hash of each of some tokens, and tells the words among them from punctuation."""

    def __init__(self, tokens: pa.Array) -> None:
        self.hashes = text_hashes(pc.utf8_lower(tokens))
        has_letter = pc.match_substring_regex(tokens, r"[\pL\pN]")
        self._is_word = np.asarray(pc.and_not(has_letter, pc.equal(tokens, CLOSE)))

    def keys(self, indices: np.ndarray, lengths: np.ndarray) -> Keys:
        """Return the keys of records of the given `lengths`, whose tokens are `indices` into these."""
        edges = np.append(0, np.cumsum(lengths))
        values, records = [], []
        for first, stop in batch_ranges(lengths, _AT_ONCE):
            for keys in self._keys(indices[edges[first] : edges[stop]], lengths[first:stop]):
                values.append(keys.values)
                records.append(keys.records.astype(np.int32) + np.int32(first))
        return Keys(np.concatenate(values), np.concatenate(records))

    def _keys(self, indices: np.ndarray, lengths: np.ndarray) -> Iterator[Keys]:
        is_kept = self._is_word.take(indices)
        words = lengths - np.diff(np.flatnonzero(~is_kept).searchsorted(np.cumsum(lengths)), prepend=0)
        # A record with very few words, such as a heading, must match as a whole, with its punctuation.
        is_exact = words < _FEWEST_WORDS
        hashes = self.hashes.take(indices[is_kept | np.repeat(is_exact, lengths)])
        sizes = np.where(is_exact, lengths, words)
        yield _gap_keys(hashes, sizes, is_exact)
        yield _band_keys(hashes, sizes)


class KeySet:
    """This holds the keys of held-out records. A table of their leading bits spares most of the searches."""

    def __init__(self, keys: list[np.ndarray]) -> None:
        self._keys = np.concatenate([np.empty(0, np.uint64), *keys])
        self._keys.sort()
        low, high = map(int, self._keys[[0, -1]]) if len(self._keys) else (0, 0)
        self._table = np.zeros(16 * len(self._keys) + 1, bool)
        self._low, self._step = np.uint64(low), np.uint64((high - low) // len(self._table) + 2)
        self._table[self._places(self._keys)] = True

    def _places(self, keys: np.ndarray) -> np.ndarray:
        return ((keys - self._low) // self._step).view(np.int64)

    def matches(self, keys: Keys, is_training: np.ndarray) -> Keys:
        """Return those keys of training records that are in the set."""
        likely = np.flatnonzero(self._table.take(self._places(keys.values), mode="clip"))
        likely = likely[is_training[keys.records[likely]]]
        values = keys.values[likely]
        is_known = self._keys.take(self._keys.searchsorted(values), mode="clip") == values
        return Keys(values[is_known], keys.records[likely[is_known]])


class Matches(NamedTuple):
    """Each entry is a training record with a held-out record's key. `texts` tells unlike records apart."""

    keys: np.ndarray
    places: np.ndarray
    texts: np.ndarray
    lengths: np.ndarray


def places_of_copies(found: list[Matches]) -> np.ndarray:
    """Return the places in order, but for short records whose key many unlike ones share, as a template's do.

    An exact copy of such a record also has keys that hold the word which varies, so it is still found.
    """
    keys, places, texts, lengths = map(np.concatenate, zip(*found, strict=True))
    distinct = keys[np.unique(keys ^ texts, return_index=True)[1]]
    shared, variants = np.unique(distinct, return_counts=True)
    return np.unique(
        places[(lengths > _LONGEST_TEMPLATE) | ~np.isin(keys, shared[variants > _MOST_VARIANTS])]
    )


def find_copies(words: Words, train: Split, held_out: Split, counts: np.ndarray) -> np.ndarray:
    """Return the start and the stop of each run of copies in `train`, and add their tokens to `counts`."""
    places, edges = NO_RANGES, [NO_RANGES]
    for known in _key_sets(words, held_out) if train.tokens else ():
        found = []
        for ids, lengths, starts in _records_of(train):
            keys, records = known.matches(words.keys(ids[ids != END], lengths), np.ones(len(lengths), bool))
            texts = np.diff(np.append(np.uint64(0), np.cumsum(words.hashes.take(ids)))[starts - starts[0]])
            found.append(Matches(keys, starts[records], texts[records], lengths[records]))
        places = np.union1d(places, places_of_copies(found))
    for ids, lengths, starts in _records_of(train) if len(places) else ():
        is_copy = np.isin(starts[:-1], places)
        np.add.at(counts, ids[np.repeat(is_copy, lengths + 1)], 1)
        edges.append(starts[np.diff(is_copy, prepend=False, append=False)])
    return np.concatenate(edges)


def _records_of(split: Split) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield ids and their records' lengths, with the position in the split of each record and of the end."""
    start = 0
    for ids, lengths in split.records():
        yield ids, lengths, start + np.append(0, np.cumsum(lengths + 1))
        start += len(ids)


def _key_sets(words: Words, held_out: Split) -> Iterator[KeySet]:
    """Yield the keys of the held-out records, as many at a time as may be kept in memory."""
    keys = []
    for ids, lengths in held_out.records():
        values, records = words.keys(ids[ids != END], lengths)
        keys.append(values[lengths[records] >= FEWEST_TOKENS])
        if sum(map(len, keys)) > _MOST_KEYS:
            yield KeySet(keys)
            keys = []
    if keys:
        yield KeySet(keys)


def report_copies(count: int) -> None:
    what = "record that is a copy or a near copy" if count == 1 else "records that are copies or near copies"
    cure = "prepare's split.keep_copies=true would keep them"
    if count:
        log.info(f"training leaves out {count:,} {what} of held-out text; {cure}")


def _kept_and_step(sizes: np.ndarray) -> np.ndarray:
    """Return how many words a gap key keeps, and how far the gap moves from one key to the next."""
    steps = 1 << np.searchsorted(_WIDER_GAPS, sizes, "right")
    return np.stack([(sizes // steps - 1) * steps, steps])


def _gap_keys(hashes: np.ndarray, sizes: np.ndarray, is_exact: np.ndarray) -> Keys:
    """A record has the keys for its own length, and those for a record that is a word or two longer."""
    own = _kept_and_step(sizes)
    longer = _kept_and_step(sizes + 1 + (sizes + 1 >= _WIDER_GAPS[0]))
    own[0, is_exact] = longer[0, is_exact] = sizes[is_exact]
    longer[0, (longer == own).all(axis=0)] = 0
    kept, steps = np.concatenate([own, longer], axis=1)
    records = np.tile(np.arange(len(sizes)), 2)
    gaps, starts = sizes[records] - kept, (np.cumsum(sizes) - sizes)[records]
    counts = np.where(kept < _FEWEST_WORDS, 0, np.where(gaps, kept // steps + 1, 1))

    # A key is a polynomial in _BASE. With its prefix sums, the words on either side of a gap are two terms.
    sums = np.zeros(len(hashes) + 1, np.uint64)
    powers, inverses = _powers(len(sums).bit_length())
    np.cumsum(hashes * powers[: len(hashes)], out=sums[1:])
    before, after = inverses[starts], inverses[starts + gaps]
    ends = sums[starts + sizes[records]] * after - sums[starts] * before
    places = np.repeat(starts - (np.cumsum(counts) - counts) * steps, counts)
    places += np.arange(len(places)) * np.repeat(steps, counts)
    values = sums.take(places) * np.repeat(before, counts) + np.repeat(ends, counts)
    values -= sums.take(places + np.repeat(gaps, counts)) * np.repeat(after, counts)
    return Keys(values, np.repeat(records, counts))


@lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first 2^bits powers of _BASE and of its inverse, modulo 2^64."""
    inverse = pow(_BASE, -1, 2**64)
    return np.cumprod(np.full(2**bits, _BASE, np.uint64)), np.cumprod(np.full(2**bits, inverse, np.uint64))


def _band_keys(hashes: np.ndarray, sizes: np.ndarray) -> Keys:
    """Hash each trigram into a bin, which keeps its least hash. A key is the sum of a band of bins."""
    is_long, bins = sizes >= _LONG_WORDS, _BANDS * _BAND_BINS
    records, hashes = np.flatnonzero(is_long), hashes[np.repeat(is_long, sizes)]
    owners, base = np.repeat(np.arange(len(records)), sizes[records]), np.uint64(_BASE)
    trigrams = _mix((hashes[:-2] * base + hashes[1:-1]) * base + hashes[2:])
    places = owners[2:] * bins + ((trigrams.view(np.int64) & 0xFFFF) * bins >> 16)
    trigrams[owners[2:] != owners[:-2]] = _EMPTY
    least = np.full(len(records) * bins, _EMPTY, np.uint64)
    np.minimum.at(least, places, trigrams)
    bands = least.reshape(-1, _BAND_BINS)
    filled = np.flatnonzero(np.count_nonzero(bands != _EMPTY, axis=1) >= _FEWEST_BINS)
    return Keys(_mix(bands[filled].sum(axis=1)), records[filled // _BANDS])


def text_hashes(texts: pa.Array) -> np.ndarray:
    """Hash each text by its length, and by the exclusive or of all its runs of eight bytes.

    A manifest's `text_fingerprint` depends on these hashes.
    """
    content, edges = string_buffers(texts)
    runs = np.zeros(len(content) // 8 + 1, "<u8")
    runs.view(np.uint8)[: len(content)] = content
    places, bits = edges >> 3, (edges & 7).view(np.uint64) << 3
    partial = runs[places] >> bits << bits
    before = np.bitwise_xor.accumulate(runs, out=runs)[places] ^ partial
    folded = before[1:] ^ before[:-1]
    aligned = folded >> bits[:-1] | folded << (-bits[:-1] & 63)
    return _mix(_mix(aligned) + np.diff(edges + np.arange(len(edges))).view(np.uint64))


def _mix(values: np.ndarray) -> np.ndarray:
    """Scramble the values in place, with the finaliser of SplitMix64."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
