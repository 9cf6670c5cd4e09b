"""Plots of benchmarks and learning curves, each saved as PNG and SVG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, LogLocator, NullLocator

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
_MARKERS = {"cross_entropy": "s", "chunked": "D", "ddp": "^", "loss_parallel": "v"}
_PANELS_ACROSS = 2


class Curve(NamedTuple):
    label: str
    tokens: list[float]
    seconds: list[float]
    perplexities: list[float]


def plot_bench(rows: Sequence[Row], out: Folder) -> list[str]:
    series = _grouped(rows, "series")
    tallest = max(map(len, series.values()))
    names = _save(out, "throughput", series, _bars, height=1.0 + 0.3 * tallest)
    measured = _grouped((row for row in rows if "failure" not in row), "series")
    scaled = {title: group for title, group in measured.items() if len(_grouped(group, "cores")) > 1}
    return names + (_save(out, "scaling", scaled, _scaling) if scaled else [])


def plot_curves(panels: dict[str, list[Curve]], out: Folder) -> list[str]:
    def by(field: str, label: str) -> Callable[[Axes, list[Curve]], None]:
        def draw(axes: Axes, curves: list[Curve]) -> None:
            styles = ("-", "--", ":", "-.")
            lines = [
                axes.plot(
                    getattr(curve, field),
                    curve.perplexities,
                    styles[index // 10 % 4],
                    marker="o",
                    markersize=3,
                )[0]
                for index, curve in enumerate(curves)
            ]
            axes.legend(lines, [curve.label for curve in curves], frameon=False, fontsize=8)
            axes.set(xlabel=label, ylabel="validation perplexity", xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            scores = [score for curve in curves for score in curve.perplexities]
            if max(scores) > 5 * min(scores):
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter(LogFormatter())
                axes.yaxis.set_minor_formatter(LogFormatter())

        return draw

    names = _save(out, "curves-by-tokens", panels, by("tokens", "training tokens"))
    return names + _save(out, "curves-by-time", panels, by("seconds", "training seconds"))


def _bars(axes: Axes, rows: list[Row]) -> None:
    """Medians, with whiskers from the slowest repeat to the fastest."""
    for place, row in enumerate(rows):
        rate, end = row.get("tokens_per_second", 0), row.get("fastest", 0)
        whiskers = [[rate - row.get("slowest", 0)], [end - rate]]
        axes.barh(
            place,
            rate,
            xerr=whiskers,
            color=_COLOURS.get(row["method"], _BASELINE_COLOUR),
            error_kw={"lw": 0.8},
        )
        axes.annotate(
            row.get("failure", f"{rate:,.0f}")[:40],
            (end, place),
            (4, 0),
            textcoords="offset points",
            va="center",
        )
    labels = [f"{row['method']}  {row['layout']}" for row in rows]
    for key, name in (("vocab_size", "V="), ("batch_size", "batch ")):
        if len(_grouped(rows, key)) > 1:
            labels = [f"{label}, {name}{row[key]:,}" for label, row in zip(labels, rows, strict=True)]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="tokens/s", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlim(0, 1.18 * max(1, *(row.get("fastest", 0) for row in rows)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _scaling(axes: Axes, rows: list[Row]) -> None:
    """Each method's best layout at each number of cores."""
    for method, group in _grouped(rows, "method").items():
        best = {
            cores: max(row["tokens_per_second"] for row in same)
            for cores, same in _grouped(group, "cores").items()
        }
        cores, rates = zip(*sorted(best.items()), strict=True)
        colour = _COLOURS.get(method, _BASELINE_COLOUR)
        axes.plot(cores, rates, marker=_MARKERS.get(method, "o"), color=colour, label=method)
        if method in _COLOURS:
            base = min(group, key=lambda row: row["cores"])
            sizes = {
                row["cores"]: row["vocab_size"] if method == "distlm exact" else base["vocab_size"]
                for row in group
            }
            ideal = [rates[0] * each / cores[0] * base["vocab_size"] / sizes[each] for each in cores]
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
    with (
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(action="ignore"),
    ):  # of glyphs that the font lacks
        figure = Figure(figsize=(6.2 * across, height * down), layout="constrained")
        for number, (title, content) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(down, across, number, title=title)
            draw(axes, content)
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
