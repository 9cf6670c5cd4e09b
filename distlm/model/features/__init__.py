"""The word features C are a sum over sources. A source gives each word the mean of a bag of its rows."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distlm.config.schema import ModelConfig
from distlm.model.devices import to_device
from distlm.model.features.spelling import Spelling
from distlm.model.parameter import NewTable, Parameter
from distlm.model.rows import gather
from distlm.model.softmax import OutputLayer
from distlm.parallel.mesh import Axis, Mesh
from distlm.parallel.ownership import Ownership, positions_in


class RowSource(NamedTuple):
    """A row source reads a word's features from one row of a table, which may be the output layer's."""

    table: Parameter
    """Its column of biases, if it has one, is not part of the features."""
    rows_of: Callable[[np.ndarray], np.ndarray] = np.asarray
    """This maps word ids to global rows. An id with a negative row gets zeros."""

    def plan(self, words: np.ndarray) -> Sequence[np.ndarray]:
        """Return the global rows that a step needs for an array of words, and any arrays for `features`."""
        return [self.rows_of(words)]

    def features(self, rows: Tensor, slots: Tensor) -> Tensor:
        return gather(rows[:, self.table.decayed], slots)

    def of_words(self, words: np.ndarray) -> Tensor:
        return self.table.fetch(self.rows_of(words))[:, self.table.decayed]

    def assign(self, words: np.ndarray, values: Tensor) -> None:
        """Before training, set the features of those words whose rows are here."""
        positions = positions_in(self.table.rows, self.rows_of(words))
        held = np.flatnonzero(positions >= 0)
        for tensor in (self.table.value, self.table.anchor):
            if tensor is not None:
                tensor[:, self.table.decayed][positions[held]] = values[held].to(tensor)


class Features(NamedTuple):
    """Every worker that shares a table must make the same look-ups. The id V is the start mark."""

    sources: Sequence[RowSource | Spelling]
    """The first has a row for each word."""

    def of_words(self, words: np.ndarray) -> Tensor:
        return reduce(torch.add, (source.of_words(words) for source in self.sources))

    def of_contexts(self, contexts: np.ndarray) -> Tensor:
        """Look up x, (examples, (order - 1) * features)."""
        words, mentions = np.unique(contexts, return_inverse=True)
        found = self.of_words(words)
        return found[to_device(mentions.reshape(contexts.shape), found.device)].flatten(1)


def features_of(
    config: ModelConfig, new_table: NewTable, mesh: Mesh, output: OutputLayer, words: Callable[[], pa.Array]
) -> Features:
    """Build the features. The rows of untied tables are dealt to the workers of `mesh`."""
    size = output.order.size

    def new_source(name: str, total: int, mesh: Mesh = mesh) -> RowSource:
        return RowSource(new_table(name, Ownership.dealt(total, mesh), config.features).update_by_row())

    def output_rows(ids: np.ndarray) -> np.ndarray:
        return np.where(ids < size, output.order.rows_of(ids % size), -1)

    sources: list[RowSource | Spelling]
    if config.tied:
        output.table.tied = True
        start = new_source("start", 1, Mesh(Axis(), mesh.data))._replace(rows_of=lambda ids: ids - size)
        sources = [RowSource(output.table, output_rows), start]
    else:
        sources = [new_source("features", size + 1)]
    if config.subwords:
        sources.append(Spelling(new_source("spelling", config.buckets).table, words()))
    return Features(sources)
