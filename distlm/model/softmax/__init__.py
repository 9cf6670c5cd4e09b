"""An output layer turns states into losses and probabilities. This is its interface."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.data.vocabulary import log_unigram
from distlm.errors import UserError
from distlm.kernels.rows import dot_rows
from distlm.model.compiled import has_kernels
from distlm.model.devices import to_device
from distlm.model.parameter import NewTable, Parameter
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh
from distlm.parallel.ownership import Ownership
from distlm.randomness import Key
from distlm.registry import Registry

OUTPUT_LAYERS = Registry[type["OutputLayer"]]("softmax.name", __name__)


@dataclass(frozen=True)
class RowOrder:
    """A row order says which output row holds each word.

    Ids are in order of frequency, so a range of ids would give the first shard nearly every target.
    Stepping through the rows by V over the golden ratio spreads any run of ids evenly over any cut.
    """

    size: int

    @cached_property
    def _stride(self) -> int:
        stride = round(self.size * (math.sqrt(5) - 1) / 2)
        while math.gcd(stride, self.size) != 1:
            stride += 1
        return stride

    def rows_of(self, words: np.ndarray) -> np.ndarray:
        return words * self._stride % self.size

    def words_of(self, rows: range) -> np.ndarray:
        return np.arange(rows.start, rows.stop, rows.step) * pow(self._stride, -1, self.size) % self.size


class Terms(NamedTuple):
    """These say which terms a step's losses have."""

    rows: Sequence[np.ndarray]
    """A sparse layer needs the global rows in these arrays. A negative number stands for no row."""
    arrays: Sequence[np.ndarray]


class Losses(NamedTuple):
    losses: Tensor
    log_normalisers: Tensor
    in_tiles: Callable[[Tensor, float], Iterator[tuple[slice, Tensor]]] | None = None
    """This yields the table's gradient in place of autograd, given those on the two fields above."""


class Workload(NamedTuple):
    """A workload tells the cost model how many rows an output layer uses in a step."""

    dense: int
    """Every step updates this many rows."""
    multiplied: int
    """Every example is multiplied with this many rows."""
    gathered: float = 0.0
    """An example reads this many further rows one by one, on average."""
    group_sizes: np.ndarray = np.zeros(0)
    """The rows that are updated only when they are used come in groups of these sizes."""
    group_shares: np.ndarray = np.zeros(0)
    """Each group is used by this share of the examples."""
    group_draws: np.ndarray | float = 0.0
    """A step also uses each group with this probability, whatever its examples are."""


class OutputLayer(ABC):
    """An instance is one worker's part of the output layer. Its table T has a row (U, W, b) for each word.

    Every worker on `axis`, the vocabulary axis, is given the same states, (examples, width), and gets the
    same result.
    """

    Order: ClassVar[type[RowOrder]] = RowOrder
    growth: ClassVar[float] = 1
    """A step's work grows as this power of V."""
    is_sparse: ClassVar[bool] = False
    """A sparse layer's step touches few rows, which it fetches from their owners."""
    has_fixed_shapes: ClassVar[bool] = False
    """Such a layer's `losses` has the same shapes at every step and needs no peer, so a GPU fuses it."""
    is_flat: ClassVar[bool] = True
    """In a flat layer, a word's logit is the product of its row and the state."""

    def __init__(self, config: SoftmaxConfig, table: Parameter, counts: np.ndarray) -> None:
        """`counts` has every word's training count, by id."""
        self.config, self.table, self.axis = config, table, table.ownership.shards
        self.order, self.parameters = self.Order(len(counts)), [table]

    @classmethod
    def of(
        cls, config: SoftmaxConfig, new_table: NewTable, width: int, mesh: Mesh, counts: np.ndarray
    ) -> Self:
        """Build a layer for states of `width` numbers. Untrained, it predicts roughly the unigram."""
        return cls(config, cls._word_table(new_table, width, mesh, counts), counts)

    @classmethod
    def training_layout(cls, layout: Layout) -> Layout:
        """Return how a layout's workers divide a step. A sparse layer makes every one a data shard.

        Its rows are still divided among them all, and no worker has to repeat the encoder's work.
        """
        return replace(layout, vocab=1, data=layout.workers) if cls.is_sparse else layout

    @classmethod
    def workload(cls, config: TrainConfig, counts: np.ndarray) -> Workload:
        return Workload(len(counts), len(counts))

    @classmethod
    def _word_table(cls, new_table: NewTable, width: int, mesh: Mesh, counts: np.ndarray) -> Parameter:
        size = len(counts)
        ownership = Ownership.dealt(size, mesh) if cls.is_sparse else Ownership.in_ranges(size, mesh.vocab)
        biases = log_unigram(counts)[cls.Order(size).words_of(ownership.rows)]
        table = new_table("output", ownership, width, biases)
        return table.update_by_row() if cls.is_sparse else table

    @abstractmethod
    def plan(self, targets: np.ndarray, contexts: np.ndarray, key: Key, first: int) -> Terms:
        """Do a training step's index arithmetic, for targets as global rows and contexts as word ids.

        `key` seeds any random draw. It is the same on every worker, and new at each step. The examples
        are those of the global batch from number `first` on.
        """

    @abstractmethod
    def losses(self, states: Tensor, tables: Sequence[Tensor], *terms: Tensor) -> Losses:
        """Return the training losses, for autograd to differentiate.

        `tables` has the values of each of `parameters`, or the fetched rows of a sparse layer's table.
        `terms` are the slots of the planned rows among those, and then the planned arrays.
        """

    def logits(self, states: Tensor, rows: np.ndarray, which: np.ndarray | None = None) -> Tensor:
        """Return the logit of each global row i for state i, or for state `which[i]`."""
        if has_kernels(states) and self.table.ownership.is_whole and self.table.marker is None:
            table, found = self.table.value.numpy(), np.empty(len(rows), np.float32)
            dot_rows(found, states.numpy() if which is None else states.numpy()[which], table[:, :-1], rows)
            return torch.from_numpy(found + table[rows, -1])
        values = self.table.fetch(rows)
        states = states if which is None else states.index_select(0, self._index(which))
        return (values[:, :-1] * states).sum(1).add_(values[:, -1])

    def every_logit(self, state: Tensor) -> Tensor:
        """Return one state's logits by row. The network must be stored and unsharded."""
        if self.is_flat:
            return self.table.value @ torch.cat([state, state.new_ones(1)])
        return self.logits(state[None], np.arange(self.order.size), np.zeros(self.order.size, np.int64))

    @abstractmethod
    def log_normalisers(self, states: Tensor) -> Tensor:
        """Return the log of the sum of exp(logit) over all rows, for each state."""

    def log_probs(self, states: Tensor, rows: np.ndarray) -> Tensor:
        """Return exactly normalised log probabilities, without changing the layer."""
        return self.logits(states, rows) - self.log_normalisers(states)

    def distributions(self, states: Tensor) -> Tensor:
        """Return probabilities by row, (examples, V). The network must be stored and unsharded."""
        return (pad(states, (0, 1), value=1.0) @ self.table.value.T).softmax(1)

    def vectors(self) -> Tensor:
        """Return the rows without their biases. The network must be stored and unsharded."""
        return self.table.value[:, :-1]

    def _index(self, positions: np.ndarray) -> Tensor:
        return to_device(positions, self.table.value.device)


def check_shards(shards: int, vocab_size: int) -> None:
    if shards > vocab_size:
        raise UserError(
            f"parallel.vocab={shards} is more shards than there are words ({vocab_size}); lower it"
        )
