"""A prior shrinks a rare word's rows towards what its spelling predicts, by how little the word was seen.

The prediction is a ridge regression on the word's character n-grams and the log of its count. It is fitted to
other words than the one that it is for. A word seen c times keeps c / (c + strength) of its own row.
"""

import logging
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distlm.data.examples import Examples
from distlm.data.vocabulary import SPECIAL_WORDS, Vocabulary
from distlm.model.features.spelling import hashed_ngrams
from distlm.model.inference import NeuralModel
from distlm.model.stored import StoredNetwork
from distlm.store.folder import Folder
from distlm.tables import Row

_STRENGTHS = 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0
_BUCKETS, _FOLDS, _ROUNDS, _RIDGE = 2**18, 5, 25, 0.5
_TRUSTED_COUNT = 5  # In the regression, a word seen this often has half the weight of a frequent one.
_WORDS_AT_ONCE = 2**14

log = logging.getLogger(__name__)


class _Edited(StoredNetwork):
    """This is a stored network in which some tensors are replaced."""

    def __init__(self, stored: StoredNetwork, tensors: dict[str, Tensor]) -> None:
        vars(self).update(vars(stored))
        self.tensors = tensors

    def read_into(self, name: str, rows: range, out: Tensor) -> Tensor:
        if name in self.tensors:
            return out.copy_(self.tensors[name][rows])
        return super().read_into(name, rows, out)


def write_with_prior(network: NeuralModel, held_out: Examples, out: Folder) -> list[Row]:
    """Choose each table's strength on held-out text, and write the model. Return a row for each choice."""
    stored, size = network.stored, network.stored.vocab_size
    tables = {}  # Each comes with the row of every word.
    if not stored.config.tied:
        tables["features"] = stored.read("features", size + 1, stored.config.features), np.arange(size)
    rows = stored.read("output.words", size, dtype=torch.int64).argsort().numpy()
    tables["output"] = stored.read("output", size, network.output_vectors().shape[1] + 1), rows
    counts = torch.tensor(network.vocabulary.counts, dtype=torch.float32)
    words = network.vocabulary.words.to_pylist()
    first, edits = len(SPECIAL_WORDS), dict[str, Tensor]()

    def perplexity(tensors: dict[str, Tensor]) -> float:
        model = NeuralModel(_Edited(stored, tensors))
        return math.exp(-sum(model.log_probs(each).sum() for each in held_out.in_chunks()) / held_out.size)

    found: list[Row] = [{"table": "none", "perplexity": perplexity({})}]
    for name, (table, places) in tables.items():
        log.info("fitting the prior on the %s table", name)
        own = places[first:], slice(-1 if name == "output" else None)  # The biases already follow the counts.
        predicted = predicted_rows(table[own], words[first:], counts[first:])
        best = found[-1] | {"strength": 0.0}
        for strength in _STRENGTHS:
            shrunk = table.clone()
            shrunk[own] = torch.lerp(table[own], predicted, (strength / (counts[first:] + strength))[:, None])
            if (score := perplexity(edits | {name: shrunk})) >= best["perplexity"]:
                break
            edits[name], best = shrunk, {"strength": strength, "perplexity": score}
        found.append(best | {"table": name})
    arrays = {name: tensor.numpy() for name, tensor in edits.items()}
    stored.copy_to(out, Vocabulary.of_model(stored).stored(), arrays)
    return found


def predicted_rows(rows: Tensor, words: list[str], counts: Tensor) -> Tensor:
    """Predict each word's row from its spelling and its count, by a regression that leaves the word out."""
    chunks = [
        hashed_ngrams(words[at : at + _WORDS_AT_ONCE], _BUCKETS)
        for at in range(0, len(words), _WORDS_AT_ONCE)
    ]
    if not chunks:
        return rows
    buckets, lengths = map(np.concatenate, zip(*chunks, strict=True))
    columns, sizes = torch.from_numpy(np.unique(buckets, return_inverse=True)[1]), torch.from_numpy(lengths)
    owners, scales = torch.arange(len(words)).repeat_interleave(sizes), sizes.clamp(min=1).rsqrt()[:, None]
    by_column, mentions = columns.argsort(stable=True), columns.bincount()

    def times(weights: Tensor) -> Tensor:
        return embedding_bag(columns, weights, sizes.cumsum(0) - sizes, mode="sum") * scales

    def transposed_times(values: Tensor) -> Tensor:
        return embedding_bag(owners[by_column], values * scales, mentions.cumsum(0) - mentions, mode="sum")

    by_count = torch.stack([torch.ones(len(words)), counts.log1p()], 1)
    trend = by_count @ torch.linalg.lstsq(by_count, rows, driver="gelsd").solution
    predicted, folds = trend.clone(), torch.arange(len(words)) % _FOLDS
    for fold in range(_FOLDS):
        trust = (counts / (counts + _TRUSTED_COUNT) * (folds != fold))[:, None]
        diagonal = transposed_times(trust * scales) + _RIDGE
        weights = _solve(
            lambda each, trust=trust: transposed_times(trust * times(each)) + _RIDGE * each,  # type: ignore[misc]
            transposed_times(trust * (rows - trend)),
            diagonal,
        )
        predicted[folds == fold] += times(weights)[folds == fold]
    return predicted


def _solve(matrix_times: Callable[[Tensor], Tensor], residual: Tensor, diagonal: Tensor) -> Tensor:
    """Solve a positive definite system for each column, by preconditioned conjugate gradients."""
    solution, direction = torch.zeros_like(residual), residual / diagonal
    error = (residual * direction).sum(0)
    for _ in range(_ROUNDS):
        moved = matrix_times(direction)
        step = error / (direction * moved).sum(0).clamp(min=1e-30)
        solution.addcmul_(direction, step)
        scaled = residual.addcmul_(moved, -step) / diagonal
        before, error = error, (residual * scaled).sum(0)
        direction = scaled.addcmul_(direction, error / before.clamp(min=1e-30))
    return solution
