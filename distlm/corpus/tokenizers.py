"""A record's text as tokens."""

import unicodedata
from collections.abc import Callable

import regex

from distlm.config.schema import TokenizerConfig

_DIGIT = regex.compile(r"\d")
# Soft hyphens and word joiners go, a zero-width space is a space, and a curly apostrophe is a straight one.
_TYPOGRAPHY = str.maketrans({"\u00ad": None, "\u2060": None, "\ufeff": None, "\u200b": " ", "\u2019": "'"})
_WORD = regex.compile(
    r"""
      <(?:unk|/?s)>                                  # marks left by other toolkits stay whole
    | [\w--[\p{Han}\p{Hiragana}]]+                   # a word, with its combining marks,
      (?: (?: '(?=\p{L}) | (?<=\d)[.,](?=\d) )   # and any apostrophe or decimal mark inside it
          [\w--[\p{Han}\p{Hiragana}]]+ )*
    | \S\p{M}*                                       # any other character stands alone
    """,
    regex.VERSION1 | regex.VERBOSE,
)


def _words(text: str) -> list[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_TYPOGRAPHY))
    return _WORD.findall(text)


_SPLITTERS: dict[str, Callable[[str], list[str]]] = {"words": _words, "whitespace": str.split}


def tokenize(text: str, config: TokenizerConfig) -> list[str]:
    if config.lowercase:
        text = text.lower()
    if config.fold_digits:
        text = _DIGIT.sub("0", text)
    return _SPLITTERS[config.name](text)
