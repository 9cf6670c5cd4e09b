"""The word features C are a sum over sources, each of which has the interface in `lookup`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from distlm.config.schema import ModelConfig
from distlm.network.features.lookup import Features, Source
from distlm.network.features.rows import RowSource
from distlm.network.features.spelling import Spelling
from distlm.network.parameter import NewTable
from distlm.network.softmax.layer import OutputLayer
from distlm.parallel.mesh import Axis


def features_of(
    config: ModelConfig, new_table: NewTable, axis: Axis, output: OutputLayer, words: Callable[[], pa.Array]
) -> Features:
    """Build the features. Untied tables are sharded over `axis`, so an axis of one keeps them whole."""
    size = output.order.size

    def new_source(name: str, total: int, axis: Axis) -> RowSource:
        return RowSource(new_table(name, axis.share(total), total, config.features).update_by_row(), axis)

    def output_rows(ids: np.ndarray) -> np.ndarray:
        return np.where(ids < size, output.order.rows_of(ids % size), -1)

    sources: list[Source]
    if config.tied:
        output.table.tied = True
        start = new_source("start", 1, Axis())._replace(rows_of=lambda ids: ids - size)
        sources = [RowSource(output.table, output.axis, output_rows), start]
    else:
        sources = [new_source("features", size + 1, axis)]
    if config.subwords:
        sources.append(Spelling(new_source("spelling", config.buckets, axis), words()))
    return Features(sources)
