import json
import math
import os
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.data.readers import spans
from distlm.errors import Interrupted
from distlm.scoring.scorer import Scorer
from distlm.store.folder import Folder
from distlm.tools.filtering import files as scored_files
from distlm.tools.filtering import tasks
from distlm.tools.filtering.selection import BUCKETS, Bounds, Selection

from support import distlm, files, made_up_text

LINES = made_up_text(200, seed=7).splitlines()
TEXTS = [*LINES, "", "  ", *LINES[:40], "martian words"]


def corpus(folder, count=5, texts=TEXTS):
    """Deal the texts out to Parquet and JSON Lines files, each with its number as `n`."""
    folder.mkdir(exist_ok=True)
    rows = [{"n": at, "text": text} for at, text in enumerate(texts)]
    for at in range(count):
        if at % 2:
            pq.write_table(pa.Table.from_pylist(rows[at::count]), folder / f"{at}.parquet", row_group_size=9)
        else:
            (folder / f"{at}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows[at::count]))
    return folder


def rows_in(folder):
    rows = [row for path in folder.glob("*.parquet") for row in pq.read_table(path).to_pylist()]
    rows += [json.loads(line) for path in folder.glob("*.jsonl") for line in path.read_text().splitlines()]
    return sorted(rows, key=lambda row: row["n"])


def outputs(folder):
    return {path: content for path, content in files(folder).items() if path.parts[0] != ".scored"}


def by_sorting(values, shares):
    """Return the indices in each part, found by a plain sort."""
    ranked = sorted(values.values())
    ends = [0, *(ranked[math.ceil(share * len(ranked)) - 1] for share in shares), math.inf]
    return [
        [at for at in values if ends[part] < values[at] <= ends[part + 1]] for part in range(len(ends) - 1)
    ]


@pytest.fixture
def score(models):
    return lambda source, out, *options: distlm(
        "score", models["ngram"], source, "--out", out, "workers=1", *options
    )


@pytest.fixture
def scored_texts(monkeypatch):
    """This collects every text that the model is given."""
    seen, of_rows = [], Scorer.of_rows

    def recorded(scorer, texts, *rest):
        seen.extend(texts.to_pylist())
        return of_rows(scorer, texts, *rest)

    monkeypatch.setattr(Scorer, "of_rows", recorded)
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_thresholds_cut_where_a_sort_does(seed):
    draw = np.random.RandomState(seed)
    spread = 10 ** draw.uniform(0, 300, 50)
    close = 123.4 + np.arange(50) * draw.choice([np.spacing(123.4), 1e-9, 1e-3])
    values = draw.choice([*spread[: draw.randint(50)], *close, np.nan], draw.randint(1, 300))
    values[0] = 123.4
    shares = sorted(Fraction(int(each), 20) for each in draw.randint(1, 21, draw.randint(1, 3)))
    bounds = [Bounds(), Bounds(123.4, None), Bounds(None, 123.4), Bounds(2, 1e100)][seed % 4]
    sources = [
        lambda part=part: np.array_split(part, 3) for part in np.array_split(values, draw.randint(1, 6))
    ]

    found = Selection(bounds, tuple(shares)).bounds_of_parts(sources)
    within = {
        at: each for at, each in enumerate(values) if (bounds.least or 0) <= each <= (bounds.most or 1e301)
    }
    expected = by_sorting(within, shares)[: 1 if len(shares) == 1 else 3]
    assert [np.flatnonzero(each.contains(values)).tolist() for each in found] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "span_bytes", "bundle_bytes"), [(1, 2**24, 0), (2, 900, 3000), (30, 2**24, 9000)]
)
def test_a_share_is_that_of_a_sort_however_the_corpus_is_divided(
    score, scored_texts, tmp_path, monkeypatch, count, span_bytes, bundle_bytes
):
    score(corpus(tmp_path / "whole", 1), tmp_path / "all").ok()
    everything = rows_in(tmp_path / "all")
    values = {row["n"]: row["perplexity"] for row in everything if row["perplexity"]}
    monkeypatch.setattr(scored_files, "SPAN_BYTES", span_bytes)
    monkeypatch.setattr(tasks, "BUNDLE_BYTES", bundle_bytes)
    monkeypatch.setattr(spans, "BATCH_BYTES", 700)
    source = corpus(tmp_path / "in", count)
    scored_texts.clear()

    report = score(source, tmp_path / "kept", "--keep", "30%", "--json").json()
    assert sorted(scored_texts) == sorted(TEXTS)
    kept = [everything[at] for at in by_sorting(values, [Fraction(3, 10)])[0]]
    assert rows_in(tmp_path / "kept") == kept
    (part,) = report["parts"]
    assert (report["records"], report["kept"], part["records"]) == (len(TEXTS), len(kept), len(kept))
    assert part["tokens"] == sum(row["tokens"] for row in kept)
    assert sum(each["records"] for each in report["histogram"]) == len(values)
    for each in report["histogram"]:
        assert each["records"] == sum(each["from"] <= value < each["below"] for value in values.values())

    score(source, tmp_path / "cut", "--buckets", "1,2,4").ok()
    assert [[row["n"] for row in rows_in(tmp_path / "cut" / name)] for name in BUCKETS] == by_sorting(
        values, [Fraction(1, 7), Fraction(3, 7)]
    )


def test_the_printed_thresholds_give_the_same_files(score, tmp_path):
    source = corpus(tmp_path / "in")
    lines = score(source, tmp_path / "cut", "--buckets", "1,1,1").lines()
    head, middle, tail = (line.split()[3:] for line in lines[3:6])
    for name, options in {
        "head": ["--max-perplexity", *head],
        "middle": ["--min-perplexity", middle[0], "--max-perplexity", middle[1]],
        "tail": ["--min-perplexity", *tail],
    }.items():
        score(source, tmp_path / name, *options).ok()
        assert outputs(tmp_path / name) == files(tmp_path / "cut" / name)
    histogram = lines[8:]
    assert sum(int(line.split()[2]) for line in histogram) == len(TEXTS) - 2
    assert [sum(name in line for line in histogram) for name in BUCKETS] == [1, 1, 0]


@pytest.mark.slow
def test_only_new_records_are_scored_when_the_inputs_or_the_share_change(score, scored_texts, tmp_path):
    source, out = corpus(tmp_path / "in"), tmp_path / "out"
    score(source, out, "--keep", 0.5).ok()
    times = {path: (out / path).stat().st_mtime_ns for path in outputs(out)}
    score(source, out, "--keep", 0.5).ok()
    assert times == {path: (out / path).stat().st_mtime_ns for path in outputs(out)}

    (source / "2.jsonl").rename(tmp_path / "aside")
    corpus(tmp_path / "other", 1, ["martian"] * 90).joinpath("0.jsonl").rename(source / "2.jsonl")
    for step, (share, new) in enumerate([(0.5, 90), (0.2, 0), (0.2, len(TEXTS[2::5]))]):
        if step == 2:  # The old file comes back with its old time.
            (tmp_path / "aside").rename(source / "2.jsonl")
        scored_texts.clear()
        score(source, out, "--keep", share).ok()
        assert len(scored_texts) == new
        score(source, tmp_path / f"fresh{step}", "--keep", share).ok()
        assert outputs(out) == outputs(tmp_path / f"fresh{step}")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--buckets", "1,1,1"]])
@pytest.mark.parametrize("seed", range(4))
def test_an_interrupted_call_goes_on(score, scored_texts, tmp_path, monkeypatch, options, seed):
    monkeypatch.setattr(tasks, "BUNDLE_BYTES", 6000)
    source, out, put_chunks, stored = corpus(tmp_path / "in", 12), tmp_path / "out", Folder.put_chunks, []
    limit = math.inf

    def failing(folder, name, chunks):
        stored.append(name)
        if len(stored) > limit:
            raise Interrupted("stopped")
        put_chunks(folder, name, chunks)

    monkeypatch.setattr(Folder, "put_chunks", lambda *arguments, durable=True: failing(*arguments))
    score(source, tmp_path / "unbroken", *options).ok()
    expected, limit = outputs(tmp_path / "unbroken"), len(stored) * (2 * seed + 1) // 8
    stored.clear()
    scored_texts.clear()
    assert score(source, out, *options).code
    assert outputs(out).items() <= expected.items()
    limit = math.inf
    score(source, out, *options).ok()
    assert outputs(out) == expected
    assert len(scored_texts) < 1.4 * len(TEXTS)  # At most one bundle is scored again.


def test_outputs_under_old_thresholds_do_not_outlive_an_interruption(score, tmp_path, monkeypatch):
    source, out = corpus(tmp_path / "in"), tmp_path / "out"
    score(source, out, "--keep", 0.9).ok()

    def interrupted(_):
        raise Interrupted("stopped")

    monkeypatch.setattr(tasks.WriteTask, "__call__", interrupted)
    assert score(source, out, "--keep", 0.1).code
    assert not outputs(out)


def test_a_call_stops_once_one_with_other_options_has_taken_the_folder(score, tmp_path, monkeypatch):
    source, out, rank = corpus(tmp_path / "in"), tmp_path / "out", Selection.bounds_of_parts

    def overtaken(selection, sources):
        bounds = rank(selection, sources)
        score(source / "0.jsonl", out, "--prefix", "lm_").ok()
        return bounds

    monkeypatch.setattr(Selection, "bounds_of_parts", overtaken)
    score(source, out, "--keep", 0.5).refused("another command has begun")


@pytest.mark.parametrize("lines", [1, 500])
def test_an_input_that_changes_between_the_passes_is_noticed(score, tmp_path, monkeypatch, lines):
    source, out, rank = corpus(tmp_path / "in"), tmp_path / "out", Selection.bounds_of_parts

    def meddling(selection, sources):
        (source / "0.jsonl").write_text('{"n": -1, "text": "w1"}\n' * lines)
        return rank(selection, sources)

    with monkeypatch.context() as patch:
        patch.setattr(Selection, "bounds_of_parts", meddling)
        score(source, out, "--keep", 1).refused("0.jsonl has changed")
    assert not outputs(out)
    score(source, out, "--keep", 1).ok()
    assert [row["n"] for row in rows_in(out)].count(-1) == lines


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--keep", 0.5], ["--buckets", "1,1,1"]])
@pytest.mark.parametrize("seed", range(2))
def test_after_any_change_to_the_inputs_the_folder_is_as_a_new_one(score, tmp_path, options, seed):
    source, out, draw = corpus(tmp_path / "in", 8), tmp_path / "out", np.random.RandomState(seed)
    score(source, out, *options).ok()
    for step, change in enumerate(draw.permutation(["edit", "add", *["withdraw"] * bool(options)])):
        file = draw.choice(sorted(source.glob("[0-9].jsonl")))
        if change == "withdraw":
            file.unlink()
        elif change == "add":
            (source / "new.txt").write_text("w1 w2\nmartian\n")
        else:  # The size and the time stay the same, as they may under cp -p.
            before = file.stat()
            file.write_text(file.read_text().replace("w1", "w2"))
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert ("withdrawn" in score(source, out, *options).ok().err) == (change == "withdraw")
        score(source, tmp_path / str(step), *options).ok()
        assert outputs(out) == outputs(tmp_path / str(step))


def test_an_input_with_only_a_new_time_is_not_scored_again(score, scored_texts, tmp_path):
    score(source := corpus(tmp_path / "in"), tmp_path / "out").ok()
    os.utime(source / "0.jsonl", (1, 1))
    scored_texts.clear()
    score(source, tmp_path / "out").ok()
    assert not scored_texts


def test_without_a_share_an_output_outlives_its_input(score, tmp_path):
    score(source := corpus(tmp_path / "in"), tmp_path / "out").ok()
    before = outputs(tmp_path / "out")
    (source / "0.jsonl").unlink()
    assert "other inputs" in score(source, tmp_path / "out").ok().err
    assert outputs(tmp_path / "out") == before


def test_calls_for_separate_inputs_lose_no_output(score, tmp_path):
    first, second = (corpus(tmp_path / "in") / name for name in ("0.jsonl", "2.jsonl"))
    score(first, tmp_path / "all").ok()
    score(first, tmp_path / "share", "--keep", 0.5).ok()
    before = files(tmp_path / "share")
    first.unlink()
    for _ in range(2):
        score(second, tmp_path / "all").ok()
    assert sorted(map(str, outputs(tmp_path / "all"))) == ["0.jsonl", "2.jsonl"]
    score(second, tmp_path / "share", "--keep", 0.5).refused("0.jsonl", "name that input too")
    assert files(tmp_path / "share") == before
    (tmp_path / "share/0.jsonl").unlink()
    score(second, tmp_path / "share", "--keep", 0.5).ok()


def test_a_share_drops_an_input_that_is_no_longer_named(score, tmp_path):
    score(source := corpus(tmp_path / "in"), tmp_path / "out", "--keep", 0.5).ok()
    for out in ("out", "fresh"):
        score(source / "*.jsonl", tmp_path / out, "--keep", 0.5).ok()
    assert outputs(tmp_path / "out") == outputs(tmp_path / "fresh")


def test_an_output_that_the_user_has_replaced_is_neither_replaced_nor_deleted(score, tmp_path):
    score(source := corpus(tmp_path / "in"), out := tmp_path / "out", "--keep", 0.5).ok()
    (out / "0.jsonl").write_text("mine")
    before = files(out)
    score(source, out, "--keep", 0.2).refused("0.jsonl exists")
    assert files(out) == before
    (source / "0.jsonl").unlink()
    score(source, out, "--keep", 0.2).refused("0.jsonl", "delete its output")
    assert files(out) == before


def test_blank_and_bad_records_have_no_rank(score, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/empty.txt").write_text("")
    (tmp_path / "in/blank.txt").write_text("\n\n")
    assert "kept 0 of 2" in score(tmp_path / "in", tmp_path / "none", "--buckets", "1,1,1").ok().out
    (tmp_path / "in/bad.jsonl").write_text("{broken\n" * 9)
    (tmp_path / "in/odd.txt").write_text("martian\nw1 martian w9\n")
    for settings, kept in (([], 2), (["keep_blank=true"], 3)):
        result = score(tmp_path / "in", tmp_path / str(kept), "--keep", 0.75, "skip_bad=true", *settings)
        assert f"kept {kept} of 13" in result.ok().out
        assert "skipped 9" in result.err


def test_mistakes_get_one_line_and_lose_nothing(models, score, tmp_path):
    source, out = corpus(tmp_path / "in"), tmp_path / "out"
    score(source, out).ok()
    (tmp_path / "mine/tail").mkdir(parents=True)
    (tmp_path / "mine/tail/0.jsonl").write_text("mine")
    before = files(tmp_path)
    for share in ("0", "30", "-0.1", "nan", "1/0", "most", ""):
        score(source, out, "--keep", share).refused(f"--keep {share}", "30%")
    for sizes in ("3", "1,1", "1,0,1", "a,b,c"):
        score(source, out, "--buckets", sizes).refused(sizes, "1,1,1")
    score(source, out, "--keep", 0.5, "--buckets", "1,1,1").refused("one of them")
    distlm("score", models["ngram"], source, "--keep", 0.5).refused("--out")
    score(source, out, "--keep", 0.5).refused("another --keep")
    score(source, tmp_path / "mine", "--buckets", "1,1,1").refused("tail/0.jsonl exists")
    assert files(tmp_path) == before


@pytest.mark.cluster
def test_ray_tasks_write_what_one_process_does(models, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "BUNDLE_BYTES", 6000)
    command = ["score", models["mixture"], corpus(tmp_path / "in", 12), "--buckets", "1,1,1"]
    for workers in (1, 2):
        distlm(*command, "--out", tmp_path / str(workers), f"workers={workers}").ok()
    assert files(tmp_path / "1") == files(tmp_path / "2")
