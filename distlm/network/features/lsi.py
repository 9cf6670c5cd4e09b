"""Word features from an SVD of co-occurrence counts in the training split."""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from distlm.corpus.dataset import Dataset
from distlm.errors import UserError
from distlm.network.features.given import Given

_WINDOW, _MOST_TOKENS = 2, 5_000_000
_SMOOTHING = 0.75  # of the neighbours' frequencies, or rare ones would dominate
_ROOT_MEAN_SQUARE = 0.2


def lsi_features(data: Dataset, width: int) -> Given:
    """A word's row has its positive pointwise mutual information with each word before it and after it."""
    size = data.vocab_size + 1  # with the start mark
    if width > size:
        raise UserError(f"LSI finds at most {size} features in this vocabulary; lower model.features")
    contexts, targets = data.split("train", _WINDOW + 1).sample(_MOST_TOKENS)
    pairs = np.repeat(targets, _WINDOW), contexts.ravel()
    before = sparse.csr_array((np.ones(contexts.size, np.float32), pairs), shape=(size, size))
    counts = sparse.hstack([before, before.T]).tocoo()
    totals, neighbours = counts.sum(1), counts.sum(0) ** _SMOOTHING
    ratios = counts.data / totals[counts.row] / (neighbours / neighbours.sum())[counts.col]
    counts.data = np.log(np.maximum(ratios, 1))
    vectors, strengths, _ = randomized_svd(counts.tocsr(), width, random_state=0)
    words = np.flatnonzero(totals)
    values = vectors[words] * np.sqrt(strengths)
    values /= np.maximum(np.sqrt(np.mean(values**2, axis=1, keepdims=True)), 1e-12)
    return Given(words, (values * _ROOT_MEAN_SQUARE).astype(np.float32))
