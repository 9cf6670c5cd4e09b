"""This module plots benchmarks and learning curves, and saves each plot as PNG and SVG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, LogLocator, NullLocator

from distlm.experiments.report import Curve
from distlm.store.folder import Folder
from distlm.tables import Row

_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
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
_PANELS_ACROSS = 2


def plot_bench(rows: Sequence[Row], out: Folder) -> list[str]:
    series = _grouped(rows, "series")
    tallest = max(map(len, series.values()))
    names = _save(out, "throughput", series, _bars, height=1.0 + 0.3 * tallest)
    measured = _grouped((row for row in rows if "failure" not in row), "series")
    scaled = {title: group for title, group in measured.items() if len(_grouped(group, "cores")) > 1}
    return names + (_save(out, "scaling", scaled, _scaling) if scaled else [])


def plot_curves(panels: dict[str, list[Curve]], out: Folder) -> list[str]:
    return [
        *_save(out, "curves-by-tokens", panels, partial(_curves, unit="tokens")),
        *_save(out, "curves-by-time", panels, partial(_curves, unit="seconds")),
    ]


def _curves(axes: Axes, curves: list[Curve], unit: str) -> None:
    for index, curve in enumerate(curves):
        style = ("-", "--", ":", "-.")[index // 10 % 4]  # the colours repeat after ten lines
        axes.plot(getattr(curve, unit), curve.perplexities, style, marker="o", markersize=3)
    axes.legend(axes.get_lines(), [curve.label for curve in curves], frameon=False, fontsize=8)
    axes.set(xlabel=f"training {unit}", ylabel="validation perplexity", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    scores = [score for curve in curves for score in curve.perplexities]
    if max(scores) > 5 * min(scores):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter())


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
        if len(_grouped(rows, key)) > 1:
            labels = [f"{label}, {name}{row[key]:,}" for label, row in zip(labels, rows, strict=True)]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="tokens/s", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlim(0, 1.18 * max(1, *(row.get("fastest", 0) for row in rows)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _scaling(axes: Axes, rows: list[Row]) -> None:
    """Draw the throughput of each method's best layout against the number of cores."""
    for method, group in _grouped(rows, "method").items():
        by_cores = _grouped(group, "cores")
        cores = sorted(by_cores)
        rates = [max(row["tokens_per_second"] for row in by_cores[each]) for each in cores]
        colour = _COLOURS.get(method, _BASELINE_COLOUR)
        axes.plot(cores, rates, marker=_MARKERS.get(method, "o"), color=colour, label=method)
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
    axes.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))


def _save(
    out: Folder, name: str, panels: dict[str, Any], draw: Callable[[Axes, Any], None], height: float = 3.8
) -> list[str]:
    across = min(len(panels), _PANELS_ACROSS)
    down = -(-len(panels) // across)
    # Matplotlib warns of every glyph that its font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(6.2 * across, height * down), layout="constrained")
        for number, (title, content) in enumerate(panels.items(), start=1):
            draw(figure.add_subplot(down, across, number, title=title), content)
        for suffix in ("png", "svg"):
            picture = io.BytesIO()
            figure.savefig(picture, format=suffix, dpi=130)
            out.put(f"{name}.{suffix}", picture.getvalue())
    return [f"{name}.png"]


def _grouped(rows: Iterable[Row], key: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups
