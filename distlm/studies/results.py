"""This summarises a benchmark with a row for each point, as a table, a CSV file, plots and MLflow runs."""

from dataclasses import asdict
from statistics import median
from typing import Any

from distlm.config.compose import without_credentials
from distlm.config.schema import BenchConfig
from distlm.store.folder import Folder
from distlm.store.results import ResultFolder
from distlm.store.run_folder import MIRRORS
from distlm.studies.bench import DISTRIBUTED, MEASUREMENTS, ONE_PROCESS, Measurement, Point
from distlm.studies.plots import BENCH_PLOTS, files_of, grouped, plot_bench
from distlm.tables import Column, Row, as_csv, as_text, dotted
from distlm.tracking.mirror import publish_group

_MIB = 2**20

RACE_TABLE = "race.csv"
COLUMNS = [
    Column("method", "method"),
    Column("layout", "layout"),
    Column("vocab_size", "V", ",d"),
    Column("batch_size", "batch", ",d"),
    Column("tokens_per_second", "tokens/s", ",.0f"),
    Column("spread", "spread", ".0%"),
    Column("speed_up", "speed-up", ".2f"),
    Column("efficiency", "efficiency", ".0%"),
    Column("vs_one_process", "vs 1 process", ".2f"),
    Column("vs_distributed", "vs distributed", ".2f"),
    Column("share_of_limit", "of limit", ".0%"),
    Column("share_of_mm_limit", "of mm limit", ".0%"),
    Column("waiting_share", "waiting", ".1%"),
    Column("cpu_ms", "CPU ms/step", ",.1f"),
    Column("sent_bytes", "bytes/step", ",.0f"),
    Column("peak_mib", "peak MiB", ",.0f"),
    Column("failure", "failure"),
]


def bench_folder(out: str) -> ResultFolder:
    """Open a folder for a benchmark. It is refused if the results could replace one of the user's files."""
    names = [MEASUREMENTS, "results.csv", RACE_TABLE, *files_of(BENCH_PLOTS)]
    return ResultFolder(Folder.for_output(out), names, later=[MIRRORS])


def publish(config: BenchConfig, measured: dict[Point, list[Measurement]], out: Folder) -> str:
    """Write the CSV file and the plots, send the results to MLflow, and return them as text."""
    rows = summarise(measured)
    out.put("results.csv", as_csv(rows))
    written = ["results.csv", *plot_bench(rows, out)]
    results = [
        _for_mlflow(config, point, row, repeats[0]["key"])
        for (point, repeats), row in zip(measured.items(), rows, strict=True)
    ]
    publish_group(
        out, config.tracking, "finished", dotted({"bench": asdict(config.bench)}), results, shown=out
    )

    parts = [f"{series}\n{as_text(group, COLUMNS)}\n" for series, group in grouped(rows, "series").items()]
    parts.append("A layout is vocabulary shards x data shards x threads.")
    if len({each["call"] for repeats in measured.values() for each in repeats if "call" in each}) > 1:
        parts.append(
            "The points come from several calls, so ratios include any change in the machine's load."
        )
    parts += dict.fromkeys(f"Measured on: {row['machine']}" for row in rows if "machine" in row)
    return "\n".join([*parts, f"In {out}: {', '.join(written)}"])


def _for_mlflow(config: BenchConfig, point: Point, row: Row, point_key: str) -> dict[str, Any]:
    settings = dotted(without_credentials(asdict(point.config(config))))
    settings = {key: value for key, value in settings.items() if not key.startswith("tracking.")}
    return {
        "key": point_key,
        "name": str(point),
        "state": "failed" if "failure" in row else "finished",
        "settings": settings | {key: value for key, value in row.items() if isinstance(value, str | int)},
        "metrics": {key: value for key, value in row.items() if isinstance(value, float)},
    }


def summarise(measured: dict[Point, list[Measurement]]) -> list[Row]:
    rows = {point: _row(point, repeats) for point, repeats in measured.items()}
    rates = {point: row["tokens_per_second"] for point, row in rows.items() if "failure" not in row}
    for point, rate in rates.items():
        # Speed-up is measured in work and not in tokens, because the vocabulary may grow with the cores.
        peers = [other for other in rates if (other.series, other.name) == (point.series, point.name)]
        first = min(peers, key=lambda other: (other.layout.cores, other.layout.workers))
        if len(peers) > 1:
            growth = (point.vocab_size / first.vocab_size) ** point.growth
            rows[point]["speed_up"] = speed_up = rate * growth / rates[first]
            rows[point]["efficiency"] = speed_up * first.layout.cores / point.layout.cores
        for name, methods in (("vs_one_process", ONE_PROCESS), ("vs_distributed", DISTRIBUTED)):
            others = [
                rates[other] for other in rates if other.method in methods and _comparable(point, other)
            ]
            if others and not point.is_baseline:
                rows[point][name] = rate / max(others)
    return list(rows.values())


def _comparable(point: Point, other: Point) -> bool:
    """Say whether `other` has the same problem and no more cores. A single process may have fewer."""
    problem = ("series", "softmax", "vocab_size", "batch_size")
    same = all(getattr(point, name) == getattr(other, name) for name in problem)
    return same and other.layout.cores <= point.layout.cores


def _row(point: Point, repeats: list[Measurement]) -> Row:
    row: Row = {
        "series": point.series,
        "method": point.name,
        "layout": point.layout.shape,
        "cores": point.layout.cores,
        "vocab_size": point.vocab_size,
        "batch_size": point.batch_size,
    }
    if failures := [each["failure"] for each in repeats if "failure" in each]:
        return row | {"failure": failures[0]}

    def median_of(name: str) -> Any:
        return None if repeats[0][name] is None else median(each[name] for each in repeats)

    rates, rate = [each["tokens_per_second"] for each in repeats], median_of("tokens_per_second")
    step, waiting = median_of("step_seconds"), median_of("waiting_seconds")
    row |= {
        "nodes": repeats[0]["nodes"],
        "tokens_per_second": rate,
        "slowest": min(rates),
        "fastest": max(rates),
        "spread": (max(rates) - min(rates)) / rate if len(rates) > 1 else None,
        "rates": " ".join(f"{each:.0f}" for each in rates),
        "step_ms": 1000 * step,
        "sent_bytes": median_of("sent_bytes"),
        "peak_mib": median_of("peak_bytes") / _MIB,
        "peak_above_idle_mib": (median_of("peak_bytes") - median_of("idle_bytes")) / _MIB,
        "machine": "; ".join(dict.fromkeys(_describe(one) for each in repeats for one in each["machines"])),
    }
    if waiting is not None:
        row |= {"computing_ms": 1000 * (step - waiting), "waiting_ms": 1000 * waiting}
        row["waiting_share"] = waiting / step
    row |= {"limit": median_of("limit"), "share_of_limit": rate / median_of("limit")}
    row |= {"share_of_mm_limit": rate / median_of("mm_limit")}
    return row | {"cpu_ms": 1000 * median_of("cpu_seconds")}


def _describe(machine: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in machine.items())
