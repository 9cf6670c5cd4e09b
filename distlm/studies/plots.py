"""This module draws the plots of a report and of a benchmark, each as panels in a PNG and an SVG file."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from distlm.store.folder import Folder
from distlm.store.results import rendered
from distlm.studies.scaling_law import SIZE, Study
from distlm.tables import Row

if TYPE_CHECKING:
    from distlm.studies.report import Comparison, Curve

REPORT_PLOTS = "curves-by-tokens", "curves-by-time", "frontier", "settings", "scaling-law"
BENCH_PLOTS = "throughput", "scaling", "race"
PLAN_PLOT = "plan"

_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4,
}
_PANELS_ACROSS = 2
_SUFFIXES = "png", "svg"
_BESIDE: Any = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
_COSTS = {
    "parameters": "parameters",
    "tokens": "training tokens",
    "operations": "operations",
    "core_hours": "core-hours",
}
_MEASURES = {
    "valid_perplexity": "validation perplexity",
    "valid_perplexity_alone": "validation perplexity, each record alone",
    "valid_bits_per_byte": "validation bits per byte",
}
_NAMED_CURVES, _MOST_SETTINGS, _MOST_TICKS = 10, 12, 8
_NAMED_POINTS, _NAMING_KEYS, _TRAINING_RANGE = 16, 3, 3
_BLUE, _GREY = "#0b62a4", "#b5b5b5"
_LEGEND_LINE_INCHES = 0.17
_COLOURS = {
    "distlm exact": "#0b62a4",
    "distlm sampled": "#e07b00",
    "distlm tree": "#2a8a3e",
    "distlm exact hogwild": "#6fb1e0",
    "distlm sampled hogwild": "#f2b866",
    "distlm tree hogwild": "#86c993",
}
_BASELINE_COLOUR = "#9a9a9a"
_MARKERS = {"cross_entropy": "s", "chunked": "D", "ddp": "^", "loss_parallel": "v", "sparse": "P"}


def save_panels(
    out: Folder, name: str, panels: dict[str, Any], draw: Callable[[Axes, Any], None], height: float = 3.8
) -> list[str]:
    """Draw a panel for each title and content, and return the PNG's name. No panels give no plot."""
    if not panels:
        for file in files_of([name]):
            out.delete(file)  # An earlier plot must not pass for a new one.
        return []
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


def plot_report(comparisons: Sequence["Comparison"], out: Folder) -> list[str]:
    """Draw learning curves, and the ranking measure against costs and settings. Return the files' names."""
    curves = defaultdict(list)
    for comparison in comparisons:
        kinds = {curve.kind for curve in comparison.curves}
        for curve in comparison.curves:
            curves[f"{comparison.title}\n{curve.kind}" if len(kinds) > 1 else comparison.title].append(curve)
    legend_lines = min(max(map(len, curves.values()), default=0), _NAMED_CURVES + 1)
    height = 3.8 + _LEGEND_LINE_INCHES * legend_lines

    def panels(keys_of: Callable[["Comparison"], Iterable[str]]) -> dict[str, tuple["Comparison", str]]:
        """Give each comparison a panel for each of its keys whose value varies."""
        found = {}
        for comparison in comparisons:
            varied = [key for key in keys_of(comparison) if len(grouped(_scored(comparison, key), key)) > 1]
            prefix = f"{comparison.title}\n" if len(comparisons) > 1 else ""
            for key in varied[:_MOST_SETTINGS]:
                found[f"{prefix}by {_COSTS.get(key, key)}"] = comparison, key
        return found

    studies = {comparison.title: comparison.study for comparison in comparisons if comparison.study}
    return [
        *save_panels(out, "curves-by-tokens", curves, partial(_curves, unit="tokens"), height),
        *save_panels(out, "curves-by-time", curves, partial(_curves, unit="seconds"), height),
        *save_panels(out, "frontier", panels(lambda _: _COSTS), _frontier),
        *save_panels(out, "settings", panels(_distinct), _setting),
        *save_panels(out, "scaling-law", studies, _law, 4.6),
    ]


def _distinct(comparison: "Comparison") -> list[str]:
    """Return the varied settings, with only the first of any that always vary together."""
    found: dict[tuple[int, ...], str] = {}
    for key in comparison.shown:
        values = [row[key] for row in _scored(comparison, key)]
        found.setdefault(tuple(map(values.index, values)), key)
    return list(found.values())


def _scored(comparison: "Comparison", key: str) -> list[Row]:
    return [row for row in comparison.rows if key in row and comparison.measure in row]


def _curves(axes: Axes, curves: list["Curve"], unit: str) -> None:
    """Draw the best curves in colour, and any others in grey behind them. Thin lines are of training."""
    lines, labels, reached, scores = [], [curve.label for curve in curves[:_NAMED_CURVES]], [], []
    highest = _TRAINING_RANGE * max(max(curve.perplexities) for curve in curves)
    for number, curve in enumerate(curves):
        style: Any = {"c": f"C{number}"} if number < _NAMED_CURVES else {"c": _GREY, "zorder": 1}
        lines += axes.plot(getattr(curve, unit), curve.perplexities, "o-", **style)
        is_shown = (losses := np.array(curve.first.losses)) < np.log(highest)
        along = curve.first.progress[1:, 1 if unit == "tokens" else 2][is_shown]
        axes.plot(along, trained := np.exp(losses[is_shown]), lw=0.6, alpha=0.7, **style)
        reached += [*getattr(curve, unit), *along]
        scores += [*curve.perplexities, *trained]
    if len(curves) > _NAMED_CURVES:
        labels.append(f"{len(curves) - _NAMED_CURVES} more")
    axes.legend(lines[: len(labels)], labels, loc="upper left", bbox_to_anchor=(0, -0.16))
    axes.set(xlabel=f"training {unit}", ylabel="perplexity: validation sample (dots), training (thin)")
    _scale(axes.xaxis, reached, 30)
    _scale(axes.yaxis, scores, 5)


def _frontier(axes: Axes, panel: tuple["Comparison", str]) -> None:
    """Draw every run, and join those that no cheaper run beats."""
    comparison, key = panel
    rows = sorted(_scored(comparison, key), key=lambda row: (row[key], row[comparison.measure]))
    costs, scores = np.array([(row[key], row[comparison.measure]) for row in rows]).T
    is_best = scores <= np.minimum.accumulate(scores)
    axes.plot(costs, scores, "o", color=_GREY, label="runs")
    axes.plot(costs[is_best], scores[is_best], "o-", color=_BLUE, label="frontier")
    keys, named = _distinct(comparison)[:_NAMING_KEYS], np.flatnonzero(is_best)
    for at in named[:: -(-len(named) // _NAMED_POINTS)]:
        name = ", ".join(_brief(rows[at].get(each)) for each in keys)
        axes.annotate(name, (costs[at], scores[at]), (4, 3), textcoords="offset points", fontsize=7)
    axes.set_title(f"{axes.get_title()}\npoints are named by {', '.join(keys)}" if keys else axes.get_title())
    axes.margins(x=0.12)
    axes.set_xlabel(_COSTS[key])
    _scale(axes.xaxis, costs.tolist(), 4)
    _finish(axes, comparison, scores.tolist())


def _brief(value: Any) -> str:
    return EngFormatter(sep="")(value) if type(value) is int and value >= 10**4 else str(value)[-16:]


def _setting(axes: Axes, panel: tuple["Comparison", str]) -> None:
    """Draw every run, and mark the best at each value of a setting."""
    comparison, key = panel
    groups = grouped(_scored(comparison, key), key)
    is_numeric = all(type(value) in (int, float) for value in groups)
    values = sorted(groups, key=None if is_numeric else str)
    places = values if is_numeric else list(range(len(values)))
    scores = [[row[comparison.measure] for row in groups[value]] for value in values]
    every_score = np.concatenate(scores)
    axes.plot(np.repeat(places, list(map(len, scores))), every_score, "o", color=_GREY, label="runs")
    axes.plot(places, list(map(min, scores)), "o-" if is_numeric else "o", color=_BLUE, label="best")
    axes.set_xlabel(key)
    if is_numeric:
        _scale(axes.xaxis, values, 4)
        if len(values) <= _MOST_TICKS:
            axes.set_xticks(values)
    else:
        axes.set_xticks(places, [str(value)[-24:] for value in values], rotation=20, ha="right")
        axes.set_xlim(-0.5, len(values) - 0.5)
    _finish(axes, comparison, every_score.tolist())


def _finish(axes: Axes, comparison: "Comparison", scores: list[float]) -> None:
    """Add a level line for each of the best stored models, and a legend beside the panel."""
    models = _scored(comparison, "model")[:4]
    for number, row in enumerate(models, 1):
        name = row["model"].rstrip("/").rpartition("/")[2][-20:]
        axes.axhline(row[comparison.measure], ls="--", lw=1, color=f"C{number}", label=f" {name}")
    axes.legend(**_BESIDE)
    _score_axis(axes, comparison.measure, scores + [row[comparison.measure] for row in models])


def _law(axes: Axes, study: Study) -> None:
    """Draw each size's runs as points, and what the law predicts for that size as a line."""
    sizes = sorted(grouped(study.points, SIZE).items())
    for number, (size, rows) in enumerate(sizes):
        tokens, colour = [row["tokens"] for row in rows], f"C{number}"
        label = f"{size / 1e6:.3g}M" if number % -(-len(sizes) // _NAMED_CURVES) == 0 else None
        axes.plot(tokens, [row["valid_perplexity"] for row in rows], "o", color=colour, label=label)
        along = np.geomspace(min(tokens) / 1.2, max(tokens) * 1.2)
        axes.plot(along, study.law.perplexity(size, along), color=colour, lw=1)
    axes.legend(title="N", **_BESIDE)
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


def plot_bench(rows: Sequence[Row], out: Folder) -> list[str]:
    """Draw a benchmark's throughput, and its scaling if the cores vary. Return the files' names."""
    series = grouped(rows, "series")
    tallest = max(map(len, series.values()))
    measured = grouped((row for row in rows if "failure" not in row), "series")
    scaled = {title: group for title, group in measured.items() if len(grouped(group, "cores")) > 1}
    return [
        *save_panels(out, "throughput", series, _bars, height=1.0 + 0.3 * tallest),
        *save_panels(out, "scaling", scaled, _scaling),
    ]


def plot_race(rows: list[Row], out: Folder) -> list[str]:
    def draw(axes: Axes, rows: list[Row]) -> None:
        for method, group in grouped(sorted(rows, key=lambda row: row["budget"]), "method").items():
            points = [(row["seconds"], row["valid_perplexity"]) for row in group]
            axes.plot(*zip(*points, strict=True), "o-", label=method)
            for point in points:
                axes.annotate(f"{point[1]:.1f}", point, (4, 4), textcoords="offset points", fontsize=8)
        axes.legend()
        axes.set_xlabel(f"seconds on {(threads := rows[0]['threads'])} core{'s' * (threads > 1)}")
        _scale(axes.xaxis, [row["seconds"] for row in rows], 3)
        _score_axis(axes, "valid_perplexity", [row["valid_perplexity"] for row in rows])

    return save_panels(out, "race", {"Each point is a whole run": rows}, draw)


def plot_plan(rows: list[Row], out: Folder) -> list[str]:
    def draw(axes: Axes, key: str) -> None:
        points = [(row["nodes"], row[key]) for row in rows]
        axes.plot(*zip(*points, strict=True), "o-", color=_BLUE)
        for point, row in zip(points, rows, strict=True):
            axes.annotate(row["model"], point, (5, 5), textcoords="offset points", fontsize=8)
            if row["recommended"]:
                axes.plot(*point, "o", ms=11, mfc="none", color="C1", label="recommended")
        axes.legend()
        axes.margins(x=0.15, y=0.15)
        axes.set(xlabel="nodes, with each network's features x layers")
        _scale(axes.xaxis, [row["nodes"] for row in rows], 3)
        axes.set_xticks([row["nodes"] for row in rows[:: -(-len(rows) // _MOST_TICKS)]])
        _scale(axes.yaxis, [row[key] for row in rows], 3)

    titles = {"Predicted node-hours": "node_hours", "Predicted hours": "hours"}
    if "relative_perplexity" in rows[0]:
        titles["Predicted perplexity, relative to the fewest nodes"] = "relative_perplexity"
    varied = {title: key for title, key in titles.items() if len(grouped(rows, key)) > 1}
    return save_panels(out, PLAN_PLOT, dict([*varied.items()][-_PANELS_ACROSS:]), draw)


def _bars(axes: Axes, rows: list[Row]) -> None:
    """Draw each median as a bar, with whiskers from the slowest repeat to the fastest."""
    for place, row in enumerate(rows):
        rate, end = row.get("tokens_per_second", 0), row.get("fastest", 0)
        whiskers = [[rate - row.get("slowest", 0)], [end - rate]]
        colour, text = _COLOURS.get(row["method"], _BASELINE_COLOUR), row.get("failure", f"{rate:,.0f}")
        axes.barh(place, rate, xerr=whiskers, color=colour, error_kw={"lw": 0.8})
        axes.annotate(text[:40], (end, place), (4, 0), textcoords="offset points", va="center")
    labels = [f"{row['method']}  {row['layout']}" for row in rows]
    for key, name in (("vocab_size", "V="), ("batch_size", "batch ")):
        if len(grouped(rows, key)) > 1:
            labels = [f"{label}, {name}{row[key]:,}" for label, row in zip(labels, rows, strict=True)]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="tokens/s", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlim(0, 1.18 * max(1, *(row.get("fastest", 0) for row in rows)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _scaling(axes: Axes, rows: list[Row]) -> None:
    """Draw the throughput of each method's best layout against the number of cores."""
    for method, group in grouped(rows, "method").items():
        by_cores = grouped(group, "cores")
        cores = sorted(by_cores)
        rates = [max(row["tokens_per_second"] for row in by_cores[each]) for each in cores]
        colour = _COLOURS.get(method, _BASELINE_COLOUR)
        axes.plot(cores, rates, marker=_MARKERS.get(method, "o"), markersize=6, color=colour, label=method)
        if method in _COLOURS:
            ideal = [rates[0] * each / cores[0] for each in cores]
            if method == "distlm exact":  # its work for a token grows with the vocabulary
                sizes = [by_cores[each][0]["vocab_size"] for each in cores]
                ideal = [rate * sizes[0] / size for rate, size in zip(ideal, sizes, strict=True)]
            axes.plot(cores, ideal, ":", color=colour, label=f"{method}, ideal")
    axes.set(xscale="log", yscale="log", xlabel="cores", ylabel="tokens/s")
    ticks = sorted({row["cores"] for row in rows})
    axes.set_xticks(ticks, [str(each) for each in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.legend(**_BESIDE)
