"""Split NLTK's Brown corpus as nearly like the paper as its text allows."""

import re

_VALID_FROM, _TEST_FROM = 800_000, 1_000_000


def splits(files: dict[str, bytes]) -> dict[str, str]:
    """Return each split's text without its tags, one paragraph a line."""
    found, start = {name: list[str]() for name in ("train", "valid", "test")}, 0
    for name in sorted(files):
        for tokens in filter(None, map(str.split, re.split(r"\n\s*\n", files[name].decode("latin-1")))):
            paragraph = " ".join(token.rpartition("/")[0] for token in tokens)
            found["train" if start < _VALID_FROM else "valid" if start < _TEST_FROM else "test"].append(
                paragraph
            )
            start += len(tokens) + 1  # This counts the words and the end mark.
    return {name: "\n".join(paragraphs) for name, paragraphs in found.items()}
