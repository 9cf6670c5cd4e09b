"""Most chunks of a text are common words as they stand. Looking those up spares them the tokenizer."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.tokens import string_buffers
from distlm.data.vocabulary import SPECIAL_WORDS, UNKNOWN, Encoded, Vocabulary
from distlm.data.words import chunks_of
from distlm.kernels.spellings import KEY_BYTES, SLOT_BITS, key_of, look_up_words, slots_of

_MOST_WORDS = 2**16


class CommonWords:
    """The tokenizer must work on each chunk between spaces alone, which one of subwords does not."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        words = vocabulary.words.take(np.argsort(-vocabulary.counts, kind="stable")[:_MOST_WORDS])
        ids, lengths, _ = vocabulary.ids_and_lengths(words)
        ids = np.append(ids, UNKNOWN)[np.cumsum(lengths) - 1]
        is_usable = (lengths == 1) & (pc.binary_length(words).to_numpy() < KEY_BYTES)
        # The table keeps no spellings, so `<unk>` itself is the only unknown word in it.
        is_usable &= (ids != UNKNOWN) | pc.equal(words, SPECIAL_WORDS[UNKNOWN]).to_numpy(zero_copy_only=False)
        self._ids = np.append(ids[is_usable], [-1, -1])
        spelled = b"".join(key_of(word.encode()) for word in words.filter(is_usable).to_pylist())
        self._keys = np.frombuffer(spelled + b"\xff" * KEY_BYTES, np.int64).reshape(
            -1, 2
        )  # The last matches nothing.
        slots, commonest = np.unique(slots_of(self._keys), return_index=True)
        self._slots = np.zeros(2**SLOT_BITS, np.int32)
        self._slots[slots] = commonest

    def ids_and_lengths(self, records: pa.Array) -> Encoded:
        """Return what the vocabulary's method of this name does."""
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
