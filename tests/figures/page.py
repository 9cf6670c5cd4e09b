"""A figure is a function that returns rows. Its table in docs/performance.md is all that is kept of it.

A comment above each table holds a key of what it measured. A figure whose key still holds is skipped, so
`make figures` resumes. ONLY names figures to measure whatever their keys, and skips the rest.
"""

import datetime
import functools
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from distlm.config.schema import TrainConfig
from distlm.data.dataset import fingerprint
from distlm.data.synthetic import counts_like
from distlm.parallel.layout import Hardware
from distlm.planning.recipe import choose
from distlm.studies.probe import machine
from distlm.tables import dotted

from support import ROOT, distlm, made_up_text, rows

PAGE = ROOT / "docs/performance.md"
UNTRACKED = "tracking.enabled=false"
ONE_CORE = ["parallel.vocab=1", "parallel.data=1", "parallel.threads=1", UNTRACKED]
TABLE = r"(?s)<!-- figure ({}) (\w+) -->\n.*?<!-- end -->"


def figure(long=False):
    """A long figure is measured again only when training has changed, and any other when the source has."""

    def decorate(measure):
        name = measure.__name__.removeprefix("test_")

        @functools.wraps(measure)
        def test(**fixtures):
            if (only := os.environ.get("ONLY", "").split()) and name not in only:
                pytest.skip("is not in ONLY")
            key = training_key() if long else source_key()
            if not only and re.search(TABLE.format(name), PAGE.read_text())[2] == key:
                pytest.skip("is up to date")
            write(name, key, list(measure(**fixtures)))

        return test

    return decorate


def write(name, key, table):
    titles = list(dict.fromkeys(title for row in table for title in row))
    cells = [titles, ["---"] * len(titles), *([str(row.get(title, "")) for title in titles] for row in table)]
    about = "{cores} cores of an {processor} ({vector_unit})".format_map(machine("cpu"))
    lines = [f"<!-- figure {name} {key} -->", *(f"| {' | '.join(row)} |" for row in cells)]
    text = "\n".join([*lines, "", f"Run on {datetime.date.today()}, with {about}.", "<!-- end -->"])
    PAGE.write_text(re.sub(TABLE.format(name), lambda _: text, PAGE.read_text()))
    print(f"\n{text}")


@functools.cache
def source_key():
    files = [*sorted(ROOT.glob("distlm/**/*.py")), *sorted(ROOT.glob("conf/**/*.yaml"))]
    return fingerprint([file.read_text() for file in files])


@functools.cache
def training_key():
    """Training has changed if a recipe's settings have, or the losses of two short runs."""

    found = [dotted(yaml.safe_load(file.read_text())) for file in sorted(ROOT.glob("conf/recipe/*.yaml"))]
    for tokens in (10**6, 5 * 10**7, 25 * 10**7):
        choices = choose(TrainConfig(), set(), counts_like(tokens, 20_000), Hardware(1, 1), False)
        found.append([choice[:2] for choice in choices])
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text")).write_text(made_up_text(3000, words=3000))
        distlm("prepare", text, "--out", data := Path(scratch, "data"), "tokenizer=whitespace").ok()
        for recipe in ("auto", "brown_mlp9"):
            brief = [f"recipe={recipe}", "softmax=sampled", "train.max_steps=40", "train.log_every=40"]
            distlm("train", data, "--run", run := Path(scratch, recipe), *brief, *ONE_CORE).ok()
            found.append(f"{rows(run, 'loss')[-1][1]:.3f}")
    return fingerprint(found)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(works, rounds):
    """Time each work in turn, so that all meet the same noise, and return their median seconds."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in works}


def rate(number):
    return f"{float(f'{float(number):.3g}'):,.0f}"
