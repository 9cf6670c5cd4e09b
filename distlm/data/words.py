"""Implement the `whitespace` tokenizer, and the `words` tokenizer, which splits further.

Text is first cut into chunks at ASCII spaces, which is quick. The rest is done once for each distinct chunk.
"""

import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.patterns import blocks_of, in_python, matches, replace_matches
from distlm.data.tokens import Tokens, from_buffers, string_buffers

_ALONE = r"\p{Han}\p{Hiragana}"
_LETTER = rf"[^\PL{_ALONE}]"
_IN_WORD = rf"(?:\p{{Nd}}(?:[.,]\p{{Nd}})*|[^\pP\pS\pZ\pC\p{{No}}{_ALONE}]|[\p{{Pc}}\x{{200c}}\x{{200d}}])"
_TOKEN = "|".join(
    [
        "<(?:unk|/?s)>",  # Marks left by other toolkits stay whole.
        f"{_IN_WORD}(?:{_IN_WORD}|'{_LETTER})*",  # Words keep accents, apostrophes and decimal marks.
        r".\pM*",  # Any other character is a token by itself.
    ]
)
# Soft hyphens and word joiners are dropped. Zero-width spaces and curly apostrophes become plain ones.
_TYPOGRAPHY = {"\u00ad": "", "\u2060": "", "\ufeff": "", "\u200b": " ", "\u2019": "'"}

_APART, _JOINED = r"^([,.]|'s|n't|<unk>)$", r"\pL{2}(,|'s|n't)$|^\p{Ll}{4,}\.$"
_FEWEST_SIGNS = 3

Transform = Callable[[pa.Array], pa.Array]


def split_at_whitespace(records: pa.Array, change: Transform, only_ascii: bool = False) -> Tokens:
    """Split at white space, after applying `change`, which may insert more, to each distinct chunk."""
    chunks, firsts = chunks_of(records)
    coded = pc.dictionary_encode(chunks)
    changed = change(pc.ascii_ltrim_whitespace(coded.dictionary))
    # Arrow's split looks past the end of a string that ends in white space, and may then keep that space.
    if only_ascii:
        pieces = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(changed))
    else:
        pieces = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(changed))
    is_token = pc.binary_length(pieces.values).to_numpy() > 0
    if len(is_token) == len(changed) and is_token.all():  # Each chunk is one token, as in tokenised text.
        distinct = pc.dictionary_encode(pieces.values)
        return Tokens(distinct.dictionary, distinct.indices.to_numpy().take(coded.indices), np.diff(firsts))
    distinct = pc.dictionary_encode(pieces.values.filter(is_token))
    edges = np.concatenate([[0], np.cumsum(is_token)])[pieces.offsets.to_numpy()].astype(np.int32)
    indices, ends = _gather_runs(distinct.indices.to_numpy(), edges, coded.indices.to_numpy())
    return Tokens(distinct.dictionary, indices, np.diff(ends[firsts].astype(np.int64)))


def chunks_of(records: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Cut the text before each ASCII space, without a copy. Also return the records' chunk offsets."""
    content, starts = string_buffers(records)
    is_cut = np.empty(len(content) + 1, bool)
    np.equal(content, ord(" "), out=is_cut[:-1])
    is_cut[starts] = True
    cuts = np.flatnonzero(is_cut)
    return from_buffers(content, cuts), cuts.searchsorted(starts)


def _gather_runs(values: np.ndarray, edges: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the chosen runs of `values`. Also return the offsets of each run and of the end."""
    sizes, starts = np.diff(edges).take(chosen), np.zeros(len(chosen) + 1, np.int32)
    np.cumsum(sizes, out=starts[1:])
    places = np.repeat(edges.take(chosen) - starts[:-1], sizes)
    places += np.arange(len(places), dtype=np.int32)
    return values.take(places), starts


def is_split_again(records: pa.Array) -> bool:
    """Guess whether text is already tokenised, and the `words` tokenizer would split some of its tokens.

    In such text commas and clitics stand alone, where ordinary text has them at the end of a word.
    """
    given = split_at_whitespace(records, lambda text: text)
    counts = np.bincount(given.indices, minlength=len(given.words))
    apart, joined = (
        counts[matches(given.words, pattern).to_numpy(zero_copy_only=False)].sum()
        for pattern in (_APART, _JOINED)
    )
    is_tokenised = apart >= _FEWEST_SIGNS and apart > 10 * joined
    return bool(is_tokenised) and len(split_into_words(records, lambda text: text).indices) > len(
        given.indices
    )


def split_into_words(records: pa.Array, fold: Transform) -> Tokens:
    def spaced(text: pa.Array) -> pa.Array:
        for character, plain in _TYPOGRAPHY.items():
            text = pc.replace_substring(text, character, plain)
        # Normalise twice: some letters compose only in lower case, and some lower-case differently composed.
        text = pc.utf8_normalize(fold(pc.utf8_normalize(text, "NFC")), "NFC")
        mixed = pc.invert(matches(text, rf"^{_LETTER}*$"))
        return pc.replace_with_mask(text, mixed, replace_matches(text.filter(mixed), _TOKEN, r"\0 "))

    return split_at_whitespace(records, spaced)


def words_in(chunk: str, fold: Callable[[str], str]) -> list[str]:
    """Do what `split_into_words` does, for printable text without spaces."""
    text = unicodedata.normalize("NFC", fold(unicodedata.normalize("NFC", chunk.replace("\u2019", "'"))))
    return in_python(_TOKEN, blocks_of(text)).findall(text)
