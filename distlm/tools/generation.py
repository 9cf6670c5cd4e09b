"""Sample text from a model, one word at a time."""

from dataclasses import dataclass

import numpy as np

from distlm import randomness
from distlm.data.vocabulary import END, UNKNOWN
from distlm.scoring.scorer import Scorer


@dataclass(frozen=True)
class Sampler:
    scorer: Scorer
    temperature: float
    """A temperature of 0 always takes the likeliest word."""
    top_k: int | None
    most_words: int

    def continuation(self, prompt: np.ndarray, key: randomness.Key) -> list[int]:
        """Sample the ids that follow the prompt, up to the record's end. `<unk>` is never drawn."""
        ids, random = list(prompt), randomness.generator(key)
        while len(ids) < len(prompt) + self.most_words:
            logs = self.scorer.next_log_probs(np.array(ids, np.int64)).astype(np.float64)
            logs[UNKNOWN] = -np.inf
            if not ids:
                logs[END] = -np.inf  # A record is never blank.
            if self.top_k:
                logs[np.argsort(-logs, kind="stable")[self.top_k :]] = -np.inf
            # The largest of log p / T plus Gumbel noise is a draw from p^(1/T).
            noise = random.gumbel(size=len(logs))
            scale = max(self.temperature, 1)  # Neither term is made larger, so neither can overflow.
            if (word := int(np.argmax(logs / scale + self.temperature / scale * noise))) == END:
                break
            ids.append(word)
        return ids[len(prompt) :]
