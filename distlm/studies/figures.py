"""This module lays out panels in a figure, and saves it as PNG and SVG."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distlm.store.folder import Folder
from distlm.store.pictures import rendered
from distlm.tables import Row

_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
_PANELS_ACROSS = 2
_SUFFIXES = "png", "svg"


def save_panels(
    out: Folder, name: str, panels: dict[str, Any], draw: Callable[[Axes, Any], None], height: float = 3.8
) -> list[str]:
    across = min(len(panels), _PANELS_ACROSS)
    down = -(-len(panels) // across)
    # Matplotlib warns of every glyph that its font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(6.2 * across, height * down), layout="constrained")
        for number, (title, content) in enumerate(panels.items(), start=1):
            draw(figure.add_subplot(down, across, number, title=title), content)
        for suffix in _SUFFIXES:
            out.put(f"{name}.{suffix}", rendered(figure, suffix, dpi=130))
    return [f"{name}.png"]


def files_of(plots: Iterable[str]) -> list[str]:
    return [f"{name}.{suffix}" for name in plots for suffix in _SUFFIXES]


def grouped(rows: Iterable[Row], key: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups
