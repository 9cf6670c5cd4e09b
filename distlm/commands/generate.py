"""`distlm generate` continues a prompt, or lists the words most likely to follow it."""

import logging
from collections.abc import Iterator

import numpy as np

from distlm.commands.paths import find_model
from distlm.data.vocabulary import UNKNOWN, Vocabulary
from distlm.scoring.interface import Model
from distlm.tools.generation import Sampler

log = logging.getLogger(__name__)


def generate(
    model: str, prompt: str, count: int, seed: int, temperature: float, top_k: int | None, max_words: int
) -> Iterator[str]:
    """Yield `count` texts that start with the prompt."""
    handle = find_model(model, share_unknown=False)
    sampler = Sampler(handle.open(), temperature, top_k, max_words)
    vocabulary, tokens = sampler.scorer.model.vocabulary, Model(handle).tokenize(prompt)
    ids = _encode_prompt(tokens, vocabulary)
    for number in range(count):
        drawn = sampler.continuation(ids, (seed, "generate", number))
        words = tokens + [vocabulary.words[each].as_py() for each in drawn]
        text = vocabulary.tokenizer.joined(words)
        # Subwords may hold line breaks. Any other token stays as it is, even a no-break space.
        yield " ".join(text.split()) if vocabulary.tokenizer.definition else text


def next_words(model: str, prompt: str, count: int) -> dict[str, float]:
    """Return the `count` likeliest next words, with their log10 probabilities."""
    handle = find_model(model, share_unknown=False)
    opened = Model(handle)
    _encode_prompt(opened.tokenize(prompt), handle.open().model.vocabulary)
    return opened.next_words(prompt, top=count)


def _encode_prompt(tokens: list[str], vocabulary: Vocabulary) -> np.ndarray:
    """Return the prompt's ids, and warn of those of its tokens that the model does not know."""
    ids = np.array(list(map(vocabulary.id_of, tokens)), np.int32)
    if unknown := [token for token, index in zip(tokens, ids, strict=True) if index == UNKNOWN]:
        log.warning("the model does not know %s", ", ".join(map(repr, dict.fromkeys(unknown))))
    return ids
