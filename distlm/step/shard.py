"""A shard is one worker's part of the network, with its optimiser's moments."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import torch

from distlm.config.schema import TrainConfig
from distlm.data.examples import Examples
from distlm.model.initial import SeededWeights
from distlm.model.network import assemble
from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Mesh
from distlm.step.rules import Group, groups_of, updaters_of
from distlm.step.schedule import Rate


class Shard:
    def __init__(
        self,
        config: TrainConfig,
        counts: np.ndarray,
        mesh: Mesh,
        dtype: torch.dtype = torch.float32,
        words: Callable[[], pa.Array] = lambda: pa.array([]),
    ) -> None:
        self.config, self.mesh = config, mesh
        self.share = mesh.data.share(config.train.batch_size)
        """The worker takes these examples of every batch, or as many of them as a short one has."""
        weights, sharded = SeededWeights(config.seed, config.device, dtype), config.parallel.shard_features
        network = assemble(config.model, config.softmax, weights, counts, words, mesh, sharded)
        self.features, self.ngrams, self.encoder, self.encoder_parameters, self.output, _ = network
        self._encoding = network.encoding
        self.order, self.parameters = self.output.order, network.parameters
        tables = [source.table for source in self.features.sources]
        for table in tables if config.model.nonnegative else ():
            table.keep_nonnegative()
        if config.train.freeze_features:
            tables[0].freeze()
        elif config.train.init_features not in (None, "lsi"):
            # Decay pulls pretrained vectors back to their initial values, so that rare words keep what was
            # learned from other text. LSI features come from this text alone, and do worse with an anchor.
            tables[0].anchor = torch.zeros_like(tables[0].value)
        trained = [each for each in self.parameters if not each.frozen]
        self.groups = groups_of(config.optimizer, trained, self.encoder_parameters)
        for group in self.groups:
            if not group.rule.sees_rows:
                updaters = updaters_of([matrix.value.shape for matrix in group.parameters], mesh.data.size)
                for matrix, updater in zip(group.parameters, updaters, strict=True):
                    matrix.updater = updater
            for parameter in group.parameters:
                if parameter.updater in (None, mesh.data.rank):
                    parameter.moments = group.rule.new_moments(parameter.value)

    def group_of(self, parameter: Parameter) -> Group:
        return next(group for group in self.groups if parameter in group.parameters)

    def defer_decay(self, rate: Rate) -> None:
        """Record a step's weight decay, which tables that are updated by row apply when a row is read."""
        for parameter in self.parameters:
            parameter.log_decay += math.log(rate.shrink)

    @torch.no_grad()
    def losses(self, batches: Iterable[Examples]) -> list[float]:
        """Return the exact loss of this data shard's share of each batch, without changing any weight."""
        encode, sums = self._encoding(), []
        for batch in batches:
            contexts, targets = batch.take(self.mesh.data.share(batch.size))
            states = encode(contexts, self.features.of_contexts)
            sums.append(-self.output.log_probs(states, self.order.rows_of(targets)).sum(dtype=torch.float64))
        return torch.stack(sums).tolist() if sums else []
