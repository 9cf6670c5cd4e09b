"""The compiled back end records a step as kernel calls, which the worker's threads share task by task.

`rows` has its row operations. `features` and `examples` take a block of examples up to its states and back,
`division` shares the blocks among the threads, and `exact` and `sparse` are the output layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distlm.data.examples import Examples as Batch
from distlm.kernels.scratch import Scratch
from distlm.model.compiled import has_kernels
from distlm.model.compiled.encoder import CompiledEncoder, is_compiled
from distlm.model.encoders.far import FarEncoder
from distlm.model.softmax.exact import ExactSoftmax
from distlm.model.softmax.sampled import SampledSoftmax
from distlm.model.softmax.tree import TreeSoftmax
from distlm.step.back_end import Plan
from distlm.step.compiled.exact import CompiledExact
from distlm.step.compiled.examples import Examples
from distlm.step.compiled.features import CompiledFeatures, CompiledNgrams, CompiledRuns
from distlm.step.compiled.rows import CompiledOps
from distlm.step.compiled.sparse import CompiledSampled, CompiledTree
from distlm.step.shard import Shard

_OUTPUTS: dict[type, Any] = {
    ExactSoftmax: CompiledExact,
    SampledSoftmax: CompiledSampled,
    TreeSoftmax: CompiledTree,
}


def can_compile(shard: Shard) -> bool:
    is_float32 = has_kernels(shard.output.table.value) and shard.config.softmax.precision != "bfloat16"
    return is_float32 and is_compiled(shard.encoder) and type(shard.output) in _OUTPUTS


class CompiledBackEnd:
    def __init__(self, shard: Shard, threads: int) -> None:
        self._order, self.ops = shard.order, CompiledOps(shard, threads)
        output = _OUTPUTS[type(shard.output)]
        self._examples = examples = Examples(shard, threads, output.candidates(shard.output))
        self._output = output(shard.output, examples, self.ops)
        features = CompiledRuns if isinstance(shard.encoder, FarEncoder) else CompiledFeatures
        self._features = features(shard, examples, self.ops)
        self._ngrams = CompiledNgrams(shard.ngrams, examples, self.ops) if shard.ngrams else None
        self._encoder, self.rounds = CompiledEncoder(shard.encoder), self._output.rounds
        self._partial_sums = {
            weight: examples.partial_sums(self.ops.dense(parameter))
            for weight, parameter in zip(shard.encoder.parameters(), shard.encoder_parameters, strict=True)
        }

    def plan(self, plan: Plan, examples: Batch) -> None:
        self._examples.plan(plan)
        self._output.plan(plan, self._order.rows_of(examples.targets), examples.contexts)
        self._features.plan(plan, examples.contexts)
        if self._ngrams:
            self._ngrams.plan(plan, examples.contexts)

    def record_preparation(self) -> None:
        self._encoder.record_packing(self.ops.tape, training=True)

    def record_round(self, number: int) -> None:
        tape, products = self.ops.tape, self._examples.products
        if number == 0:
            self._features.record_words()
        tape.barrier()
        record_earlier_products = products.take_deferred()
        self._output.record(tape, number, self._encode)
        record_earlier_products(tape)
        if number == self.rounds - 1:
            tape.barrier()
            products.take_deferred()(tape)
            self._features.record_word_gradients()

    def loss(self, plan: Plan) -> Tensor:
        return torch.as_tensor(self._examples.losses[: plan.size].sum(dtype=np.float64))

    def _encode(self, task: int, block: slice, scratch: Scratch) -> Callable[[np.ndarray], None]:
        x, runs = self._features.gather(block, scratch)
        masks = partial(self._examples.mask, block, scratch)
        ngrams = self._ngrams.gather(block, scratch) if self._ngrams else None
        backward = self._encoder.forward(self._examples.z[block, :-1], x, scratch, masks, runs, ngrams)

        def add_product(weight: Any, left: np.ndarray, right: np.ndarray) -> None:
            self._partial_sums[weight].add_product(self._examples.copy_of(task), left, right)

        return lambda grad_states: backward(grad_states, add_product)
