"""This module plots a benchmark's throughput and scaling."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from distlm.store.folder import Folder
from distlm.studies.figures import files_of, grouped, save_panels
from distlm.tables import Row

PLOTS = "throughput", "scaling"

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


def plot_bench(rows: Sequence[Row], out: Folder) -> list[str]:
    series = grouped(rows, "series")
    tallest = max(map(len, series.values()))
    names = save_panels(out, "throughput", series, _bars, height=1.0 + 0.3 * tallest)
    measured = grouped((row for row in rows if "failure" not in row), "series")
    scaled = {title: group for title, group in measured.items() if len(grouped(group, "cores")) > 1}
    if scaled:
        return names + save_panels(out, "scaling", scaled, _scaling)
    for name in files_of(["scaling"]):  # An earlier grid's plot must not pass for this one's.
        out.delete(name)
    return names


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
