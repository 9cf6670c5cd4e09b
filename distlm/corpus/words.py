"""The tokenizers that split at white space, and `words`, which then splits further.

Text is cut at ASCII white space first, which is quick. All the rest is done once for each distinct stretch.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.corpus.tokens import Tokens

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
    """`change` gets text without white space, and may put some in."""
    stretches = pc.ascii_split_whitespace(records)
    coded = pc.dictionary_encode(stretches.values)
    pieces = pc.utf8_split_whitespace(change(coded.dictionary))
    is_token = pc.binary_length(pieces.values).to_numpy() > 0
    distinct = pc.dictionary_encode(pieces.values.filter(is_token))
    edges = np.concatenate([[0], np.cumsum(is_token)])[pieces.offsets.to_numpy()]
    tokens = pa.LargeListArray.from_arrays(edges, distinct.indices).take(coded.indices)
    lengths = np.diff(tokens.offsets.to_numpy()[stretches.offsets.to_numpy()])
    return Tokens(distinct.dictionary, tokens.values.to_numpy(), lengths)


def into_words(records: pa.Array, fold: Change) -> Tokens:
    def spaced(text: pa.Array) -> pa.Array:
        for character, plain in _TYPOGRAPHY.items():
            text = pc.replace_substring(text, character, plain)
        # A letter may compose only in lower case, and lower-case differently once composed.
        text = pc.utf8_normalize(fold(pc.utf8_normalize(text, "NFC")), "NFC")
        mixed = pc.invert(pc.match_substring_regex(text, rf"^{_LETTER}*$"))
        return pc.replace_with_mask(
            text, mixed, pc.replace_substring_regex(text.filter(mixed), _TOKEN, r"\0 ")
        )

    return at_white_space(records, spaced)
