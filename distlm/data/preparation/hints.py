"""Judge from a file's first records whether the tokenizer suits it. A hint never changes the data."""

import re
from collections.abc import Iterator

import pyarrow as pa

from distlm.data.words import is_split_again

# These are the scripts from Thai to Burmese, and Khmer, the kana and the Han characters.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_UNSPACED_LETTERS = 5  # Words in those scripts are shorter than this on average, once they are spaced.


def of_tokens(records: list[str], tokenizer: str) -> Iterator[str]:
    """Yield what seems amiss with the tokenizer, and the cure, as sentences that follow the file's name."""
    text = " ".join(records)
    if tokenizer == "words" and is_split_again(pa.array(records, pa.large_string())):
        yield (
            "looks already tokenised, and some of its tokens were split again; "
            "keep them with tokenizer=whitespace"
        )
    if tokenizer != "hf" and len(_UNSPACED.findall(text)) > _UNSPACED_LETTERS * len(text.split()):
        yield (
            "is in a script without spaces, so its tokens are not words; "
            "split it into subwords with tokenizer=hf tokenizer.path=TOKENIZER"
        )
