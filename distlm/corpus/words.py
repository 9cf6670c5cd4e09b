"""The tokenizers that split at white space, and `words`, which then splits further.

Text is cut at ASCII spaces first, which is quick. All the rest is done once for each distinct stretch.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.corpus.patterns import matches, replaced
from distlm.corpus.tokens import Tokens, from_spelling, spelling

_ALONE = r"\p{Han}\p{Hiragana}"
_LETTER = rf"[^\PL{_ALONE}]"
_IN_WORD = rf"(?:\p{{Nd}}(?:[.,]\p{{Nd}})*|[^\pP\pS\pZ\pC\p{{No}}{_ALONE}]|[\p{{Pc}}\x{{200c}}\x{{200d}}])"
_TOKEN = "|".join(
    [
        "<(?:unk|/?s)>",  # marks left by other toolkits stay whole
        f"{_IN_WORD}(?:{_IN_WORD}|'{_LETTER})*",  # with its combining marks, apostrophes and decimal marks
        r".\pM*",  # any other character stands alone
    ]
)
# Soft hyphens and word joiners go, a zero-width space is a space, and a curly apostrophe is a straight one.
_TYPOGRAPHY = {"\u00ad": "", "\u2060": "", "\ufeff": "", "\u200b": " ", "\u2019": "'"}

Change = Callable[[pa.Array], pa.Array]


def at_white_space(records: pa.Array, change: Change) -> Tokens:
    """`change` gets stretches of text, and may put white space in them."""
    stretches, firsts = _stretches(records)
    coded = pc.dictionary_encode(stretches)
    changed = change(pc.ascii_ltrim_whitespace(coded.dictionary))
    # Arrow's split looks past the end of a string that ends in white space, and may then keep that space.
    pieces = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(changed))
    is_token = pc.binary_length(pieces.values).to_numpy() > 0
    distinct = pc.dictionary_encode(pieces.values.filter(is_token))
    edges = np.concatenate([[0], np.cumsum(is_token)])[pieces.offsets.to_numpy()].astype(np.int32)
    indices, ends = _joined(distinct.indices.to_numpy(), edges, coded.indices.to_numpy())
    return Tokens(distinct.dictionary, indices, np.diff(ends[firsts].astype(np.int64)))


def _stretches(records: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The text, uncopied, cut before each ASCII space; and the first stretch of each record, and the end."""
    content, starts = spelling(records)
    is_cut = np.empty(len(content) + 1, bool)
    np.equal(content, ord(" "), out=is_cut[:-1])
    is_cut[starts] = True
    cuts = np.flatnonzero(is_cut)
    return from_spelling(content, cuts), cuts.searchsorted(starts)


def _joined(values: np.ndarray, edges: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The chosen runs of `values`, one after another; and where each starts, and the end."""
    sizes, starts = np.diff(edges).take(chosen), np.zeros(len(chosen) + 1, np.int32)
    np.cumsum(sizes, out=starts[1:])
    places = np.repeat(edges.take(chosen) - starts[:-1], sizes)
    places += np.arange(len(places), dtype=np.int32)
    return values.take(places), starts


def into_words(records: pa.Array, fold: Change) -> Tokens:
    def spaced(text: pa.Array) -> pa.Array:
        for character, plain in _TYPOGRAPHY.items():
            text = pc.replace_substring(text, character, plain)
        # A letter may compose only in lower case, and lower-case differently once composed.
        text = pc.utf8_normalize(fold(pc.utf8_normalize(text, "NFC")), "NFC")
        mixed = pc.invert(matches(text, rf"^{_LETTER}*$"))
        return pc.replace_with_mask(text, mixed, replaced(text.filter(mixed), _TOKEN, r"\0 "))

    return at_white_space(records, spaced)
