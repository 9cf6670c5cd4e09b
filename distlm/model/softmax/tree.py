"""The tree softmax has P(word) = P(its class) P(word | its class), with both factors exactly normalised.

The first factor is an exact softmax over a table of classes. For the second, an example reads the rows of its
target's class alone. The table of classes is small, so every worker has a copy of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.data.vocabulary import log_unigram
from distlm.model.devices import product
from distlm.model.parameter import NewTable, Parameter
from distlm.model.rows import dot_rows
from distlm.model.softmax import OUTPUT_LAYERS, Losses, OutputLayer, RowOrder, Terms, Workload
from distlm.model.softmax.exact import ExactSoftmax
from distlm.parallel.mesh import Mesh
from distlm.parallel.ownership import Ownership
from distlm.ragged import ranges
from distlm.randomness import Key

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

    def plan(self, targets: np.ndarray, contexts: np.ndarray, key: Key, first: int) -> Terms:
        """A pair is an example and one row of its target's class."""
        classes = self.order.classes_of(targets)
        pairs = ranges(self.order.edges[classes], self.order.sizes[classes])
        hits = pairs.firsts + targets - self.order.edges[classes]
        return Terms([pairs.values], [pairs.owners, pairs.firsts, hits, classes])

    def losses(self, states: Tensor, tables: Sequence[Tensor], *terms: Tensor) -> Losses:
        (table, class_rows), (slots, examples, firsts, hits, classes) = tables, terms
        z = pad(states, (0, 1), value=1.0)  # (B, D)
        logits = product(z, class_rows.T)
        log_sums, within = logits.logsumexp(1), _within(z, table, slots, examples, firsts)
        return Losses(log_sums - logits.gather(1, classes[:, None])[:, 0] - within[hits], log_sums)

    def logits(self, states: Tensor, rows: np.ndarray, which: np.ndarray | None = None) -> Tensor:
        """Return the class's logit plus the log probability within the class."""
        order, classes = self.order, self.order.classes_of(rows)
        keys = (np.arange(len(rows)) if which is None else which) * order.classes + classes
        keys, key_of = np.unique(keys, return_inverse=True)  # Each state and class is computed once.
        distinct, class_of = np.unique(keys % order.classes, return_inverse=True)
        fetched = ranges(order.edges[distinct], order.sizes[distinct])
        pairs = ranges(fetched.firsts[class_of], order.sizes[distinct][class_of])
        z = pad(states, (0, 1), value=1.0).index_select(0, self._index(keys // order.classes))
        within = _within(z, self.table.fetch(fetched.values), *map(self._index, pairs))
        hits = self._index(pairs.firsts[key_of] + rows - order.edges[classes])
        return within[hits] + self.classes.logits(states, classes, which)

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


def _within(z: Tensor, table: Tensor, slots: Tensor, examples: Tensor, firsts: Tensor) -> Tensor:
    """Return each pair's log probability among its example's pairs."""
    return _log_softmax(dot_rows(z, table, slots, examples, firsts), examples, len(z))


def _log_softmax(logits: Tensor, groups: Tensor, count: int) -> Tensor:
    """Take the log softmax along the first dimension, separately within each group."""
    blank = logits.new_zeros(count, *logits.shape[1:])
    spread = groups.view(-1, *[1] * (logits.ndim - 1)).expand_as(logits)
    logits = logits - blank.scatter_reduce(0, spread, logits.detach(), "amax", include_self=False)[groups]
    return logits - blank.index_add(0, groups, logits.exp()).log()[groups]
