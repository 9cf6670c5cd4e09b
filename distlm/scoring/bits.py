"""Define bits per byte, which compares models whatever their vocabularies and tokenizers.

An unknown word costs its share of the probability of `<unk>`, which is about the same under any vocabulary,
and then its spelling. The spelling's code is the same for every model: each UTF-8 byte, and then a
terminator, is one of 257 equally likely symbols. The shares waste probability, so this is an upper bound.
"""

import math
from typing import Any

from distlm.data.vocabulary import UNKNOWN, Vocabulary

_SYMBOL_BITS = math.log2(257)


def unknown_shares(vocabulary: Vocabulary) -> int:
    """Count the shares of `<unk>`'s probability. Each use of it in training counts as a word of its own."""
    return max(int(vocabulary.counts[UNKNOWN]), 1)


def bits_per_byte(
    vocabulary: Vocabulary, log_prob: Any, oov: Any, unknown_bytes: Any, text_bytes: Any
) -> Any:
    """Take numbers, or arrays of them. `log_prob` is in nats, with end marks and with `<unk>` unshared."""
    unknown_bits = oov * math.log2(unknown_shares(vocabulary)) + (unknown_bytes + oov) * _SYMBOL_BITS
    return (unknown_bits - log_prob / math.log(2)) / text_bytes
