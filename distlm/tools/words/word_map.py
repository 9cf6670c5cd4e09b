"""Draw words on a plane with t-SNE, so that words with similar vectors lie close together."""

import logging
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from distlm.extras import require_extra
from distlm.store.pictures import rendered

_LABEL_CHARACTERS = 24
_LABEL_POINTS = 8

log = logging.getLogger(__name__)


def draw_map(
    words: Sequence[str], directions: np.ndarray, groups: Sequence[Sequence[int]], kind: str
) -> bytes:
    """Draw an image of format `kind`. Each group indexes a word and its neighbours, in one colour."""
    require_extra("analysis", "--map")
    from sklearn.manifold import TSNE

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
    if any("missing from" in str(each.message) for each in caught):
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
