"""One worker's part of the network, and the step that runs through it."""

import numpy as np
import torch
from torch import Tensor

from distlm.config.schema import TrainConfig
from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import log_unigram
from distlm.model.initial import uniform_rows
from distlm.model.parameter import ALL, ALL_BUT_LAST, NONE, Gradients, Parameter
from distlm.model.tuned import TunedHidden
from distlm.parallel.mesh import Axis, Mesh
from distlm.softmax import LAYERS
from distlm.softmax.layer import Targets
from distlm.training.dropout import seeded_dropout
from distlm.training.features import Features

_FEATURE_BOUND = 0.1


class Shard:
    """A range of output rows, with the layers below them. Its methods take global batches."""

    def __init__(
        self, config: TrainConfig, counts: np.ndarray, mesh: Mesh, dtype: torch.dtype = torch.float32
    ) -> None:
        self._config, self._mesh = config, mesh
        seed, device, size = config.seed, config.device, len(counts)

        axis = mesh.vocab if config.parallel.shard_features else Axis()
        rows = axis.share(size + 1)
        table = uniform_rows(seed, "features", rows, config.model.features, _FEATURE_BOUND, dtype).to(device)
        self.features = Features(Parameter("features", table, rows, size + 1, ALL).update_by_row(), axis)

        self.hidden = TunedHidden(config.model).to(device, dtype)
        self._lower = [_seeded(f"hidden.{name}", each, seed) for name, each in self.hidden.named_parameters()]

        layer = LAYERS[config.softmax.name]
        self.order = layer.row_order(counts)
        rows = self.order.shard(mesh.vocab.size, mesh.vocab.rank)
        table = uniform_rows(seed, "output", rows, self.hidden.width + 1, self.hidden.width**-0.5, dtype)
        table[:, -1] = torch.from_numpy(log_unigram(counts)[self.order.words_of(rows)])
        output = Parameter("output", table.to(device), rows, size, ALL_BUT_LAST)
        self.output = layer(config.softmax, output, mesh.vocab, counts)

        self.parameters = [self.features.table, *self._lower, output]
        """From the bottom up: their gradients arrive in the reverse order."""

    def step(self, step: int, batch: Examples, gradients: Gradients) -> Tensor:
        """Hand over the gradient of the summed loss over the batch size. Returns this data shard's sum."""
        config, examples = self._config, self._mesh.data.share(batch.size)
        mine, key = slice(examples.start, examples.stop), (config.seed, step)

        lookup = self.features.look_up(batch.contexts, mine)
        x = lookup.x.requires_grad_()
        states = self.hidden(x, seeded_dropout(config.model.dropout, config.seed, step, examples))
        targets = Targets(self.order.rows_of(batch.targets), mine, 1 / config.train.batch_size, key)
        losses, on_states = self.output.train(states.detach(), targets, gradients)

        on_x, *on_lower = torch.autograd.grad(states, [x, *self.hidden.parameters()], on_states)
        for parameter, gradient in zip(self._lower, on_lower, strict=True):
            gradients.add_block(parameter, ALL, gradient)
        self.features.backward(lookup, on_x, gradients)
        return losses.sum(dtype=torch.float64)

    @torch.no_grad()
    def loss(self, batch: Examples) -> Tensor:
        """This data shard's summed loss, exactly and without dropout. It changes nothing."""
        contexts, targets = batch.take(self._mesh.data.share(batch.size))
        states = self.hidden(self.features.look_up(contexts, ALL).x)
        return -self.output.log_probs(states, self.order.rows_of(targets)).sum(dtype=torch.float64)


def _seeded(name: str, weight: torch.nn.Parameter, seed: int) -> Parameter:
    """A parameter that shares its memory with a module's weight. Biases start at 0 and do not decay."""
    value, rows = weight.data, range(len(weight))
    if value.ndim == 1:
        return Parameter(name, value.zero_(), rows, len(rows), NONE)
    value.copy_(uniform_rows(seed, name, rows, value.shape[1], value.shape[1] ** -0.5, value.dtype))
    return Parameter(name, value, rows, len(rows), ALL)
