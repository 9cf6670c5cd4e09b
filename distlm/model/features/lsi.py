"""Latent semantic indexing derives word features from an SVD of the training split's co-occurrence counts."""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from distlm.data.dataset import Dataset
from distlm.errors import UserError
from distlm.model.features.given import InitialFeatures

_WINDOW, _MAX_TOKENS = 2, 5_000_000
_SMOOTHING = 0.75  # Neighbours' frequencies are raised to this power, so that rare ones do not dominate.
_ROOT_MEAN_SQUARE = 0.2


def lsi_features(data: Dataset, width: int) -> InitialFeatures:
    """Factorise each word's positive pointwise mutual information with the words before and after it."""
    size = data.vocab_size + 1  # The start mark has a row too.
    if width > size:
        raise UserError(f"LSI finds at most {size} features in this vocabulary; lower model.features")
    contexts, targets = data.split("train", _WINDOW + 1).sample(_MAX_TOKENS)
    pairs = np.repeat(targets, _WINDOW), contexts.ravel()
    before = sparse.csr_array((np.ones(contexts.size, np.float32), pairs), shape=(size, size))
    counts = sparse.hstack([before, before.T]).tocoo()
    totals, neighbours = counts.sum(1), counts.sum(0) ** _SMOOTHING
    ratios = counts.data / totals[counts.row] / (neighbours / neighbours.sum())[counts.col]
    counts.data = np.log(np.maximum(ratios, 1))
    vectors, singular_values, _ = randomized_svd(counts.tocsr(), width, random_state=0)
    words = np.flatnonzero(totals)
    values = vectors[words] * np.sqrt(singular_values)
    values /= np.maximum(np.sqrt(np.mean(values**2, axis=1, keepdims=True)), 1e-12)
    return InitialFeatures(words, (values * _ROOT_MEAN_SQUARE).astype(np.float32))
