"""Under `contexts=tree`, a word's context is its head in a parse tree, that word's head, and so on.

A tree is stored as an ordinary record: each word is followed by its dependents, and then by a closing token.
The network predicts each of those tokens from the words that are still open.
"""

import numpy as np

from distlm.data.examples import Examples
from distlm.data.vocabulary import END

TOKENIZER, CLOSE = "tree", "</w>"
MOST_WORDS = 1000
LONGEST_RECORD = 2 * MOST_WORDS + 1


def heads_in(tokens: np.ndarray, close: int) -> np.ndarray:
    """Return the position of the innermost word that is open before each token, or -1 if none is."""
    places, is_word = np.arange(len(tokens)), (tokens > END) & (tokens != close)
    change = is_word.astype(np.int64) - (tokens == close)
    depths = np.cumsum(change)
    # Sorted by depth and then by position, the word sought is the last one before the token's own key.
    keys = np.sort(np.append((depths * len(tokens) + places)[is_word], np.iinfo(np.int64).min // 2))
    level = (depths - change) * len(tokens)
    found = keys[keys.searchsorted(level + places) - 1] - level
    record_starts = np.maximum.accumulate(np.where(np.roll(tokens, 1) <= END, places - 1, -1))
    return np.where(found > record_starts, found, -1)


def tree_examples(
    tokens: np.ndarray, heads: np.ndarray, positions: np.ndarray, vocab_size: int, order: int
) -> Examples:
    contexts, above = np.empty((len(positions), order - 1), np.int64), positions
    for level in range(order - 1):
        above = np.where(above >= 0, heads[above], -1)
        contexts[:, level] = np.where(above >= 0, tokens[above], vocab_size)
    return Examples(contexts, tokens[positions].astype(np.int64))
