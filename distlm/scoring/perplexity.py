"""Measure perplexity, counting every token once, end marks included."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from distlm.corpus.dataset import Dataset
from distlm.corpus.examples import Examples, Reach, chunks_of_records
from distlm.corpus.readers import read_records
from distlm.corpus.readers.spans import Reading
from distlm.corpus.vocabulary import UNKNOWN, Vocabulary
from distlm.runs.progress import Meter
from distlm.scoring.models import LanguageModel, Normalising

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    perplexity: float
    perplexity_excluding_oov: float
    """This leaves out the predictions of the unknown word, which still appears in contexts."""
    tokens: int
    oov: int
    log_normalizer_mean: float | None = None
    """Only a network has this, in nats. Fast scoring takes every log normaliser to be 0."""
    log_normalizer_std: float | None = None


def evaluate(model: LanguageModel, chunks: Iterable[Examples]) -> Evaluation | None:
    """Evaluate the model on the examples, or return None if there are none."""
    total = of_known = 0.0
    moments = np.zeros(2)
    tokens = oov = 0
    for examples in chunks:
        if isinstance(model, Normalising):
            log_probs, normalisers = model.terms(examples)
            moments += normalisers.sum(), np.square(normalisers).sum()
        else:
            log_probs = model.log_probs(examples)
        known = examples.targets != UNKNOWN
        total += log_probs.sum()
        of_known += log_probs[known].sum()
        tokens += examples.size
        oov += int((~known).sum())
    if not tokens:
        return None
    mean, square = (moments / tokens).tolist()
    spread = (mean, math.sqrt(max(square - mean**2, 0))) if isinstance(model, Normalising) else ()
    return Evaluation(_perplexity(total, tokens), _perplexity(of_known, tokens - oov), tokens, oov, *spread)


def examples_in_split(reach: Reach, data: Dataset, split: str, most: int | None = None) -> Iterator[Examples]:
    """Yield the examples of a split, or an even sample of `most` of them, and show progress."""
    examples = data.split(split, reach)
    if most is None or examples.tokens <= most:
        return metered(examples, examples.tokens)
    return metered(examples.sample(most).in_chunks(), most)


def examples_in_file(reach: Reach, vocabulary: Vocabulary, reading: Reading) -> Iterator[Examples]:
    """Yield a file's examples, using a model's own tokenizer and vocabulary."""
    before = np.empty(0, np.int32)
    for records in read_records(reading):
        ids = vocabulary.encode(records, reading.config.keep_blank)
        yield from chunks_of_records(ids, len(vocabulary), reach, before=before)
        before = np.concatenate([before, ids])[-reach.history :]
    for warning in reading.warnings():
        log.warning("%s", warning)


def metered(chunks: Iterable[Examples], total: int | None) -> Iterator[Examples]:
    """Pass the chunks through, and show progress as they are scored."""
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
