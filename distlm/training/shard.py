"""One worker's part of the network, and the step that runs through it."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distlm.config.schema import TrainConfig
from distlm.corpus.examples import Examples
from distlm.features import Words, features_of
from distlm.model.initial import SeededTables
from distlm.model.parameter import ALL, Gradients
from distlm.model.tuned import TunedHidden
from distlm.parallel.mesh import Axis, Mesh
from distlm.softmax import LAYERS
from distlm.softmax.layer import Targets
from distlm.training.dropout import seeded_dropout


class Shard:
    """A range of output rows, with the layers below them. Its methods take global batches."""

    def __init__(
        self,
        config: TrainConfig,
        counts: np.ndarray,
        mesh: Mesh,
        dtype: torch.dtype = torch.float32,
        words: Words = lambda: pa.array([]),
    ) -> None:
        self._config, self._mesh = config, mesh
        seeded = SeededTables(config.seed, config.device, dtype)
        self.hidden = TunedHidden(config.model).to(config.device, dtype)
        self._lower = [seeded.adopt(f"hidden.{name}", each) for name, each in self.hidden.named_parameters()]
        layer = LAYERS[config.softmax.name]
        self.output = layer.of(config.softmax, seeded, self.hidden.width, mesh.vocab, counts)
        self.order = self.output.order
        axis = mesh.vocab if config.parallel.shard_features else Axis()
        self.features = features_of(config.model, seeded, axis, self.output, words)

        tables = [source.table for source in self.features.sources]
        for table in tables if config.model.nonnegative else ():
            table.keep_nonnegative()
        if config.train.freeze_features:
            tables[0].freeze()
        elif config.train.init_features not in (None, "lsi"):
            # Or rare words would lose what other text knew of them. LSI has no other text, and is worse so.
            tables[0].anchor = torch.zeros_like(tables[0].value)
        self.parameters = [*(each for each in tables if not each.tied), *self._lower, *self.output.parameters]
        """From the bottom up: their dense gradients arrive in the reverse order."""

    def step(self, step: int, batch: Examples, gradients: Gradients) -> Tensor:
        """Hand over the gradient of the summed loss over the batch size. Returns this data shard's sum."""
        config, examples = self._config, self._mesh.data.share(batch.size)
        mine, key = slice(examples.start, examples.stop), (config.seed, step)

        lookup = self.features.of_contexts(batch.contexts, mine)
        x = lookup.values.requires_grad_()
        states = self.hidden(x, seeded_dropout(config.model.dropout, config.seed, step, examples))
        targets = Targets(self.order.rows_of(batch.targets), mine, 1 / config.train.batch_size, key)
        losses, on_states = self.output.train(states.detach(), targets, gradients)

        on_x, *on_lower = torch.autograd.grad(states, [x, *self.hidden.parameters()], on_states)
        for parameter, gradient in zip(self._lower, on_lower, strict=True):
            gradients.add_block(parameter, ALL, gradient)
        lookup.backward(on_x, gradients)
        return losses.sum(dtype=torch.float64)

    @torch.no_grad()
    def loss(self, batch: Examples) -> Tensor:
        """This data shard's summed loss, exactly and without dropout. It changes nothing."""
        contexts, targets = batch.take(self._mesh.data.share(batch.size))
        states = self.hidden(self.features.of_contexts(contexts, ALL).values)
        return -self.output.log_probs(states, self.order.rows_of(targets)).sum(dtype=torch.float64)
