"""This module plots a report: learning curves, and its ranking measure against costs and varied settings."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from distlm.store.folder import Folder
from distlm.studies.figures import files_of, grouped, save_panels
from distlm.studies.report import Comparison, Curve
from distlm.studies.scaling_law import Study
from distlm.tables import Row

_COSTS = {
    "parameters": "parameters",
    "tokens": "training tokens",
    "operations": "operations",
    "core_hours": "core-hours",
}
PLOTS = "curves-by-tokens", "curves-by-time", "frontier", "settings", "scaling-law"
_MEASURES = {
    "valid_perplexity": "validation perplexity",
    "valid_perplexity_alone": "validation perplexity, each record alone",
    "valid_bits_per_byte": "validation bits per byte",
}
_NAMED_CURVES, _MOST_SETTINGS, _MOST_TICKS = 10, 12, 8
_BLUE, _GREY = "#0b62a4", "#b5b5b5"
_LEGEND_LINE_INCHES = 0.17


def plot_report(comparisons: Sequence[Comparison], out: Folder) -> list[str]:
    """Draw the plots for which there is something to show, and return their files' names."""
    names, curves = [], dict[str, list[Curve]]()
    for comparison in comparisons:
        kinds = {curve.kind for curve in comparison.curves}
        for curve in comparison.curves:
            title = f"{comparison.title}\n{curve.kind}" if len(kinds) > 1 else comparison.title
            curves.setdefault(title, []).append(curve)
    lines = min(max(map(len, curves.values()), default=0), _NAMED_CURVES + 1)
    for name, unit in (("curves-by-tokens", "tokens"), ("curves-by-time", "seconds")) if curves else ():
        names += save_panels(
            out, name, curves, partial(_curves, unit=unit), 3.8 + _LEGEND_LINE_INCHES * lines
        )

    def panels(each: Comparison, keys: Sequence[str]) -> dict[str, tuple[Comparison, str]]:
        varied = [key for key in keys if len({row[key] for row in _scored(each, key)}) > 1]
        prefix = f"{each.title}\n" * (len(comparisons) > 1)
        return {f"{prefix}by {_COSTS.get(key, key)}": (each, key) for key in varied[:_MOST_SETTINGS]}

    costs = {title: panel for each in comparisons for title, panel in panels(each, list(_COSTS)).items()}
    settings = {
        title: panel for each in comparisons for title, panel in panels(each, _distinct(each)).items()
    }
    studies = {each.title: each.study for each in comparisons if each.study}
    names += save_panels(out, "frontier", costs, _frontier) if costs else []
    names += save_panels(out, "settings", settings, _setting) if settings else []
    names += save_panels(out, "scaling-law", studies, _law, 4.6) if studies else []
    for name in files_of(plot for plot in PLOTS if f"{plot}.png" not in names):
        out.delete(name)  # An earlier report's plot must not pass for this one's.
    return names


def _distinct(comparison: Comparison) -> list[str]:
    """Return the varied settings, with only the first of any that always vary together."""
    found: dict[tuple[int, ...], str] = {}
    for key in comparison.keys:
        values = [row[key] for row in _scored(comparison, key)]
        found.setdefault(tuple(map(values.index, values)), key)
    return list(found.values())


def _scored(comparison: Comparison, key: str) -> list[Row]:
    return [row for row in comparison.rows if key in row and comparison.measure in row]


def _curves(axes: Axes, curves: list[Curve], unit: str) -> None:
    """Draw the best curves in colour, and any others in grey behind them."""
    named, others = curves[:_NAMED_CURVES], curves[_NAMED_CURVES:]
    lines = [axes.plot(getattr(each, unit), each.perplexities, "o-", markersize=3)[0] for each in named]
    rest = [
        axes.plot(getattr(each, unit), each.perplexities, "o-", color=_GREY, lw=0.8, markersize=2, zorder=1)[
            0
        ]
        for each in others
    ]
    labels = [each.label for each in named] + [f"{len(others)} more"] * bool(others)
    axes.legend(
        lines + rest[:1], labels, frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.16)
    )
    axes.set_xlabel(f"training {unit}")
    _scale(axes.xaxis, [value for each in curves for value in getattr(each, unit)], 30)
    _score_axis(axes, "valid_perplexity", [score for each in curves for score in each.perplexities])


def _frontier(axes: Axes, panel: tuple[Comparison, str]) -> None:
    """Draw every run, and join those that no cheaper run beats."""
    comparison, key = panel
    costs, scores = np.array(
        sorted((row[key], row[comparison.measure]) for row in _scored(comparison, key))
    ).T
    is_best = scores <= np.minimum.accumulate(scores)
    axes.plot(costs, scores, "o", color=_GREY, markersize=4, label="runs")
    axes.plot(costs[is_best], scores[is_best], "o-", color=_BLUE, markersize=4, label="frontier")
    axes.set_xlabel(_COSTS[key])
    _scale(axes.xaxis, costs.tolist(), 4)
    _finish(axes, comparison, scores.tolist())


def _setting(axes: Axes, panel: tuple[Comparison, str]) -> None:
    """Draw every run, and mark the best at each value of a setting."""
    comparison, key = panel
    groups = grouped(_scored(comparison, key), key)
    is_numeric = all(type(value) in (int, float) for value in groups)
    values = sorted(groups, key=None if is_numeric else str)
    places = values if is_numeric else list(range(len(values)))
    scores = [[row[comparison.measure] for row in groups[value]] for value in values]
    axes.plot(
        np.repeat(places, list(map(len, scores))),
        np.concatenate(scores),
        "o",
        color=_GREY,
        markersize=4,
        label="runs",
    )
    axes.plot(
        places, list(map(min, scores)), "o-" if is_numeric else "o", color=_BLUE, markersize=4, label="best"
    )
    axes.set_xlabel(key)
    if is_numeric:
        _scale(axes.xaxis, values, 4)
        if len(values) <= _MOST_TICKS:
            axes.set_xticks(values)
    else:
        axes.set_xticks(places, [str(value)[-24:] for value in values], rotation=20, ha="right")
        axes.set_xlim(-0.5, len(values) - 0.5)
    _finish(axes, comparison, np.concatenate(scores).tolist())


def _finish(axes: Axes, comparison: Comparison, scores: list[float]) -> None:
    """Add a level line for each of the best stored models, and a legend beside the panel."""
    models = _scored(comparison, "model")[:4]
    for number, row in enumerate(models, 1):
        axes.axhline(
            row[comparison.measure],
            ls="--",
            lw=1,
            color=f"C{number}",
            label=f" {row['model'].rstrip('/').rpartition('/')[2][-20:]}",
        )
    axes.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    _score_axis(axes, comparison.measure, scores + [row[comparison.measure] for row in models])


def _law(axes: Axes, study: Study) -> None:
    """Draw each size's runs as points, and what the law predicts for that size as a line."""
    sizes = sorted(grouped(study.points, "parameters").items())
    for number, (size, rows) in enumerate(sizes):
        tokens, colour = [row["tokens"] for row in rows], f"C{number}"
        label = f"{size / 1e6:.3g}M" if number % -(-len(sizes) // _NAMED_CURVES) == 0 else None
        axes.plot(
            tokens, [row["valid_perplexity"] for row in rows], "o", color=colour, markersize=4, label=label
        )
        along = np.geomspace(min(tokens) / 1.2, max(tokens) * 1.2)
        axes.plot(along, study.law.perplexity(size, along), color=colour, lw=1)
    axes.legend(title="parameters", frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.set_xlabel(f"training tokens\n\nlines: {study.law}\nfor N million parameters and D million tokens")
    _scale(axes.xaxis, [row["tokens"] for row in study.points], 1)
    _score_axis(axes, "valid_perplexity", [row["valid_perplexity"] for row in study.points])


def _score_axis(axes: Axes, measure: str, scores: list[float]) -> None:
    axes.set_ylabel(_MEASURES[measure])
    _scale(axes.yaxis, scores, 5)


def _scale(axis: Axis, values: list[float], linear_ratio: float) -> None:
    """Label an axis in plain numbers, and make it logarithmic if the values differ by more than a ratio."""
    least, most = min(values), max(values)
    if least > 0 and most > linear_ratio * least:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
        subs = (1,) if most > 300 * least else (1, 2, 5) if most > 12 * least else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=subs) if most > 4 * least else MaxNLocator(5))
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(
        EngFormatter(sep="") if most >= 10**4 else FuncFormatter(lambda value, _: f"{value:g}")
    )
