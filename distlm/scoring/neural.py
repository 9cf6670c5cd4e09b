"""A stored network, whole, in one process."""

import numpy as np
import torch

from distlm.config.schema import SoftmaxConfig
from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import SPECIAL_WORDS
from distlm.model.network import Hidden
from distlm.model.parameter import NONE, Parameter
from distlm.model.stored_network import StoredNetwork
from distlm.parallel.mesh import Axis
from distlm.softmax.exact import ExactSoftmax
from distlm.storage import Folder

_BATCH = 512


class NeuralModel:
    def __init__(self, folder: Folder) -> None:
        self._stored = stored = StoredNetwork.find(folder)
        size, config = stored.vocab_size, stored.config
        self.order, self.vocabulary = config.order, stored.vocabulary()
        self._features = stored.read("features", size + 1, config.features)
        self._hidden = Hidden(config).requires_grad_(False)
        for name, weight in self._hidden.named_parameters():
            stored.read_into(f"hidden.{name}", range(len(weight)), weight)
        table = Parameter(
            "output", stored.read("output", size, self._hidden.width + 1), range(size), size, NONE
        )
        self._output = ExactSoftmax(SoftmaxConfig(), table, Axis(), self.vocabulary.counts)
        self._rows = np.argsort(stored.read("output.words", size, dtype=torch.int64).numpy())

    def log_probs(self, examples: Examples) -> np.ndarray:
        """Each target's log probability in nats: (examples,) float64."""
        found = np.empty(examples.size)
        for start in range(0, examples.size, _BATCH):
            contexts, targets = examples.take(range(start, start + _BATCH))
            states = self._hidden(self._features[torch.from_numpy(contexts)].flatten(1))
            found[start : start + _BATCH] = self._output.log_probs(states, self._rows[targets]).numpy()
        return found

    def save(self, folder: Folder) -> None:
        self._stored.copy_to(folder)

    def nearest(self, word: str, count: int, among: int) -> list[str]:
        """The words whose features point most nearly the same way, of the `among` commonest."""
        index, first = self.vocabulary.ids[word], len(SPECIAL_WORDS)
        candidates = self._features[first : min(among, len(self.vocabulary))]
        ranked = (
            torch.cosine_similarity(candidates, self._features[index][None]).argsort(descending=True) + first
        )
        return [
            self.vocabulary.words[other].as_py() for other in ranked[: count + 1].tolist() if other != index
        ][:count]
