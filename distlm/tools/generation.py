"""Continue a prompt by sampling one word at a time, or list the words most likely to follow it."""

import logging

import numpy as np

from distlm import randomness
from distlm.data.vocabulary import END, UNKNOWN
from distlm.scoring.handle import Handle
from distlm.scoring.interface import Model

log = logging.getLogger(__name__)


class Prompt:
    """This is the start of a text, as a model reads it. Tokens that the model does not know get a warning."""

    def __init__(self, handle: Handle, text: str) -> None:
        self._model, self._scorer, self._text = Model(handle), handle.open(), text
        self._vocabulary, self._tokens = self._scorer.model.vocabulary, self._model.tokenize(text)
        self._ids = list(map(self._vocabulary.id_of, self._tokens))
        if unknown := [token for token in self._tokens if self._vocabulary.id_of(token) == UNKNOWN]:
            log.warning("the model does not know %s", ", ".join(map(repr, dict.fromkeys(unknown))))

    def next_words(self, count: int) -> dict[str, float]:
        """Return the `count` likeliest next words, with their log10 probabilities."""
        return self._model.next_words(self._text, top=count)

    def continued(self, key: randomness.Key, temperature: float, top_k: int | None, most_words: int) -> str:
        """Return the prompt with sampled words after it, up to the record's end. `<unk>` is never drawn.

        A temperature of 0 always takes the likeliest word.
        """
        ids, tokens, random = list(self._ids), list(self._tokens), randomness.generator(key)
        for _ in range(most_words):
            logs = self._scorer.next_log_probs(np.array(ids, np.int64)).astype(np.float64)
            logs[UNKNOWN] = -np.inf
            if not ids:
                logs[END] = -np.inf  # A record is never blank.
            if top_k:
                logs[np.argsort(-logs, kind="stable")[top_k:]] = -np.inf
            # The largest of log p / T plus Gumbel noise is a draw from p^(1/T).
            noise = random.gumbel(size=len(logs))
            scale = max(temperature, 1)  # Neither term is made larger, so neither can overflow.
            if (word := int(np.argmax(logs / scale + temperature / scale * noise))) == END:
                break
            ids.append(word)
            tokens.append(self._vocabulary.words[word].as_py())
        text = self._vocabulary.tokenizer.joined(tokens)
        # Subwords may hold line breaks. Any other token stays as it is, even a no-break space.
        return " ".join(text.split()) if self._vocabulary.tokenizer.definition else text
