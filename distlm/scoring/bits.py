"""Define bits per byte, which compares models whatever their vocabularies and tokenizers.

An unknown word costs the whole probability of `<unk>`, and then its spelling. The spelling's code is the same
for every model: each UTF-8 byte, and then a terminator, is one of 257 equally likely symbols.
"""

import math
from typing import Any

_SYMBOL_BITS = math.log2(257)


def bits_per_byte(log_prob: Any, oov: Any, unknown_bytes: Any, text_bytes: Any) -> Any:
    """Take numbers, or arrays of them. `log_prob` is in nats, and covers every token and end mark."""
    return (-log_prob / math.log(2) + (unknown_bytes + oov) * _SYMBOL_BITS) / text_bytes
