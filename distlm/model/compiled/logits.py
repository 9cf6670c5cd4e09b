"""One tape takes contexts to their targets' logits, so that a short text costs a single compiled call."""

import numpy as np
import torch

from distlm.forks import shared_state
from distlm.kernels.elementwise import plus_product
from distlm.kernels.rows import dot_rows
from distlm.kernels.scratch import Scratch, blocks, padded
from distlm.kernels.tape import Tape
from distlm.kernels.update import gather_rows
from distlm.model.compiled import forward_threads
from distlm.model.compiled.encoder import Activation, CompiledEncoder
from distlm.model.encoders import Encoder

_BLOCK, _MOST_EXAMPLES, _WORTH_THREADS = 12, 1020, 256


class CompiledLogits:
    """The encoder must read a plain window of words, and `table` must have a flat output layer's rows."""

    def __init__(self, features: np.ndarray, encoder: Encoder, table: np.ndarray, context_words: int) -> None:
        self._contexts = np.zeros((_MOST_EXAMPLES, context_words), int)
        self._rows = np.zeros(_MOST_EXAMPLES, int)
        self._logits, self._count = np.zeros(_MOST_EXAMPLES, np.float32), np.zeros(1, int)
        self._tape = Tape()
        layers, width = CompiledEncoder(encoder).packed(), features.shape[1]
        for block in blocks(_MOST_EXAMPLES, _BLOCK):
            x, states, biases = (padded(_BLOCK, size) for size in (context_words * width, encoder.width, 1))
            logits, rows = self._logits[block], self._rows[block]
            with self._tape.task(block.start, self._count):
                for place, words in enumerate(self._contexts[block].T):
                    gather_rows(x[:, place * width : (place + 1) * width], features, words)
                layers.forward(states, Activation(x), Scratch())
                dot_rows(logits, states, table[:, :-1], rows)
                gather_rows(biases, table[:, -1:], rows)
                plus_product(logits[:, None], logits[:, None], biases, 1.0)

    def __call__(self, contexts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        found = np.empty(len(rows))
        with shared_state:
            for start in range(0, len(rows), _MOST_EXAMPLES):
                part = slice(start, start + _MOST_EXAMPLES)
                self._count[0] = size = min(len(rows) - start, _MOST_EXAMPLES)
                self._contexts[:size], self._rows[:size] = contexts[part], rows[part]
                self._tape.run(
                    1 if size < _WORTH_THREADS else forward_threads.get() or torch.get_num_threads()
                )
                found[part] = self._logits[:size]
        return found
