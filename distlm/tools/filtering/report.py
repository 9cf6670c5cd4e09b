"""Count what `score --out` reads and keeps, and report it with a histogram of the values that it ranks."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from distlm.tables import Column, as_text
from distlm.tools.filtering.selection import Bounds

_EDGES = {
    "perplexity": np.array([0, *(float(f"{10 ** (step / 10):.2g}") for step in range(3002))]),
    "difference": np.array([-1e300, *np.arange(-400, 401) / 20, 1e300]),
}
"""There are ten bins for each power of ten of a perplexity, and twenty for each bit of a difference."""
_MOST_ROWS = 20
_OUTLYING_SHARE = 0.005
_BAR_WIDTH = 30

Report = dict[str, Any]


@dataclass
class Tally:
    """A tally holds one piece's totals. `kept` and `kept_tokens` have an entry for each part."""

    kept: list[int]
    kept_tokens: list[int]
    records: int = 0
    tokens: int = 0
    warnings: list[str] = field(default_factory=list)
    bins: dict[str, int] = field(default_factory=dict)
    """This counts the records in each bin, whose number is a string because JSON wants that of a key."""

    @classmethod
    def empty(cls, parts: int) -> Self:
        return cls([0] * parts, [0] * parts)

    def count(self, tokens: np.ndarray, bins: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        """Add a batch of records. `parts` has the indices of those that each part keeps."""
        self.records += len(tokens)
        self.tokens += int(tokens.sum())
        for at, kept in enumerate(parts):
            self.kept[at] += len(kept)
            self.kept_tokens[at] += int(tokens[kept].sum())
        for number, records in Counter(bins.tolist()).items():
            self.bins[str(number)] = self.bins.get(str(number), 0) + records


def bins_of(ranked: str, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.searchsorted(_EDGES[ranked], values[~np.isnan(values)], "right") - 1)


def summarise(
    out: str, ranked: str, parts: Sequence[str], bounds: Sequence[Bounds], tallies: Sequence[Tally]
) -> Report:
    """Return the report as `--json` prints it."""
    bins = Counter[int]()
    for tally in tallies:
        bins.update({int(number): records for number, records in tally.bins.items()})
    return {
        "out": out,
        "files": len(tallies) * len(parts),
        "records": sum(each.records for each in tallies),
        "tokens": sum(each.tokens for each in tallies),
        "kept": sum(sum(each.kept) for each in tallies),
        "parts": [
            {
                "name": name or "kept",
                "records": sum(each.kept[at] for each in tallies),
                "tokens": sum(each.kept_tokens[at] for each in tallies),
                f"min_{ranked}": bounds[at].least,
                f"max_{ranked}": bounds[at].most,
            }
            for at, name in enumerate(parts)
        ],
        "histogram": [
            {"from": float(_EDGES[ranked][at]), "below": float(_EDGES[ranked][at + 1]), "records": bins[at]}
            for at in range(min(bins, default=0), max(bins, default=-1) + 1)
        ],
    }


def headline(report: Report) -> str:
    line = "{out}: kept {kept:,} of {records:,} records ({tokens:,} tokens scored), in {files:,} file"
    return line.format_map(report) + "s" * (report["files"] > 1)


def details(report: Report, ranked: str) -> str:
    """Format the parts, whose thresholds have every digit that matters, and then the histogram."""
    columns = [
        Column("name", ""),
        Column("records", "records", ","),
        Column("tokens", "tokens", ","),
        *(Column(f"{end}_{ranked}", f"--{end}-{ranked}", ">") for end in ("min", "max")),
    ]
    return f"{as_text(report['parts'], columns)}\n\n{_histogram(report, ranked)}".rstrip()


def _histogram(report: Report, ranked: str) -> str:
    """Draw the bins in a few equal rows. The first and the last row also take the outliers."""
    if not (bins := report["histogram"]):
        return ""
    below = [0, *itertools.accumulate(each["records"] for each in bins)]
    first, last = (
        bisect.bisect_left(below, share * below[-1]) - 1 for share in (_OUTLYING_SHARE, 1 - _OUTLYING_SHARE)
    )
    step = (last - first) // _MOST_ROWS + 1
    groups = list(itertools.pairwise([0, *range(first + step, last + 1, step), len(bins)]))
    ends = {each["name"]: each[f"max_{ranked}"] for each in report["parts"]}
    tallest, rows = max(below[stop] - below[start] for start, stop in groups), []
    for start, stop in groups:
        low, high, records = bins[start]["from"], bins[stop - 1]["below"], below[stop] - below[start]
        ending = [name for name, end in ends.items() if end is not None and low <= end < high]
        bar = "#" * -(-_BAR_WIDTH * records // tallest) + f" < end of {', '.join(ending)}" * bool(ending)
        rows.append(
            {"from": low, "to": high, "records": records, "share": below[stop] / below[-1], "bar": bar}
        )
    columns = [
        Column("from", ranked, ",.9g"),
        Column("to", "to", ",.9g"),
        Column("records", "records", ","),
        Column("share", "so far", ".1%"),
        Column("bar", ""),
    ]
    return as_text(rows, columns)
