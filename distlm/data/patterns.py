"""Apply regular expressions in a way that is also quick on short text.

Arrow compiles a pattern at every call, which takes 20 ms if it has Unicode classes. For short text, each
class is therefore first narrowed to the blocks of Unicode that the text uses.
"""

import re
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SHORT_BYTES = 2**13
_BLOCK, _LATIN = 256, frozenset([0])
_CLASS = re.compile(r"\[[^]]*\\[pP][^]]*\]|\\[pP](?:\{\w+\}|\w)")
_NOTHING = r"^\x00-\x{10ffff}"


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, _pattern_for(text, pattern))


def replace_matches(text: pa.Array, pattern: str, replacement: str) -> pa.Array:
    return pc.replace_substring_regex(text, _pattern_for(text, pattern), replacement)


@lru_cache(maxsize=256)
def in_python(pattern: str, blocks: frozenset[int]) -> re.Pattern[str]:
    """Compile one of Arrow's patterns for text in those blocks. Python's own lack Unicode's classes."""
    return re.compile(re.sub(r"\\x\{(\w+)\}", lambda found: rf"\U{found[1]:0>8}", _narrowed(pattern, blocks)))


def blocks_of(text: str) -> frozenset[int]:
    return _LATIN if text.isascii() else frozenset(ord(each) // _BLOCK for each in set(text))


def _pattern_for(text: pa.Array, pattern: str) -> str:
    if text.nbytes > _SHORT_BYTES:
        return pattern
    return _narrowed(pattern, blocks_of("".join(text.to_pylist())))


@lru_cache(maxsize=256)
def _narrowed(pattern: str, blocks: frozenset[int]) -> str:
    return _CLASS.sub(
        lambda found: f"[{''.join(_members(found[0], block) for block in blocks) or _NOTHING}]", pattern
    )


@cache
def _members(character_class: str, block: int) -> str:
    first = block * _BLOCK
    characters = pa.array(map(chr, range(first, first + _BLOCK)), pa.string())
    is_member = pc.match_substring_regex(characters, character_class).to_numpy(zero_copy_only=False)
    runs = first + np.flatnonzero(np.diff(is_member, prepend=False, append=False)).reshape(-1, 2)
    return "".join(rf"\x{{{start:x}}}-\x{{{stop - 1:x}}}" for start, stop in runs)
