"""The tree softmax has P(word) = P(its class) P(word | its class), with both factors exactly normalised.

The first factor is an exact softmax over a table of classes. For the second, an example reads the rows of its
target's class alone. The table of classes is small, so every worker has a copy of it.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.data.vocabulary import log_unigram
from distlm.model.fetching import Lookup, fetch
from distlm.model.parameter import Gradients, NewTable, Parameter
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.model.softmax.exact import ExactSoftmax
from distlm.model.softmax.layer import OutputLayer, RowOrder, Targets, Train, Workload
from distlm.parallel.mesh import Mesh
from distlm.parallel.ownership import Ownership
from distlm.ragged import Ragged, ranges

_CLASSES_PER_ROOT = 6  # A class's row is in a dense product, so it costs far less than a gathered word's.


@dataclass(frozen=True)
class ClassOrder(RowOrder):
    """A class is a run of ids, and holds a run of rows. Stored models depend on this.

    Classes grow with the square root of the id, which under Zipf's law minimises the size of the average
    example's class. They are permuted as words are in `RowOrder`.
    """

    @property
    def classes(self) -> int:
        return min(self.size, _CLASSES_PER_ROOT * math.isqrt(self.size))

    @cached_property
    def _id_edges(self) -> np.ndarray:
        count = self.classes
        return np.arange(count + 1) + (self.size - count) * np.arange(count + 1) ** 2 // count**2

    @cached_property
    def _runs(self) -> np.ndarray:
        """Return, for each class, the index of its run of ids."""
        return RowOrder(self.classes).words_of(range(self.classes))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self._id_edges)[self._runs]

    @cached_property
    def edges(self) -> np.ndarray:
        """Return each class's first row, followed by V."""
        return np.concatenate([[0], np.cumsum(self.sizes)])

    def classes_of(self, rows: np.ndarray) -> np.ndarray:
        return self.edges.searchsorted(rows, side="right") - 1

    def rows_of(self, words: np.ndarray) -> np.ndarray:
        runs = self._id_edges.searchsorted(words, side="right") - 1
        return self.edges[RowOrder(self.classes).rows_of(runs)] + words - self._id_edges[runs]

    def words_of(self, rows: range) -> np.ndarray:
        each = np.arange(rows.start, rows.stop, rows.step)
        classes = self.classes_of(each)
        return self._id_edges[self._runs[classes]] + each - self.edges[classes]

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """Sum the words' values within each class."""
        return np.add.reduceat(values, self._id_edges[:-1])[self._runs]


class _Within(NamedTuple):
    """This holds the softmaxes within classes. A pair is an example and one row of its target's class."""

    pairs: Ragged  # Each example has a run of positions in the rows that were read.
    log_probs: Tensor  # (pairs,)


@OUTPUT_LAYERS.register("tree")
class TreeSoftmax(OutputLayer):
    Order, growth, is_sparse, is_flat = ClassOrder, 0.5, True, False
    order: ClassOrder

    def __init__(self, table: Parameter, classes: ExactSoftmax, counts: np.ndarray) -> None:
        super().__init__(classes.config, table, counts)
        self.classes, self.parameters = classes, [table, classes.table]

    @classmethod
    def of(
        cls, config: SoftmaxConfig, new_table: NewTable, width: int, mesh: Mesh, counts: np.ndarray
    ) -> Self:
        masses = ClassOrder(len(counts)).by_class(np.exp(log_unigram(counts)))
        classes = new_table("classes", Ownership.whole(len(masses)), width, np.log(masses))
        words = cls._word_table(new_table, width, mesh, counts)
        return cls(words, ExactSoftmax(config, classes, masses), counts)

    @classmethod
    def workload(cls, config: TrainConfig, counts: np.ndarray) -> Workload:
        order = ClassOrder(len(counts))
        shares = order.by_class(counts / counts.sum())
        return Workload(order.classes, order.classes, float(shares @ order.sizes), order.sizes, shares)

    def prepare(self, targets: Targets) -> Train:
        return partial(self._train, targets)

    def _train(self, targets: Targets, states: Tensor, gradients: Gradients) -> tuple[Tensor, Tensor]:
        classes, z = self.order.classes_of(targets.rows), pad(states, (0, 1), value=1.0)  # (B, D)
        lookup, starts = self._fetch_classes(classes)
        table = lookup.read()
        within = self._within(table, z, starts, self.order.sizes[classes])
        firsts = self._index(within.pairs.firsts)
        hits = firsts + self._index(targets.rows - self.order.edges[classes])

        grad_logits = within.log_probs.exp().index_add_(0, hits, z.new_ones(len(z)), alpha=-1)
        grad_logits.mul_(targets.weight)
        grad_z = embedding_bag(
            self._index(within.pairs.values), table, firsts, mode="sum", per_sample_weights=grad_logits
        )
        lookup.backward(self._by_row(within, grad_logits, z, len(table)), gradients)

        losses, grad_states = self.classes.prepare(targets._replace(rows=classes))(states, gradients)
        return losses - within.log_probs[hits], grad_states + grad_z[:, :-1]

    def logits(self, states: Tensor, rows: np.ndarray, which: np.ndarray | None = None) -> Tensor:
        """Return the class's logit plus the log probability within the class."""
        classes, count = self.order.classes_of(rows), self.order.classes
        keys = (np.arange(len(rows)) if which is None else which) * count + classes
        keys, key_of = np.unique(keys, return_inverse=True)  # Each state and class is computed once.
        z = pad(states, (0, 1), value=1.0).index_select(0, self._index(keys // count))
        lookup, starts = self._fetch_classes(keys % count)
        within = self._within(lookup.read(), z, starts, self.order.sizes[keys % count])
        hits = self._index(within.pairs.firsts[key_of] + rows - self.order.edges[classes])
        return within.log_probs[hits] + self.classes.logits(states, classes, which)

    def log_normalisers(self, states: Tensor) -> Tensor:
        return self.classes.log_normalisers(states)

    def distributions(self, states: Tensor) -> Tensor:
        classes = self._index(self.order.classes_of(np.arange(self.order.size)))
        logits = self.table.value @ pad(states, (0, 1), value=1.0).T  # (V, examples)
        within = _log_softmax(logits, classes, self.order.classes).exp_()
        return within.mul_(self.classes.distributions(states).T[classes]).T

    def vectors(self) -> Tensor:
        """Return each word's row plus its class's row."""
        return super().vectors() + self.classes.vectors()[self.order.classes_of(np.arange(self.order.size))]

    def _fetch_classes(self, classes: np.ndarray) -> tuple[Lookup, np.ndarray]:
        """Fetch the rows of each distinct class once. Return them, and where each of `classes` starts."""
        distinct, which = np.unique(classes, return_inverse=True)
        rows = ranges(self.order.edges[distinct], self.order.sizes[distinct])
        return fetch(self.table, rows.values), rows.firsts[which]

    def _within(self, table: Tensor, z: Tensor, starts: np.ndarray, sizes: np.ndarray) -> _Within:
        """Take each example's softmax over its class, which has `sizes` rows of `table` from `starts`."""
        pairs = ranges(starts, sizes)
        places, examples, firsts = map(self._index, pairs)
        # The kernel behind the gradient on embedding_bag's weights gives each pair's dot product without
        # copying its two vectors.
        logits = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            z, table, places, firsts, examples, 0
        )
        return _Within(pairs, _log_softmax(logits, examples, len(z)))

    def _by_row(self, within: _Within, weights: Tensor, z: Tensor, rows: int) -> Tensor:
        """Return, for each row, the sum of weight * z over its pairs."""
        places, examples, _ = within.pairs
        order = np.argsort(places, kind="stable")
        firsts = self._index(places[order].searchsorted(np.arange(rows)))
        weights = weights[self._index(order)]
        return embedding_bag(self._index(examples[order]), z, firsts, mode="sum", per_sample_weights=weights)


def _log_softmax(logits: Tensor, groups: Tensor, count: int) -> Tensor:
    """Take the log softmax along the first dimension, separately within each group."""
    blank = logits.new_zeros(count, *logits.shape[1:])
    spread = groups.view(-1, *[1] * (logits.ndim - 1)).expand_as(logits)
    logits = logits - blank.scatter_reduce(0, spread, logits, "amax", include_self=False)[groups]
    return logits.sub_(blank.index_add_(0, groups, logits.exp()).log_()[groups])
