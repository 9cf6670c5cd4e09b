"""Find a word's occurrences in a corpus, and cluster them into senses by their likely substitutes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm import randomness
from distlm.data.examples import Examples, Reach, examples_at
from distlm.data.vocabulary import END, SPECIAL_WORDS, Vocabulary
from distlm.extras import require_extra
from distlm.model.inference import NeuralModel
from distlm.tools.words.vectors import WordVectors

MOST_OCCURRENCES = 500

_SHOWN_BEFORE, _SHOWN_AFTER = 8, 6
_CANDIDATES, _WORDS_AHEAD = 60, 2
_RARITY = 0.5  # Substitutes are divided by this power of their count, or "the" would always lead.
_EXAMPLES = 3


class Occurrence(NamedTuple):
    before: list[str]
    word: str
    after: list[str]
    """These words stop early if the record ends."""

    def __str__(self) -> str:
        return " ".join([*self.before[-_SHOWN_BEFORE:], f"[{self.word}]", *self.after])


def occurrences(
    words: Sequence[str], batches: Iterable[pa.Array], vocabulary: Vocabulary, order: int
) -> dict[str, list[Occurrence]]:
    """Return each word's occurrences, or a reservoir sample of them if there are too many."""
    kept, seen = {word: list[Occurrence]() for word in words}, dict.fromkeys(words, 0)
    random = {word: randomness.generator(("occurrences",)) for word in words}
    for tokens in (piece for records in batches for piece in vocabulary.tokenizer.in_pieces(records)):
        which = pc.index_in(tokens.words, pa.array(words, tokens.words.type)).fill_null(-1).to_numpy()
        ends = np.cumsum(tokens.lengths)
        for at in np.flatnonzero(which[tokens.indices] >= 0).tolist():
            word = words[which[tokens.indices[at]]]
            seen[word] += 1
            slot = seen[word] - 1 if seen[word] <= MOST_OCCURRENCES else random[word].randint(seen[word])
            if slot < MOST_OCCURRENCES:
                record = ends.searchsorted(at, side="right")
                start = max(ends[record] - tokens.lengths[record], at - max(order, _SHOWN_BEFORE))
                stop = min(ends[record], at + 1 + _SHOWN_AFTER)
                line = tokens.words.take(tokens.indices[start:stop]).to_pylist()
                kept[word][slot : slot + 1] = [Occurrence(line[: at - start], word, line[at - start + 1 :])]
    return kept


def contexts_of(found: list[Occurrence], network: NeuralModel) -> np.ndarray:
    return _examples_ahead(_windows(found, network), network, 0).contexts


def senses(found: list[Occurrence], network: NeuralModel, count: int, shown: int) -> list[dict[str, Any]]:
    """Return the senses, commonest first. There are fewer than `count` if too few contexts differ."""
    require_extra("analysis", "--senses")
    from sklearn.cluster import KMeans

    words, probs = _substitutes(found, network)
    space = WordVectors.of(network, "input")
    points = np.einsum("oc,ocf->of", probs, space.directions[words])
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)
    distinct = len(np.unique(points.round(4), axis=0))
    clusters = KMeans(min(count, distinct), n_init=10, random_state=0).fit(points)
    result: list[dict[str, Any]] = []
    for number, centre in enumerate(clusters.cluster_centers_):
        members = np.flatnonzero(clusters.labels_ == number)
        totals = np.bincount(words[members].ravel(), probs[members].ravel())
        likeliest = [space.word(at) for at in np.argsort(-totals, kind="stable")[:shown] if totals[at]]
        typical = members[np.argsort(-points[members] @ centre, kind="stable")]
        examples = list(dict.fromkeys(str(found[at]) for at in typical))[:_EXAMPLES]
        result.append({"share": len(members) / len(found), "substitutes": likeliest, "examples": examples})
    return sorted(result, key=lambda sense: -sense["share"])


def _substitutes(found: list[Occurrence], network: NeuralModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the weights of each occurrence's substitutes, as (occurrences, candidates).

    The words before an occurrence choose the candidates, and the words on both sides weight them.
    """
    windows, vocabulary = _windows(found, network), network.vocabulary
    weights = (vocabulary.counts + 1.0) ** -_RARITY
    weights[: len(SPECIAL_WORDS)] = weights[windows[0, network.order - 1]] = 0
    count, best, logs = max(min(_CANDIDATES, int(np.count_nonzero(weights))), 1), [], []
    for probs in network.distributions(_examples_ahead(windows, network, 0).contexts):
        weighted = probs * weights
        best.append(np.argpartition(-weighted, count - 1)[:, :count].copy())
        logs.append(np.log(np.take_along_axis(weighted, best[-1], 1) + 1e-300))
    words, total = np.concatenate(best), np.concatenate(logs)

    trials = np.repeat(windows, count, axis=0)
    trials[:, network.order - 1] = words.ravel()
    for ahead in range(1, min(_WORDS_AHEAD, network.order - 1) + 1):  # Past a record's end, all tie.
        total += network.log_probs(_examples_ahead(trials, network, ahead)).reshape(total.shape)
    probs = np.exp(total - total.max(1, keepdims=True))
    return words, probs / probs.sum(1, keepdims=True)


def _windows(found: list[Occurrence], network: NeuralModel) -> np.ndarray:
    """Return the ids around each occurrence, with the word at `order - 1`, padded with end marks."""
    back, ids = network.order - 1, network.vocabulary.id_of
    windows = []
    for each in found:
        before = [END] * back + list(map(ids, each.before))
        rest = list(map(ids, [each.word, *each.after])) + [END] * _WORDS_AHEAD
        windows.append(before[-back:] + rest[: 1 + _WORDS_AHEAD])
    return np.array(windows)


def _examples_ahead(windows: np.ndarray, network: NeuralModel, ahead: int) -> Examples:
    positions = np.arange(len(windows)) * windows.shape[1] + network.order - 1 + ahead
    return examples_at(windows.ravel(), positions, network.stored.vocab_size, Reach(network.order))
