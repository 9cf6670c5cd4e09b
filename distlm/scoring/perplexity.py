"""Perplexity, counting every token once, end marks included."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from distlm.corpus.examples import Examples, examples_of_records
from distlm.corpus.readers import describe_skipped, read_records
from distlm.corpus.readers.spans import Reading
from distlm.corpus.vocabulary import UNKNOWN
from distlm.scoring.models import LanguageModel
from distlm.tracking.progress import Meter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    perplexity: float
    perplexity_excluding_oov: float
    """Without the predictions of the unknown word. It still appears in contexts."""
    tokens: int
    oov: int


def evaluate(model: LanguageModel, chunks: Iterable[Examples]) -> Evaluation | None:
    """Nothing, if there are no examples."""
    total = of_known = 0.0
    tokens = oov = 0
    for examples in chunks:
        log_probs, known = model.log_probs(examples), examples.targets != UNKNOWN
        total += log_probs.sum()
        of_known += log_probs[known].sum()
        tokens += examples.size
        oov += int((~known).sum())
    if not tokens:
        return None
    return Evaluation(_perplexity(total, tokens), _perplexity(of_known, tokens - oov), tokens, oov)


def examples_in_file(model: LanguageModel, reading: Reading) -> Iterator[Examples]:
    """A file's examples, by the model's own tokenizer and vocabulary."""
    for records in read_records(reading):
        ids = model.vocabulary.encode(records)
        yield from examples_of_records(ids, model.order, len(model.vocabulary)).in_chunks()
    if reading.skipped:
        log.warning("%s", describe_skipped(reading.span, reading.skipped))


def metered(chunks: Iterable[Examples], total: int | None) -> Iterator[Examples]:
    """Shows progress as they are scored."""
    done = 0
    with closing(Meter(total)) as meter:
        for examples in chunks:
            yield examples
            done += examples.size
            meter.show(done, f"scored {done:,} tokens")


def _perplexity(log_prob: float, tokens: int) -> float:
    try:
        return math.exp(-log_prob / tokens)
    except OverflowError:
        return math.inf
