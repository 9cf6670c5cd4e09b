"""Tell text whose paragraphs run over several lines from text with a record on each line."""

import itertools
import re
from statistics import fmean, median

_SENTENCE_END = re.compile(r"[.!?\u3002]\W*$")
_LONGEST_SENTENCE, _LONGEST_PARAGRAPH = 200, 50
"""These are typical lengths, in characters and in lines."""
_WIDTHS, _RAGGED_WIDTHS = range(30, 133), range(60, 133)
_FEWEST_BREAKS, _LONGEST_WORD = 4, 15


def has_paragraphs(lines: list[str], most_lines: int = _LONGEST_PARAGRAPH) -> bool:
    """Say whether blank lines part the text into groups of lines, which are not paragraphs themselves."""
    paragraphs = _paragraphs(lines)
    lengths = [len(line) for paragraph in paragraphs for line in paragraph[:-1]]
    is_parted = len(paragraphs) > 1 and 0 < len(lengths) < most_lines * len(paragraphs)
    return is_parted and median(lengths) <= _LONGEST_SENTENCE


def is_hard_wrapped(lines: list[str], is_whole: bool) -> bool:
    """Say whether lines break in mid-sentence where the next word would not fit, until a paragraph ends.

    Verse has lines of like lengths too, but they start with capitals, or a stanza's last is no shorter.
    """
    paragraphs = [paragraph for paragraph in _paragraphs(lines) if len(paragraph) > 1]
    breaks = [pair for paragraph in paragraphs for pair in itertools.pairwise(paragraph)]
    last_lines = [paragraph[-1] for paragraph in (paragraphs if is_whole else paragraphs[:-1])]
    if len(breaks) < _FEWEST_BREAKS:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 95 // 100]
    needed = [len(line) + 1 + min(len(following.split()[0]), _LONGEST_WORD) for line, following in breaks]
    # A book may have been wrapped by hand, and starts with a table of contents.
    margin, share = (width * 0.9, 2 / 3) if width in _RAGGED_WIDTHS else (width, 0.9)
    if width not in _WIDTHS or sum(length > margin for length in needed) < min(
        share * len(breaks) + 1, len(breaks)
    ):
        return False
    if fmean(following.lstrip()[0].isupper() and not following.isupper() for _, following in breaks) > 2 / 3:
        return False
    if fmean(bool(_SENTENCE_END.search(line[-8:])) for line, _ in breaks) > 1 / 3:
        return False
    if not last_lines:
        return True
    is_exact = min(needed) > width and all(_SENTENCE_END.search(line[-8:]) for line in last_lines)
    return is_exact or fmean(len(line) < width * 3 / 4 for line in last_lines) >= 1 / 3


def _paragraphs(lines: list[str]) -> list[list[str]]:
    return [list(group) for is_filled, group in itertools.groupby(map(str.rstrip, lines), bool) if is_filled]
