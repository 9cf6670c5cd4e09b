"""Explore a network's words as `distlm neighbors` does: list the nearest, draw them, or find their senses."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distlm.config.schema import ReadingConfig
from distlm.data.inputs import input_files
from distlm.data.readers import read_records
from distlm.data.readers.forms import as_trained
from distlm.data.readers.spans import Reading, Span
from distlm.data.vocabulary import FILE as VOCABULARY
from distlm.errors import UserError
from distlm.extras import require_extra
from distlm.model.new_words import guess_features, spelling_features
from distlm.scoring.loading import open_network, require_left_to_right
from distlm.store.folder import Folder
from distlm.store.results import not_replaced
from distlm.tables import printable
from distlm.tools.words.senses import Occurrence, contexts_of, occurrences, senses
from distlm.tools.words.vectors import WordVectors

_DEFAULT_MAP_WORDS, _MOST_MAP_WORDS = 300, 3000
_LABEL_CHARACTERS, _LABEL_POINTS = 24, 8

Ranked = dict[str, float]
"""These are words and their values, highest first."""

log = logging.getLogger(__name__)


class Lexicon:
    """This looks words up in a network, and in a corpus if there is one. It returns what `--json` prints."""

    def __init__(self, model: Folder, side: str, corpus: str | None, reading: ReadingConfig) -> None:
        self._network, self._side, self._corpus, self._reading = open_network(model), side, corpus, reading
        if corpus:
            require_left_to_right(self._network, model)
        self._vocabulary, self._space = self._network.vocabulary, WordVectors.of(self._network, side)

    def nearest(
        self, words: Sequence[str], count: int, among: int | None, word_map: "WordMap | None"
    ) -> dict[str, Ranked]:
        """Return each word's nearest words with their cosines, and draw them if there is a map."""
        space, ids = self._with_guesses(self._tokens(words))
        nearest = {index: space.nearest(index, count, among) for index in ids}
        if word_map:
            groups = [[index, *(other for other, _ in ranked)] for index, ranked in nearest.items()]
            word_map.write(space, groups, among)
        return {space.word(index): space.by_word(ranked) for index, ranked in nearest.items()}

    def highest(self, count: int, among: int | None) -> dict[str, Ranked]:
        """Return, for each dimension of the vectors, the words with the highest values."""
        space, dimensions = self._space, range(self._space.values.shape[1])
        return {str(at): space.by_word(space.highest(at, count, among)) for at in dimensions}

    def senses(self, words: Sequence[str], count: int, shown: int) -> dict[str, list[dict[str, Any]]]:
        """Sort each word's contexts into `count` clusters, and describe each by `shown` substitute words."""
        found = self._occurrences(self._tokens(words))
        for word, uses in found.items():
            if len(uses) < count:
                raise UserError(
                    f"--corpus has {word!r} {len(uses)} times, too few for {count} senses; "
                    "give more text, or lower --senses"
                )
        return {
            self._vocabulary.tokenizer.shown(word): senses(uses, self._network, count, shown)
            for word, uses in found.items()
        }

    def _with_guesses(self, words: list[str]) -> tuple[WordVectors, list[int]]:
        """Return the vectors, extended with guesses for new words, and each word's id."""
        known = self._vocabulary.ids
        if not (new := [word for word in words if word not in known]):
            return self._space, [known[word] for word in words]
        if self._side != "input":
            raise UserError(
                f"{new[0]!r} is not in the model's vocabulary, so it has no output row; drop --vectors"
            )
        found = self._occurrences(new) if self._corpus else {}
        values = np.vstack([self._space.values, *(self._guess(word, found.get(word, [])) for word in new)])
        ids = [known[word] if word in known else len(self._vocabulary) + new.index(word) for word in words]
        return replace(self._space, values=values, new_words=new), ids

    def _tokens(self, words: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(map(self._token, words)))

    def _token(self, word: str) -> str:
        """Return the word as written if the model knows it, and otherwise as the tokenizer reads it."""
        tokenizer, known = self._vocabulary.tokenizer, self._vocabulary.ids
        tokens = [each for each in tokenizer.split_word(word) if tokenizer.joined([each]).strip()]
        if tokenizer.definition and len(tokens) == 1:
            return tokens[0]
        if word in known and tokenizer.shown(word) != f"##{word}":  # A bare word does not mean a suffix.
            return word
        if word[2:] in known and tokenizer.shown(word[2:]) == word:
            return word[2:]
        if len(tokens) != 1:
            pieces = " ".join(map(tokenizer.shown, tokens))
            raise UserError(f"{word!r} is {len(tokens)} tokens to this model ({pieces}); give one")
        return tokens[0]

    def _guess(self, word: str, found: list[Occurrence]) -> np.ndarray:
        if found:
            log.info("%r is new, and is guessed from %d of its contexts", word, len(found))
            contexts = contexts_of(found, self._network)
            return guess_features(self._network, contexts, [word] * len(found)).mean(0)
        if not self._network.stored.config.subwords:
            cure = " or in --corpus; give text" if self._corpus else "; add --corpus FILE, with text"
            raise UserError(f"{word!r} is not in the model's vocabulary{cure} that has it")
        log.info("%r is new, and is guessed from its spelling alone", word)
        return spelling_features(self._network, [word])[0]

    def _occurrences(self, words: list[str]) -> dict[str, list[Occurrence]]:
        if (corpus := Folder(str(self._corpus))).is_file(VOCABULARY):
            raise UserError(f"--corpus {corpus} is prepared data or a model; give the text itself")
        config = as_trained(self._reading, self._vocabulary.reading)
        readings = (Reading(Span.of(file, config), config) for file in input_files([str(self._corpus)]))
        batches = (records for reading in readings for records in read_records(reading))
        return occurrences(words, batches, self._vocabulary, self._network.order)


class WordMap:
    """This is the file that `--map` names. It may replace only a map that distlm drew."""

    def __init__(self, path: str) -> None:
        from distlm.store.results import is_sealed  # Only a map needs matplotlib.

        self._file, self._kind = Folder(path), path.partition("?")[0].rpartition(".")[2].lower()
        if self._kind not in ("png", "svg", "pdf"):
            raise UserError("give --map a file whose name ends in .png, .svg or .pdf")
        if not self._file.exists():
            self._file = Folder.for_output(path, "--map")
        elif not (self._file.is_file() and is_sealed(self._file.get(""))):
            raise not_replaced(self._file, "--map")

    def write(self, space: WordVectors, groups: list[list[int]], among: int | None) -> None:
        """Draw groups that each hold a word and its neighbours, or without any the commonest words."""
        from distlm.store.results import sealed

        ids = [index for group in groups for index in group]
        ids = list(dict.fromkeys(ids)) or space.commonest(among or _DEFAULT_MAP_WORDS).tolist()
        if not 3 <= len(ids) <= _MOST_MAP_WORDS:
            cure = "change --count or --among"
            raise UserError(f"a map takes 3 to {_MOST_MAP_WORDS:,} words, not {len(ids):,}; {cure}")
        labels = [printable(space.word(index)) for index in ids]
        by_position = [list(map(ids.index, group)) for group in groups]
        self._file.put("", sealed(draw_map(labels, space.directions[ids], by_position, self._kind)))


def draw_map(
    words: Sequence[str], directions: np.ndarray, groups: Sequence[Sequence[int]], kind: str
) -> bytes:
    """Lay words out with t-SNE, in an image of format `kind`. Each group of indexes gets a colour."""
    require_extra("analysis", "--map")
    import matplotlib
    from matplotlib.figure import Figure
    from sklearn.manifold import TSNE

    from distlm.store.results import rendered

    perplexity = min(20, max((len(words) - 1) / 4, 1))
    points = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(directions)
    points = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
    colours = {at: f"C{number % 10}" for number, group in reversed(list(enumerate(groups))) for at in group}
    heads = {group[0]: f"C{number % 10}" for number, group in enumerate(groups)}
    labels = [
        word if len(word) <= _LABEL_CHARACTERS else f"{word[: _LABEL_CHARACTERS - 1]}…" for word in words
    ]
    side = max(5.0, 0.7 * len(words) ** 0.5)
    widths = np.array([0.7 * len(label) + 0.5 for label in labels]) * _LABEL_POINTS
    places = _separate_labels(points * side * 72, widths)

    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = Figure(np.ptp(places, axis=0) / 72 + 0.1)
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        axes.margins(0)
        axes.scatter(places[:, 0], places[:, 1], s=0)
        for at, (label, (x, y)) in enumerate(zip(labels, places, strict=True)):
            colour, weight = (colours | heads).get(at, "#333333"), "bold" if at in heads else "normal"
            axes.text(x, y, label, color=colour, weight=weight, size=_LABEL_POINTS, ha="center", va="center")
        picture = rendered(figure, kind, dpi=120, bbox_inches="tight", pad_inches=0.2)
    if any("missing from" in str(warning.message) for warning in caught):
        log.warning("the font lacks some of these words' characters; set font.family in your matplotlibrc")
    return picture


def _separate_labels(places: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Lift each label, from the bottom up, until it covers none of those before it."""
    height, order = 1.25 * _LABEL_POINTS, np.argsort(places[:, 1])
    for done, at in enumerate(order):
        below = order[:done]
        below = below[np.abs(places[below, 0] - places[at, 0]) < (widths[below] + widths[at]) / 2]
        for level in np.sort(places[below, 1]):
            if abs(level - places[at, 1]) < height:
                places[at, 1] = level + height
    return places
