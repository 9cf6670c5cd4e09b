"""A step trains a shard on its examples, through kernels where it can and through torch elsewhere."""

from typing import Any, Protocol

import torch
from torch import Tensor

from distlm.corpus.examples import Examples
from distlm.network.devices import denormals_flushed
from distlm.network.parameter import ALL, Gradients
from distlm.network.softmax.layer import Targets
from distlm.training.compiled.step import CompiledStep, can_compile
from distlm.training.dropout import seeded_dropout
from distlm.training.optimizers import OPTIMIZERS
from distlm.training.schedule import Rate
from distlm.training.shard import Shard
from distlm.training.updater import Updater


class Step(Protocol):
    def plan(self, step: int, examples: Examples, first: int) -> Any:
        """Do the work that needs no weights, for the batch's examples from number `first` on.

        This may be called on another thread, while the step before runs.
        """

    def run(self, plan: Any, rate: Rate) -> Tensor:
        """Update the weights by the gradient of the batch's loss over its size. Return the examples' loss."""


class TorchStep:
    """This step defines training. It serves a GPU, bfloat16, and any encoder or layer without kernels."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._updater = Updater(shard.parameters, OPTIMIZERS[shard.config.optimizer.name](), shard.mesh.data)

    def plan(self, step: int, examples: Examples, first: int) -> tuple[int, Examples, int]:
        return step, examples, first

    def run(self, plan: tuple[int, Examples, int], rate: Rate) -> Tensor:
        with denormals_flushed(), self._updater.step(rate) as gradients:
            return self.backward(*plan, gradients)

    def backward(self, step: int, examples: Examples, first: int, gradients: Gradients) -> Tensor:
        shard, config = self._shard, self._shard.config
        dropout = seeded_dropout(config.model.dropout, config.seed, step, range(first, first + examples.size))
        lookup = shard.features.of_contexts(examples.contexts)
        x = lookup.values.requires_grad_()
        states = shard.encoder(x, dropout)
        targets = Targets(
            shard.order.rows_of(examples.targets), 1 / config.train.batch_size, (config.seed, step)
        )
        losses, grad_states = shard.output.train(states.detach(), targets, gradients)

        grad_x, *grad_encoder = torch.autograd.grad(states, [x, *shard.encoder.parameters()], grad_states)
        for parameter, gradient in zip(shard.encoder_parameters, grad_encoder, strict=True):
            gradients.add_block(parameter, ALL, gradient)
        lookup.backward(grad_x, gradients)
        return losses.sum(dtype=torch.float64)


def step_for(shard: Shard, threads: int) -> Step:
    return CompiledStep(shard, threads) if can_compile(shard) else TorchStep(shard)
