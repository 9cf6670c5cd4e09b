"""This module compares runs by the settings in which they differ, with their results averaged over seeds."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from distlm.data.dataset import Dataset
from distlm.errors import UserError
from distlm.scoring.evaluation import text_of
from distlm.store.folder import Folder
from distlm.store.results import LEDGER, ResultFolder, adopt
from distlm.store.run_folder import REPORT
from distlm.studies.entries import FIGURES, HELD_OUT, ModelEntry, RunEntry, find_entries, scored_tokens
from distlm.studies.plots import REPORT_PLOTS, files_of, plot_report
from distlm.studies.scaling_law import Study, study
from distlm.tables import Column, Row, as_csv

_TABLES = "report.csv", REPORT
_TABLE_START = re.compile(rb'data,|\[\s*{\s*"data":')
_LONGEST_LABEL, _MOST_KEYS = 60, 5
_RESULTS = [
    Column("runs", "runs", "d"),
    Column("state", "state"),
    Column("parameters", "parameters", ",.0f"),
    Column("tokens", "tokens", ",.0f"),
    Column("operations", "operations", ".2e"),
    Column("core_hours", "core-hours", ".3g"),
    Column("vocab_size", "V", ",d"),
    Column("valid_bits_per_byte", "valid bits/byte", ".3f"),
    Column("valid_perplexity", "valid perplexity", ".2f"),
    Column("valid_perplexity_std", "sd", ".2f"),
    Column("valid_perplexity_alone", "alone", ".2f"),
    Column("test_bits_per_byte", "test bits/byte", ".3f"),
    Column("test_perplexity", "test perplexity", ".2f"),
    Column("test_perplexity_alone", "alone", ".2f"),
    Column("tokens_per_second", "tokens/s", ",.0f"),
    Column("train_seconds", "train seconds", ",.0f"),
]


class Curve(NamedTuple):
    label: str
    tokens: list[float]
    seconds: list[float]
    perplexities: list[float]
    kind: str
    """This names the vocabulary and the context. Perplexities of one kind can be compared."""
    first: RunEntry
    """The training loss is that of the first seed."""


class Comparison(NamedTuple):
    """Ranks runs and models that share held-out text, best first."""

    title: str
    keys: list[str]
    rows: list[Row]
    curves: list[Curve]
    notes: list[str]
    study: Study | None
    measure: str
    """The rows are ranked by this key."""
    shown: list[str]
    """These varied keys tell the runs apart. A recipe derived the rest from them."""

    @property
    def columns(self) -> list[Column]:
        """Show the settings that differ if they are few, and otherwise the names."""
        hidden = set() if self.measure == "valid_bits_per_byte" else {"vocab_size"}
        if not any(row["cross_records"] for row in self.rows):
            hidden |= {f"{split}_perplexity_alone" for split in HELD_OUT}
        results = [column for column in _RESULTS if column.key not in hidden]
        if 0 < len(self.shown) <= _MOST_KEYS:
            return [Column("model", "model"), *(Column(key, key) for key in self.shown), *results]
        return [Column("folders", "name"), *results]

    def as_json(self) -> dict[str, Any]:
        rows = [{key: None if value == "null" else value for key, value in row.items()} for row in self.rows]
        law = self.study and self.study.as_json() | {"vocab_size": self.study.points[0]["vocab_size"]}
        return {
            "data": self.title,
            "varied": self.keys,
            "ranked_by": self.measure,
            "rows": rows,
            "notes": self.notes,
            "scaling_law": law,
        }


class Report(NamedTuple):
    comparisons: list[Comparison]
    folder: Folder
    files: list[str]


def report_folder(folder: Folder, option: str = "--out") -> ResultFolder:
    """Open a folder for a report. It is refused if a report could replace one of the user's files."""
    names = [*_TABLES, *files_of(REPORT_PLOTS)]
    if not folder.exists(LEDGER) and _holds_a_sweeps_report(folder):
        adopt(folder, names)
    return ResultFolder(folder, names, option)


def _holds_a_sweeps_report(folder: Folder) -> bool:
    """A stored sweep must resume, even if its report is from a release that kept no ledger."""
    tables = [folder.get(name) for name in _TABLES if folder.is_file(name)]
    return bool(tables) and all(map(_TABLE_START.match, tables)) and folder.kind() == "sweep"


def write_report(
    places: Sequence[Folder], out: ResultFolder, data: Dataset | None = None, budget: float | None = None
) -> Report:
    comparisons = compare(places, data, budget)
    rows = [{"data": comparison.title, **row} for comparison in comparisons for row in comparison.rows]
    out.put("report.csv", as_csv(rows))
    out.put_json(REPORT, [comparison.as_json() for comparison in comparisons])
    return Report(comparisons, out, [*_TABLES, *plot_report(comparisons, out)])


def compare(
    places: Sequence[Folder], data: Dataset | None = None, budget: float | None = None
) -> list[Comparison]:
    """Make a comparison for each held-out text. A stored model joins all those that have its vocabulary."""
    runs, models = find_entries(places, data)
    texts = {run.task: run.data for run in runs if run.data}
    if data and any(model.fits(data) for model in models):
        texts[data.held_out_fingerprint] = data
    if data and data.held_out_fingerprint not in texts:
        raise UserError(f"nothing here has the vocabulary and the held-out text of {data}; drop --data")
    for model in models:
        if not any(map(model.fits, texts.values())):
            raise UserError(
                f"there is no text to score {model.name} on; give --data DATA with its vocabulary"
            )
    alike: dict[Any, dict[str, Dataset | None]] = defaultdict(dict)
    for task in [*(run.task for run in runs), *texts]:
        alike[_held_out_text(texts.get(task)) or task][task] = texts.get(task)
    return [
        _comparison(tasks, [run for run in runs if run.task in tasks], models, budget)
        for tasks in alike.values()
    ]


def _held_out_text(data: Dataset | None) -> tuple[str | None, ...] | None:
    """Return what data must share for bits per byte to compare. A folded text is an easier one."""
    if data and all(texts := [text_of(data, split) for split in HELD_OUT]):
        return (*texts, data.vocabulary().tokenizer.folds)
    return None


def _comparison(
    tasks: dict[str, Dataset | None], runs: list[RunEntry], models: list[ModelEntry], budget: float | None
) -> Comparison:
    """Compare on one held-out text. `tasks` has its data under each vocabulary, where that was found."""
    if len({run.data_fingerprint for run in runs}) > 1:
        for run in runs:
            run.settings = {"corpus": run.data_name, "corpus_tokens": run.corpus_tokens, **run.settings}
    every_key = dict.fromkeys(key for run in runs for key in run.settings)
    keys = [key for key in every_key if len({run.settings.get(key) for run in runs}) > 1]
    shown = [key for key in keys if not all(key in run.chosen for run in runs)] or keys
    # A run that stopped short is not averaged with the seeds that finished.
    groups: dict[tuple[Any, ...], list[RunEntry]] = defaultdict(list)
    for run in runs:
        groups[run.state, run.data_fingerprint, *(run.settings.get(key) for key in keys)].append(run)
    ranked = [(_row(group, keys, tasks[group[0].task]), group) for group in groups.values()]
    texts = sorted(filter(None, tasks.values()), key=lambda data: -data.vocab_size)
    for model in models:  # An ARPA file fits every vocabulary, and gets the largest.
        if data := next(filter(model.fits, texts), None):
            ranked.append((model.row(data), []))

    measure, notes = "valid_perplexity", _notes(texts)
    if len(tasks) > 1:
        measure = "valid_bits_per_byte"
        notes.append("The vocabularies differ, so the ranking is by bits per byte, with each record alone.")
    elif len({row["cross_records"] for row, _ in ranked}) > 1:
        measure = "valid_perplexity_alone"
        notes.append("Only some contexts cross records, so the ranking is with each record alone.")
    if len(shown) > _MOST_KEYS:
        notes.append(f"The runs differ in {len(keys)} settings, which report.csv lists.")
    ranked.sort(key=lambda pair: pair[0].get(measure, math.inf))
    rows = [row for row, _ in ranked]
    curves = [curve for row, group in ranked if group and (curve := _curve(group, row, shown))]

    names = list({run.data_fingerprint: run.data_name for run in runs}.values()) or [str(texts[0])]
    name = names[0] if len(names) == 1 else f"the held-out text of {names[0]}"
    title = f"{name} ({next(iter(tasks))[:6]})" + (
        f", V={rows[0]['vocab_size']:,}" if len(tasks) == 1 else ""
    )
    kinds: dict[tuple[str, bool], list[Row]] = defaultdict(list)
    for row, group in ranked:
        if group:
            kinds[group[0].task, group[0].crosses].append(row)
    runs_of = {row["folders"]: group[0] for row, group in ranked if group}
    # An epoch of weighted data already repeats some of it.
    corpus = min(
        ((run.corpus_tokens or 0) * (run.settings["train.weights"] == "[]") for run in runs), default=0
    )
    comparable = max(kinds.values(), key=len, default=[])
    law = study(comparable, lambda row: runs_of[row["folders"]].overrides(), corpus, budget)
    return Comparison(title, keys, rows, curves, notes, law, measure, shown)


def _notes(texts: list[Dataset]) -> list[str]:
    if not texts:
        return [
            "The data was not found, so these are the validations that the runs logged, "
            "whose samples may differ. Give --data DATA to score them alike."
        ]
    return [
        f"The {split} figures at V={data.vocab_size:,} are from the same {scored:,} "
        f"of {data.tokens(split):,} tokens."
        for data, split in itertools.product(texts, HELD_OUT)
        if (scored := scored_tokens(data, split)) < data.tokens(split)
    ]


def _row(seeds: list[RunEntry], keys: list[str], data: Dataset | None) -> Row:
    row: Row = {key: seeds[0].settings.get(key) for key in keys}
    row = {key: "null" if value is None else value for key, value in row.items()}
    row |= {"runs": len(seeds), "state": seeds[0].state}
    row |= {"vocab_size": seeds[0].vocab_size, "cross_records": seeds[0].crosses}
    found = [run.figures(data) for run in seeds]
    for key in map("_".join, itertools.product(HELD_OUT, FIGURES)):
        if values := [figures[key] for figures in found if key in figures]:
            row[key] = fmean(values)
            if key == "valid_perplexity":
                row["valid_perplexity_std"] = stdev(values) if values[1:] else None
    if timed := [run for run in seeds if run.seconds]:
        row["tokens_per_second"] = fmean(run.tokens / run.seconds for run in timed)
        row["train_seconds"] = fmean(run.seconds for run in timed)
        row["tokens"] = round(fmean(run.tokens for run in timed))
        row["core_hours"] = fmean(run.core_seconds for run in timed) / 3600
        if sizes := list(filter(None, (run.size() for run in timed))):
            row |= sizes[0] | {"operations": fmean(each["operations"] for each in sizes)}
    return row | {"folders": " ".join(run.name for run in seeds)}


def _curve(seeds: list[RunEntry], row: Row, keys: list[str]) -> Curve | None:
    """Average the learning curves of the seeds, at the steps where all of them were validated."""
    steps = sorted(set.intersection(*(set(run.scores) for run in seeds)))
    label = ", ".join(f"{key}={row[key]}" for key in keys)
    label = label if 0 < len(label) <= _LONGEST_LABEL else seeds[0].name[-_LONGEST_LABEL:]
    label += "" if row["state"] == "finished" else f" ({row['state']})"
    tokens = [fmean(run.reached(step, 1) for run in seeds) for step in steps]
    seconds = [fmean(run.reached(step, 2) for run in seeds) for step in steps]
    perplexities = [fmean(run.scores[step] for run in seeds) for step in steps]
    kind = f"V={row['vocab_size']:,} ({seeds[0].task[:6]})" + (", across records" if seeds[0].crosses else "")
    return Curve(label, tokens, seconds, perplexities, kind, seeds[0]) if steps else None
