"""A shard is one worker's part of the network, with the step that runs through it."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distlm.config.schema import TrainConfig
from distlm.corpus.examples import Examples
from distlm.network.assembly import assemble
from distlm.network.initial import SeededWeights
from distlm.network.parameter import ALL, Gradients
from distlm.network.softmax.layer import Targets
from distlm.parallel.mesh import Mesh
from distlm.training.dropout import seeded_dropout


class Shard:
    """A shard holds a range of output rows and the layers below them. Its methods take global batches."""

    def __init__(
        self,
        config: TrainConfig,
        counts: np.ndarray,
        mesh: Mesh,
        dtype: torch.dtype = torch.float32,
        words: Callable[[], pa.Array] = lambda: pa.array([]),
    ) -> None:
        self._config, self._mesh = config, mesh
        weights, sharded = SeededWeights(config.seed, config.device, dtype), config.parallel.shard_features
        network = assemble(config.model, config.softmax, weights, counts, words, mesh.vocab, sharded)
        self.features, self.encoder, self._encoder_parameters, self.output = network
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

    def step(self, step: int, batch: Examples, gradients: Gradients) -> Tensor:
        """Pass on the gradient of the summed loss divided by the batch size. Return this data shard's sum."""
        config, examples = self._config, self._mesh.data.share(batch.size)
        local, key = slice(examples.start, examples.stop), (config.seed, step)

        lookup = self.features.of_contexts(batch.contexts, local)
        x = lookup.values.requires_grad_()
        states = self.encoder(x, seeded_dropout(config.model.dropout, config.seed, step, examples))
        targets = Targets(self.order.rows_of(batch.targets), local, 1 / config.train.batch_size, key)
        losses, grad_states = self.output.train(states.detach(), targets, gradients)

        grad_x, *grad_encoder = torch.autograd.grad(states, [x, *self.encoder.parameters()], grad_states)
        for parameter, gradient in zip(self._encoder_parameters, grad_encoder, strict=True):
            gradients.add_block(parameter, ALL, gradient)
        lookup.backward(grad_x, gradients)
        return losses.sum(dtype=torch.float64)

    @torch.no_grad()
    def loss(self, batch: Examples) -> Tensor:
        """Return this data shard's exact summed loss, without dropout and without changing any weight."""
        contexts, targets = batch.take(self._mesh.data.share(batch.size))
        states = self.encoder(self.features.of_contexts(contexts, ALL).values)
        return -self.output.log_probs(states, self.order.rows_of(targets)).sum(dtype=torch.float64)
