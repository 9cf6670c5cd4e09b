"""A record's text as tokens."""

import unicodedata
from collections.abc import Callable

import regex

from distlm.config.schema import TokenizerConfig

_DIGIT = regex.compile(r"\d")
_WORD = regex.compile(
    r"""
      <(?:unk|/?s)>                                  # marks left by other toolkits stay whole
    | [\w--[\p{Han}\p{Hiragana}]]+                   # a word, with its combining marks,
      (?: (?: ['\u2019](?=\p{L}) | (?<=\d)[.,](?=\d) )   # and any apostrophe or decimal mark inside it
          [\w--[\p{Han}\p{Hiragana}]]+ )*
    | \S\p{M}*                                       # any other character stands alone
    """,
    regex.VERSION1 | regex.VERBOSE,
)


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text))


_SPLITTERS: dict[str, Callable[[str], list[str]]] = {"words": _words, "whitespace": str.split}


def tokenize(text: str, config: TokenizerConfig) -> list[str]:
    if config.lowercase:
        text = text.lower()
    if config.fold_digits:
        text = _DIGIT.sub("0", text)
    return _SPLITTERS[config.name](text)
