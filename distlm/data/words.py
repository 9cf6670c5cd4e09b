"""Implement the `whitespace` tokenizer, and the `words` tokenizer, which splits further.

Text is first cut into chunks at ASCII spaces, which is quick. The rest is done once for each distinct chunk.

Arrow compiles a pattern at every call, which takes 20 ms if it has Unicode classes. For text that is short or
of one script, each class is therefore first narrowed to the blocks of Unicode that the text uses.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.tokens import Tokens, from_buffers, string_buffers

_ALONE = r"\p{Han}\p{Hiragana}"
_LETTER = rf"[^\PL{_ALONE}]"
_IN_WORD = rf"(?:\p{{Nd}}(?:[.,]\p{{Nd}})*|[^\pP\pS\pZ\pC\p{{No}}{_ALONE}]|[\p{{Pc}}\x{{200c}}\x{{200d}}])"
_FIRST_TOKENS = (
    "<(?:unk|/?s)>",  # Marks left by other toolkits stay whole.
    f"{_IN_WORD}(?:{_IN_WORD}|'{_LETTER})*",  # Words keep accents, apostrophes and decimal marks.
    r".\pM*",  # Any other character is a token by itself.
)
_TAG = "[A-Za-z][A-Za-z_-]{2,}"
_LATER_TOKENS = (
    f"\\[{_TAG}\\]|<{_TAG}>|\\{{{_TAG}\\}}",  # A transcript's tags stay whole, as in [noise].
    r"[<\x5b{]{6,}|(?:[^\pL\pN\pZ\pC\pM<\x5b{]\pM*){6,}",  # Each of a row of dots would predict the next.
)
_TOKEN = {1: "|".join(_FIRST_TOKENS), 2: "|".join(_LATER_TOKENS + _FIRST_TOKENS)}
"""These are the patterns by `Tokenizer.rules`."""
# Soft hyphens and word joiners are dropped. Zero-width spaces and curly apostrophes become plain ones.
_TYPOGRAPHY = {"\u00ad": "", "\u2060": "", "\ufeff": "", "\u200b": " ", "\u2019": "'"}
_DIRECTION_MARKS = r"[\x{61c}\x{200e}\x{200f}\x{202a}-\x{202e}\x{2066}-\x{2069}]"
_MARK, _GAP = "[!-/:-@\\[-^`{-~¡-¿\u2010-\u2bff\u3001-\u3003\u30fb]", "[ \t\r\n\xa0]*"
_SPACED_ROW = re.compile(rf"({_MARK})(?:{_GAP}\1){{5,}}")
# Other tokenizers leave clitics apart, and WikiText also the marks within words and numbers.
_LEFT_APART = r" (?:@([-,.])@ |(n?') ?(s|t|d|m|ll|re|ve)( |$))"
_APART_IN_PYTHON = re.compile(_LEFT_APART)

UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
"""These scripts have no spaces: those from Thai to Burmese, and Khmer, the kana and the Han characters."""

_APART, _JOINED = r"^([,.]|'s|n't|<unk>)$|\pL@@$|^(▁|##)\pL", r"\pL{2}(,|'s|n't)$|^\p{Ll}{4,}\.$"
_FEWEST_SIGNS = 3

Transform = Callable[[pa.Array], pa.Array]

_SHORT_BYTES, _LONG_BYTES, _FEW_BLOCKS = 2**13, 2**20, 3
_BLOCK, _LATIN = 256, frozenset([0])
_CLASS = re.compile(r"\[[^]]*\\[pP][^]]*\]|\\[pP](?:\{\w+\}|\w)")
_NOTHING = r"^\x00-\x{10ffff}"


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
    by_chunk = pa.ListArray.from_arrays(edges, distinct.indices).take(coded.indices)
    lengths = np.diff(by_chunk.offsets.to_numpy()[firsts].astype(np.int64))
    return Tokens(distinct.dictionary, by_chunk.values.to_numpy(), lengths)


def chunks_of(records: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Cut the text before each ASCII space, without a copy. Also return the records' chunk offsets."""
    content, starts = string_buffers(records)
    is_cut = np.empty(len(content) + 1, bool)
    np.equal(content, ord(" "), out=is_cut[:-1])
    is_cut[starts] = True
    cuts = np.flatnonzero(is_cut)
    return from_buffers(content, cuts), cuts.searchsorted(starts)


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
    unspaced = counts[matches(given.words, f"^[{UNSPACED}]{{2,4}}$").to_numpy(zero_copy_only=False)].sum()
    is_segmented = unspaced > max(len(given.indices) / 4, len(records))
    if not is_segmented and (apart < _FEWEST_SIGNS or apart <= 10 * joined):
        return False
    return len(split_into_words(records, lambda text: text, 2).indices) > len(given.indices)


def split_into_words(records: pa.Array, fold: Transform, rules: int) -> Tokens:
    def spaced(text: pa.Array) -> pa.Array:
        for character, plain in _TYPOGRAPHY.items():
            text = pc.replace_substring(text, character, plain)
        text = pc.replace_substring_regex(text, _DIRECTION_MARKS, "") if rules > 1 else text
        # Normalise twice: some letters compose only in lower case, and some lower-case differently composed.
        text = pc.utf8_normalize(fold(pc.utf8_normalize(text, "NFC")), "NFC")
        mixed = pc.invert(matches(text, rf"^{_LETTER}*$"))
        return pc.replace_with_mask(text, mixed, replace_matches(text.filter(mixed), _TOKEN[rules], r"\0 "))

    return split_at_whitespace(records, spaced)


def words_in(chunk: str, fold: Callable[[str], str], rules: int) -> list[str]:
    """Do what `split_into_words` does, for printable text without spaces."""
    text = unicodedata.normalize("NFC", fold(unicodedata.normalize("NFC", chunk.replace("\u2019", "'"))))
    return _in_python(_TOKEN[rules], _blocks_of(text)).findall(text)


def closed_up(text: str) -> str:
    """Take out the spaces that make one text differ from another that has the same words.

    Those are in rows of marks, as in `. . . . . .`, and in tokenised text, as in `Ann 's well @-@ fed cat`.
    """
    if " '" in text or " @" in text or " n'" in text:
        text = _APART_IN_PYTHON.sub(r"\1\2\3\4", text)
    return _rows_closed(text)


def all_closed_up(records: pa.Array) -> pa.Array:
    row = f"({_MARK}{_GAP}){{6}}"
    if not (is_open := pc.match_substring_regex(records, f"{_LEFT_APART}|{row}")).true_count:
        return records
    some = pc.replace_substring_regex(records.filter(is_open), _LEFT_APART, r"\1\2\3\4")
    has_row = pc.match_substring_regex(some, row)
    rows = pa.array(map(_rows_closed, some.filter(has_row).to_pylist()), some.type)
    return pc.replace_with_mask(records, is_open, pc.replace_with_mask(some, has_row, rows))


def _rows_closed(text: str) -> str:
    return _SPACED_ROW.sub(lambda row: "".join(row[0].split()), text)


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, _pattern_for(text, pattern))


def replace_matches(text: pa.Array, pattern: str, replacement: str) -> pa.Array:
    return pc.replace_substring_regex(text, _pattern_for(text, pattern), replacement)


@lru_cache(maxsize=256)
def _in_python(pattern: str, blocks: frozenset[int]) -> re.Pattern[str]:
    """Compile one of Arrow's patterns for text in those blocks. Python's own lack Unicode's classes."""
    return re.compile(re.sub(r"\\x\{(\w+)\}", lambda found: rf"\U{found[1]:0>8}", _narrowed(pattern, blocks)))


def _blocks_of(text: str) -> frozenset[int]:
    return _LATIN if text.isascii() else frozenset(ord(letter) // _BLOCK for letter in set(text))


def _pattern_for(text: pa.Array, pattern: str) -> str:
    if not len(text) or text.nbytes > _LONG_BYTES:
        return pattern if len(text) else _narrowed(pattern, _LATIN)
    blocks = _blocks_of(string_buffers(text.cast(pa.large_string()))[0].tobytes().decode())
    return (
        _narrowed(pattern, blocks) if len(blocks) <= _FEW_BLOCKS or text.nbytes <= _SHORT_BYTES else pattern
    )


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
