"""A network of one tanh layer needs no product to score a token, if its normaliser is left out.

The layer's sums are tabulated for each word at each place of the window (Devlin et al., 2014), and any
projection is multiplied into the output rows. Only the common words are kept, which bounds the memory.
"""

from typing import TypeGuard

import numpy as np
from numpy.lib.stride_tricks import as_strided

from distlm.data.vocabulary import END
from distlm.kernels.products import multiply
from distlm.kernels.rows import SUM_LANES
from distlm.kernels.scratch import padded
from distlm.kernels.window import window_logits
from distlm.model.encoders import Encoder
from distlm.model.encoders.window import TanhEncoder
from distlm.model.features.ngrams import ROWS_AN_EXAMPLE, PackedNgrams

_COMMON_WEIGHTS = 2**23


def can_tabulate(encoder: Encoder, ngrams: PackedNgrams | None) -> TypeGuard[TanhEncoder]:
    is_shallow = type(encoder) is TanhEncoder and not encoder.direct
    return is_shallow and not (ngrams and ngrams.width % SUM_LANES)


class TabulatedLogits:
    def __init__(
        self,
        encoder: TanhEncoder,
        features: np.ndarray,
        outputs: np.ndarray,
        counts: np.ndarray,
        ngrams: PackedNgrams | None,
    ) -> None:
        """`features` and `outputs` are by word id. The former end with the start mark's."""
        assert encoder.layer
        weight, bias = (each.detach().numpy() for each in (encoder.layer.weight, encoder.layer.bias))
        self._features, self._ngrams, self._places = features, ngrams, weight.shape[1] // features.shape[1]
        extra = -len(weight) % SUM_LANES
        weight = np.pad(weight, [(0, extra), (0, 0)]).reshape(-1, self._places, features.shape[1])
        self._weight = weight.transpose(2, 1, 0).reshape(features.shape[1], -1).copy()
        self._bias = np.pad(bias, (0, self._weight.shape[1] - len(bias)))  # The first place takes it.

        self._outputs, self._biases = padded(len(outputs), len(weight)), outputs[:, -1].copy()
        rows = outputs[:, :-1]
        projection = encoder.projection
        self._outputs[:, : len(bias)] = rows @ projection.weight.detach().numpy() if projection else rows
        by_count = np.argsort(-np.append(counts, counts.max()), kind="stable")
        common = by_count[: _COMMON_WEIGHTS // len(self._bias)]
        self._slots = np.full(len(features), -1)
        self._slots[common], self._common = np.arange(len(common)), self._sums_of(common)

    def of_contexts(self, contexts: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._logits(contexts, *self._slots_of(contexts), targets)

    def of_records(self, ids: np.ndarray, padding: int) -> np.ndarray:
        """Score records with their end marks. Each is padded in place, so contexts are views of one text."""
        starts = np.append(0, np.flatnonzero(ids[:-1] == END) + 1)
        text = np.insert(ids.astype(np.int64, copy=False), starts.repeat(self._places), -1)
        slots, rare = self._slots_of(words := np.where(text < 0, padding, text))
        targets = text[self._places :]
        windows = (
            as_strided(each[self._places - 1 :], (len(targets), self._places), (8, -8))
            for each in (words, slots)
        )
        return self._logits(next(windows), next(windows), rare, targets)[targets >= 0]

    def _sums_of(self, words: np.ndarray) -> np.ndarray:
        multiply(sums := padded(len(words), len(self._bias)), self._features[words], self._weight, self._bias)
        return sums

    def _slots_of(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the words' rows, and the sums of those that are not tabulated."""
        if (slots := self._slots.take(words)).min(initial=0) >= 0:
            return slots, self._common[:1]
        rare, places = np.unique(words[slots < 0], return_inverse=True)
        slots[slots < 0] = len(self._common) + places
        return slots, self._sums_of(rare)

    def _logits(
        self, contexts: np.ndarray, slots: np.ndarray, rare: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        found, ngrams = np.zeros(len(targets), np.float32), self._ngrams
        hashed = ngrams.rows_of(contexts) if ngrams else np.zeros((len(targets), ROWS_AN_EXAMPLE), np.int64)
        tables = self._common, rare, self._outputs, self._biases, hashed, ngrams.pieces if ngrams else []
        window_logits(found, slots, targets.astype(np.int64, copy=False), *tables)
        return np.minimum(found, 0, dtype=np.float64)
