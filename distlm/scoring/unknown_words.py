"""Words outside a model's vocabulary are all `<unk>`, which is likely, so they flatter a perplexity.

Scores therefore give such a word only a share of that probability, and bits per byte also charge for its
spelling. A text that is mostly unknown is noticed.
"""

import logging
import math
from typing import Any

import numpy as np
import pyarrow as pa

from distlm.data.tokenizers import ARPA
from distlm.data.vocabulary import END, UNKNOWN, Vocabulary
from distlm.data.words import matches

SYMBOL_BITS = math.log2(257)
_EXAMPLES = 3

log = logging.getLogger(__name__)


def unknown_shares(vocabulary: Vocabulary) -> int:
    """Count the shares of `<unk>`'s probability. Each use of it in training counts as a word of its own."""
    return max(int(vocabulary.counts[UNKNOWN]), 1)


def bits_per_byte(
    vocabulary: Vocabulary, log_prob: Any, oov: Any, unknown_bytes: Any, text_bytes: Any
) -> Any:
    """Return bits per byte, which compare models whatever their vocabularies and tokenizers.

    An unknown word costs its share of the probability of `<unk>`, which is about the same under any
    vocabulary, and then its spelling: each UTF-8 byte, and then a terminator, is one of 257 equally likely
    symbols. The shares waste probability, so this is an upper bound.

    The arguments are numbers or arrays. `log_prob` is in nats, with end marks and with `<unk>` unshared.
    """
    unknown_bits = oov * math.log2(unknown_shares(vocabulary)) + (unknown_bytes + oov) * SYMBOL_BITS
    return (unknown_bits - log_prob / math.log(2)) / text_bytes


def why_mostly_unknown(vocabulary: Vocabulary, counts: np.ndarray) -> str | None:
    """Describe a text in which each id occurs `counts` times, if the model knows too few of its words.

    A model that knows a share p of text like its own is expected to know p squared on another subject.
    Too few is under half of that, by more than a standard deviation, so neither a small vocabulary nor a
    short text is at fault.
    """
    seen = np.flatnonzero(counts)
    known, unknown = int(counts[seen[_is_word(vocabulary, seen)]].sum()), int(counts[UNKNOWN])
    if unknown <= known:
        return None
    words = np.flatnonzero(_is_word(vocabulary, np.arange(len(vocabulary))))
    trained = vocabulary.counts[words]
    # New text has as many new words as training saw once (Good, 1953). An ARPA file's <unk> includes those.
    familiar = trained if vocabulary.tokenizer.name == ARPA else trained[trained > 1]
    own_share = familiar.sum() / max(trained.sum() + vocabulary.counts[UNKNOWN], 1)
    expected = (known + unknown) * own_share**2
    if known >= expected / 2 - math.sqrt(expected):
        return None
    commonest = vocabulary.words.take(words[np.argsort(-trained, kind="stable")[:_EXAMPLES]]).to_pylist()
    return (
        f"is mostly unknown to the model, which knows {known:,} of the {known + unknown:,} words checked. "
        "The likely cause is another language, script, case or encoding, or a model of subwords; "
        f"write and split the text like the model's own, whose commonest words are {str(commonest)[1:-1]}"
    )


def warn_if_mostly_unknown(vocabulary: Vocabulary, records: pa.Array, name: object) -> None:
    ids = vocabulary.encode(records.drop_null())
    if cause := why_mostly_unknown(vocabulary, np.bincount(ids, minlength=len(vocabulary))):
        log.warning("%s %s", name, cause)


def _is_word(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Say which ids are known words. Punctuation and numbers are not words, because languages share them."""
    has_letter = matches(vocabulary.words.take(ids), r"\pL").to_numpy(zero_copy_only=False)
    return np.asarray(has_letter & (ids != END) & (ids != UNKNOWN))
