"""Give n-grams the interface of a language model, and store them as a model folder."""

import logging
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from distlm.data.examples import Examples, Reach
from distlm.data.vocabulary import END, UNKNOWN, Vocabulary, ids_of
from distlm.ngram.backoff import Backoff
from distlm.ngram.interpolated import Interpolated
from distlm.store.folder import Folder
from distlm.store.model_folder import NGRAM, StoredModel, commit_model
from distlm.store.tensors import write_mappable

log = logging.getLogger(__name__)


class Groups(NamedTuple):
    """The n-grams see only groups of words: P(word | context) = P(group | groups) P(word | group)."""

    ids: np.ndarray
    """These V + 1 ids give each word's group, followed by the groups' start mark."""
    log_shares: np.ndarray
    """These V values give each word's log P(word | group)."""

    @classmethod
    def of(cls, ids: np.ndarray, group_count: int, counts: np.ndarray) -> "Groups":
        """Share each group's probability by its words' training counts, taking a count of 0 as 1."""
        mass = np.maximum(counts, 1)
        return cls(np.append(ids, group_count), np.log(mass / np.bincount(ids, mass)[ids]))

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"groups.{name}": each for name, each in self._asdict().items()}


@dataclass
class NgramModel:
    vocabulary: Vocabulary
    smoothing: str
    """This is the `smoothing` setting, or `arpa` for a model that was read from a file."""
    ngrams: Backoff | Interpolated
    groups: Groups | None = None

    @property
    def order(self) -> int:
        return max(self.ngrams.trie.order, 2)  # Examples have at least one word of context.

    @property
    def reach(self) -> Reach:
        return Reach(self.order)

    def log_probs(self, examples: Examples) -> np.ndarray:
        found = self.ngrams.log_probs(self._grouped(examples))
        return found + self.groups.log_shares[examples.targets] if self.groups else found

    def matched(self, examples: Examples) -> np.ndarray:
        (contexts, targets), lengths = self._grouped(examples), np.zeros(examples.size, np.int64)
        for rows, _ in self.ngrams.trie.walk([targets, *contexts.T]):
            lengths[rows] += 1
        return lengths

    def _grouped(self, examples: Examples) -> Examples:
        return Examples(*(self.groups.ids[words] for words in examples)) if self.groups else examples

    def over(self, vocabulary: Vocabulary) -> "NgramModel":
        """Convert a back-off model into a distribution over another vocabulary.

        The words that only the model has are pooled with its unknown word. That pool is shared out between
        the other vocabulary's unknown word and the words that the model lacks.
        """
        assert isinstance(self.ngrams, Backoff)
        ids, size = ids_of(vocabulary.words, self.vocabulary.words), len(self.vocabulary)
        ids[END] = END
        pool = np.ones(size + 1, bool)
        pool[ids], pool[UNKNOWN], pool[size] = False, True, False
        extra, missing = int(pool.sum()) - 1, int((ids == UNKNOWN).sum()) - 1
        if extra or missing:
            log.warning(
                f"the ARPA model lacks {missing:,} of the data's words, which share the unknown word's "
                f"probability, and has {extra:,} others, which add to it"
            )
        groups = Groups.of(ids, size, vocabulary.counts)
        return NgramModel(vocabulary, self.smoothing, self.ngrams.pool_unknown(pool), groups)

    def save(self, folder: Folder) -> None:
        arrays = {**self.ngrams.arrays(), **(self.groups.arrays() if self.groups else {})}
        model = {"smoothing": self.smoothing, "order": self.ngrams.trie.order}
        pieces = write_mappable(folder, arrays)
        commit_model(folder, self.vocabulary.stored(), pieces, family=NGRAM, model=model)

    @classmethod
    def load(cls, stored: StoredModel) -> Self:
        arrays, smoothing = stored.arrays(), stored.manifest["model"]["smoothing"]
        ngrams = (Interpolated if smoothing == "interpolated" else Backoff).from_arrays(arrays)
        groups = Groups(arrays["groups.ids"], arrays["groups.log_shares"]) if "groups.ids" in arrays else None
        return cls(Vocabulary.of_model(stored), smoothing, ngrams, groups)
