"""A step trains a shard on its examples, through kernels where it can and through torch elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from distlm.data.examples import Examples
from distlm.model.devices import denormals_flushed, to_device
from distlm.model.encoders import Encoder
from distlm.model.parameter import ALL, Gradients
from distlm.model.softmax.layer import Targets
from distlm.step.compiled.step import CompiledStep, can_compile
from distlm.step.dropout import SeededDropout
from distlm.step.graph import DeviceWork, StepGraph
from distlm.step.optimizers import OPTIMIZERS
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.step.updater import Updater


class Step(Protocol):
    def plan(self, step: int, examples: Examples, first: int) -> Any:
        """Do the work that needs no weights, for the batch's examples from number `first` on.

        This may be called on another thread, while the step before runs.
        """

    def run(self, plan: Any, rate: Rate) -> Tensor:
        """Update the weights by the gradient of the batch's loss over its size. Return the examples' loss."""


class TorchStep:
    """This step defines training. It serves a GPU, bfloat16, and any encoder or layer without kernels."""

    def __init__(self, shard: Shard, graph: StepGraph | None = None) -> None:
        self._shard, self._graph, config = shard, graph, shard.config
        self._updater = Updater(shard.parameters, OPTIMIZERS[config.optimizer.name](), shard.mesh.data)
        self._dropout = SeededDropout(config.model.dropout, config.seed, shard.output.table.value.device)

    def plan(self, step: int, examples: Examples, first: int) -> tuple[int, Examples, int]:
        return step, examples, first

    def run(self, plan: tuple[int, Examples, int], rate: Rate) -> Tensor:
        def prepare() -> DeviceWork:
            self._updater.set_rate(rate)
            return partial(self._update, self.prepare(*plan))

        with denormals_flushed():
            loss = self._graph.run(prepare) if self._graph else prepare()()
        self._shard.defer_decay(rate)
        return loss

    def prepare(self, step: int, examples: Examples, first: int) -> Callable[[Gradients], Tensor]:
        """Do the step's work on the host. The result returns the loss, and passes the gradients to a sink."""
        shard, config = self._shard, self._shard.config
        rows, weight = shard.order.rows_of(examples.targets), 1 / config.train.batch_size
        train_output = shard.output.prepare(Targets(rows, weight, (config.seed, step), examples.contexts))
        words, arrays = shard.encoder.read(examples.contexts, shard.order.size)
        lookup = shard.features.of_contexts(words)
        indices = [to_device(each, shard.output.table.value.device) for each in arrays]
        dropout = self._dropout.prepare(step, range(first, first + examples.size))

        def backward(gradients: Gradients) -> Tensor:
            x = lookup.read().requires_grad_()
            states = shard.encoder.train()(x, dropout, *indices)
            losses, grad_states = train_output(states.detach(), gradients)
            grad_x, *grad_encoder = torch.autograd.grad(states, [x, *shard.encoder.parameters()], grad_states)
            for parameter, gradient in zip(shard.encoder_parameters, grad_encoder, strict=True):
                gradients.add_block(parameter, ALL, gradient)
            lookup.backward(grad_x, gradients)
            return losses.sum(dtype=torch.float64)

        return backward

    def _update(self, backward: Callable[[Gradients], Tensor]) -> Tensor:
        self._updater.start()
        loss = backward(self._updater)
        self._updater.finish()
        return loss


def is_replayable(shard: Shard) -> bool:
    """Return whether a graph can hold the step, which must have no collectives and fixed shapes."""
    is_fixed = not shard.config.model.subwords and type(shard.encoder).read is Encoder.read
    is_alone = shard.mesh.vocab.size == shard.mesh.data.size == 1
    return is_alone and shard.output.is_replayable and is_fixed


def step_for(shard: Shard, threads: int) -> Step:
    if can_compile(shard):
        return CompiledStep(shard, threads)
    return TorchStep(shard, StepGraph() if shard.config.device == "cuda" and is_replayable(shard) else None)
