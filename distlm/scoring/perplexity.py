"""Perplexity, counting every token once, end marks included."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from distlm.corpus.examples import Examples, examples_of_records
from distlm.corpus.readers import read_records
from distlm.corpus.vocabulary import UNKNOWN
from distlm.scoring.models import LanguageModel

_CHUNK_TOKENS = 2**14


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


def examples_in_file(model: LanguageModel, path: str, encoding: str) -> Iterator[Examples]:
    """A text file's examples, by the model's own tokenizer and vocabulary."""
    ids: list[int] = []
    for record in read_records(path, encoding):
        ids += model.vocabulary.encode(record)
        if len(ids) >= _CHUNK_TOKENS:
            yield examples_of_records(ids, model.order, len(model.vocabulary))
            ids = []
    if ids:
        yield examples_of_records(ids, model.order, len(model.vocabulary))


def _perplexity(log_prob: float, tokens: int) -> float:
    try:
        return math.exp(-log_prob / tokens)
    except OverflowError:
        return math.inf
