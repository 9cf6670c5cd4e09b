"""Cut long lines into records of at most a given width, at a space or a tab wherever there is one."""

import re


def _pieces(width: int) -> re.Pattern[str]:
    return re.compile(rf"(?![ \t])(?:.{{1,{width}}}(?<![ \t])(?![^ \t])|.{{{width}}})")


def wrapped(line: str, width: int) -> list[str]:
    return [line] if len(line) <= width else _pieces(width).findall(line)


def split_off_unfinished(block: str, width: int) -> tuple[str, str]:
    """Split a block that stops within a line, before any record that the line's rest may change."""
    starts = (found.start() for found in _pieces(width).finditer(block, block.rfind("\n") + 1))
    cut = next((start for start in starts if start + width >= len(block)), len(block))
    return block[:cut].rstrip(" \t"), block[cut:]
