"""Make synthetic data with any size of vocabulary, for timing. Its words are drawn by Zipf's law."""

import numpy as np
import pyarrow as pa

from distlm import randomness
from distlm.data.dataset import Dataset, describe_dataset
from distlm.data.shards import BLOCK_TOKENS, shard_name, write_shard
from distlm.data.tokenizers import Tokenizer
from distlm.data.vocabulary import END, SPECIAL_WORDS, Vocabulary
from distlm.store.folder import MANIFEST, Folder

TOKENS, VOCAB_SIZE = 2**21, 20_000
_RECORD_TOKENS = 60


def expected_counts(vocab_size: int) -> np.ndarray:
    return np.ceil(TOKENS * _shares(vocab_size)).astype(np.int64)


def counts_like(tokens: int, vocab_size: int) -> np.ndarray:
    """Make up the counts of a corpus whose records are paragraphs."""
    shares = _shares(vocab_size)
    shares[END] = 1 / _RECORD_TOKENS
    return scaled_to(tokens, shares)


def scaled_to(tokens: int, counts: np.ndarray) -> np.ndarray:
    return np.diff((counts.cumsum() / counts.sum() * tokens).round().astype(np.int64), prepend=0)


def _shares(vocab_size: int) -> np.ndarray:
    mass = 1 / np.arange(1, vocab_size + 1)
    return mass / mass.sum()


def zipf_dataset(folder: Folder, vocab_size: int) -> Dataset:
    if folder.exists(MANIFEST):
        return Dataset(folder)
    shares = _shares(vocab_size)
    ids = np.searchsorted(np.cumsum(shares)[:-1], randomness.generator(("zipf",)).random_sample(TOKENS))
    ids[-1] = END
    words = pa.array([*SPECIAL_WORDS, *(f"w{rank}" for rank in range(2, vocab_size))], pa.large_string())
    vocabulary = Vocabulary(words, np.bincount(ids, minlength=vocab_size), Tokenizer("whitespace")).stored()
    shard = write_shard(folder, shard_name("train", 0), ids, BLOCK_TOKENS)
    folder.put_all(vocabulary.files)
    splits = {"train": [shard], "valid": [], "test": []}
    folder.put_json(MANIFEST, describe_dataset(vocabulary, splits, split={"keep_copies": True}))
    return Dataset(folder)
