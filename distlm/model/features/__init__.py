"""The word features C are a sum over sources, each of which has the interface in `lookup`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from distlm.config.schema import ModelConfig
from distlm.model.features.lookup import Features, Source
from distlm.model.features.rows import RowSource
from distlm.model.features.spelling import Spelling
from distlm.model.parameter import NewTable
from distlm.model.softmax.layer import OutputLayer
from distlm.parallel.mesh import Axis, Mesh
from distlm.parallel.ownership import Ownership


def features_of(
    config: ModelConfig, new_table: NewTable, mesh: Mesh, output: OutputLayer, words: Callable[[], pa.Array]
) -> Features:
    """Build the features. The rows of untied tables are dealt to the workers of `mesh`."""
    size = output.order.size

    def new_source(name: str, total: int, mesh: Mesh = mesh) -> RowSource:
        return RowSource(new_table(name, Ownership.dealt(total, mesh), config.features).update_by_row())

    def output_rows(ids: np.ndarray) -> np.ndarray:
        return np.where(ids < size, output.order.rows_of(ids % size), -1)

    sources: list[Source]
    if config.tied:
        output.table.tied = True
        start = new_source("start", 1, Mesh(Axis(), mesh.data))._replace(rows_of=lambda ids: ids - size)
        sources = [RowSource(output.table, output_rows), start]
    else:
        sources = [new_source("features", size + 1)]
    if config.subwords:
        sources.append(Spelling(new_source("spelling", config.buckets), words()))
    return Features(sources)
