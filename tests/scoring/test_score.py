import csv
import gzip
import io
import json
import math
import statistics
import subprocess
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distlm as package
from distlm.data import tokenizers
from distlm.tools.filtering import files as scored_files

from support import DISTLM, distlm, files, made_up_text, train

LINES = made_up_text(60, seed=5).splitlines()
TEXTS = [LINES[0], "", None, "  ", "007", "w1 martian", *LINES[1:]]
BLANK = {"log10_prob": 0, "perplexity": None, "tokens": 0, "oov": 0, "bits_per_byte": None}


def written(path, texts=TEXTS):
    rows = [{"n": str(at), "text": text} for at, text in enumerate(texts)]
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
        return path
    content = io.StringIO()
    if ".csv" in path.suffixes:
        csv.writer(content).writerows([["n", "text"], *(row.values() for row in rows)])
    else:
        content.writelines(
            f"{json.dumps(row) if '.jsonl' in path.suffixes else row['text'] or ''}\n" for row in rows
        )
    path.write_bytes(
        (gzip.compress if path.suffix == ".gz" else bytes)(content.getvalue().encode("utf-8-sig"))
    )
    return path


def rows_in(*paths):
    def read(path):
        if path.suffix == ".parquet":
            return pq.read_table(path).to_pylist()
        return map(
            json.loads, (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).splitlines()
        )

    return [row for path in paths for row in read(path)]


@pytest.mark.slow
def test_scores_are_the_python_calls_and_add_up_to_eval(any_model, tmp_path):
    file, model = written(tmp_path / "a.jsonl"), package.load(any_model)
    for text, found in zip(TEXTS, distlm("score", any_model, file).json_lines(), strict=True):
        words = (text or "").split()
        spelling = sum(len(word) + 1 for word in words if word not in model) * math.log2(257)
        bits = spelling - model.score(text or "") * math.log2(10)
        assert found == (
            {
                "log10_prob": pytest.approx(model.score(text)),
                "perplexity": pytest.approx(model.perplexity(text)),
                "tokens": len(words) + 1,
                "oov": sum(word not in model for word in words),
                "bits_per_byte": pytest.approx(bits / (len(text) + 1)),
            }
            if words
            else BLANK
        )


@pytest.mark.parametrize("settings", [[], ["split_lines=true"]])
def test_without_sharing_score_and_eval_agree(any_model, settings, tmp_path):
    file = written(tmp_path / "a.jsonl", [*TEXTS, "w1 w2\n\nw3\r\nw1", "\n"])
    found = distlm("score", any_model, file, "--no-share-unknown", *settings).json_lines()
    total, tokens, oov = (sum(row[key] for row in found) for key in ("log10_prob", "tokens", "oov"))
    expected = distlm("eval", any_model, file, "--json", *settings).json()
    assert (10 ** (-total / tokens), tokens, oov) == pytest.approx(
        [expected[key] for key in ("perplexity", "tokens", "oov")]
    )
    assert len(found) == len(TEXTS) + 2
    sizes = [len(text) + 1 for text in TEXTS if text and text.strip()] + [12 if settings else 14]
    rates = [row["bits_per_byte"] for row in found if row["tokens"]]
    assert statistics.fmean(rates, sizes) == pytest.approx(expected["bits_per_byte"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("a.txt", "a.txt.jsonl"),
        ("a.jsonl.gz", "a.jsonl.gz"),
        ("a.csv", "a.csv.jsonl"),
        ("a.parquet", "a.parquet"),
    ],
)
def test_every_format_gives_the_same_results_and_keeps_its_columns(models, tmp_path, name, output):
    model, file = models["ngram"], written(tmp_path / name)
    expected = distlm("score", model, written(tmp_path / "clean.txt")).json_lines()
    assert distlm("score", model, file).json_lines() == expected
    distlm("score", model, file, "--out", tmp_path / "out").ok()
    found = rows_in(tmp_path / "out" / output)
    assert [{key: row[key] for key in BLANK} for row in found] == expected
    assert [(row["text"] or "").strip() for row in found] == [(text or "").strip() for text in TEXTS]
    assert name == "a.txt" or [row["n"] for row in found] == list(map(str, range(len(TEXTS))))

    distlm(
        "score", model, file, "--out", tmp_path / "some", "--min-perplexity", 10, "--max-perplexity", 30
    ).ok()
    within = [row for row in found if 10 <= (row["perplexity"] or 0) <= 30]
    assert rows_in(tmp_path / "some" / output) == within
    assert 0 < len(within) < len(LINES)
    distlm("prepare", tmp_path / "some", "--out", tmp_path / "data").ok()
    distlm("score", model, file, "--out", tmp_path / "none", "--max-perplexity", 1).ok()
    assert rows_in(tmp_path / "none" / output) == []


def test_the_table_of_common_words_spells_unknown_words_as_the_tokenizer_does(models, tmp_path, monkeypatch):
    file = written(tmp_path / "a.txt", [*TEXTS, "<unk> w1 </s> ξένος,w2 <s> w3", "w1\tgull <unk>"])
    expected = distlm("score", models["ngram"], file).json_lines()
    monkeypatch.setattr("distlm.scoring.scorer._TABLE_BYTES", range(2**20))
    monkeypatch.setattr("distlm.scoring.scorer.CHUNK_EXAMPLES", 40)
    assert distlm("score", models["ngram"], file).json_lines() == expected


def test_a_json_row_keeps_its_spelling_and_a_bad_one_keeps_its_place(models, tmp_path):
    lines = [
        '{"x": 1.10, "text": "w1", "big": 12345678901234567890123} ',
        "{ }",
        "{broken",
        "",
        '{"text": "w2"}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    command = ["score", models["ngram"], tmp_path / "a.jsonl"]
    distlm(*command, "--out", tmp_path / "out").refused("line 3", "skip_bad")
    assert not list((tmp_path / "out").glob("a*"))
    result = distlm(*command, "skip_bad=true")
    assert [row["tokens"] for row in result.json_lines()] == [2, 0, 0, 2]
    assert "skipped 2" in result.err
    assert "kept 3 of 4" in distlm(*command, "--out", tmp_path / "out", "skip_bad=true").ok().out
    assert (tmp_path / "out/a.jsonl").read_text().startswith(lines[0][:-2] + ', "log10_prob"')
    assert rows_in(tmp_path / "out/a.jsonl")[1] == BLANK


def test_a_score_does_not_depend_on_its_neighbours(unbroken, tmp_path):
    lines = made_up_text(4000, seed=2).splitlines()
    order = np.random.RandomState(0).permutation(len(lines))[:1234]
    whole, some = (
        [row["log10_prob"] for row in distlm("score", unbroken, written(tmp_path / "a", texts)).json_lines()]
        for texts in (lines, [lines[at] for at in order])
    )
    assert some == pytest.approx([whole[at] for at in order], rel=1e-6)


@pytest.mark.slow
def test_a_long_record_takes_a_few_numbers_a_token(models, monkeypatch):
    model, line = package.load(models["ngram"]), " ".join(LINES)
    once, twice = model.score(line), model.score(f"{line} {line}")
    monkeypatch.setattr(tokenizers, "_PIECE_BYTES", 50_000)
    tracemalloc.start()
    found = model.score(f"{line} " * 2000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx(once + 1999 * (twice - once))
    assert peak < 50 * 2000 * len(line.split())


@pytest.mark.slow
def test_a_rerun_scores_only_what_is_new_changed_or_missing(models, tmp_path, monkeypatch):
    monkeypatch.setattr(scored_files, "SPAN_BYTES", 1000)
    text, out = tmp_path / "text", tmp_path / "text/scored"
    command = ["score", models["ngram"], text, "--out", out, "workers=1"]
    for name in ("en/a.txt", "de/a.txt", "b.parquet", "c.jsonl.gz"):
        written(text / name)
    distlm(*command).ok()
    expected = [row["tokens"] for row in rows_in(out / "c.jsonl.gz")]
    for pattern in ("en/a.txt-*.jsonl", "b-*.parquet"):
        assert len(parts := sorted(out.glob(pattern))) > 1
        assert [row["tokens"] for row in rows_in(*parts)] == expected

    before = {path: path.stat().st_mtime_ns for path in out.rglob("[a-c]*") if ".scored" not in path.parts}
    written(text / "de/a.txt", ["w1"])
    written(text / "d.txt", ["w2"])
    (out / "c.jsonl.gz").unlink()
    assert "already scored" in distlm(*command).ok().err
    assert [path.name for path in (out / "de").iterdir()] == ["a.txt.jsonl"]
    assert (len(rows_in(out / "c.jsonl.gz")), len(rows_in(out / "d.txt.jsonl"))) == (len(TEXTS), 1)
    assert all(path.stat().st_mtime_ns == before[path] for path in [*out.glob("en/*"), *out.glob("b-*")])
    distlm(*command, "--max-perplexity", 9).refused("another --max-perplexity")
    distlm("score", models["mixture"], *command[2:]).refused("another MODEL")


def test_mistakes_get_one_line_and_lose_nothing(models, tmp_path):
    model, file, out = models["ngram"], written(tmp_path / "in/a.jsonl"), tmp_path / "out"
    distlm("score", model, file, "--out", out).ok()
    before = files(tmp_path)
    distlm("score", model, file, "--out", file.parent).refused("every input is inside")
    distlm("score", model, out, "--out", file.parent).refused("a.jsonl exists")
    distlm("score", model, file, tmp_path / "absent").refused("absent", "does not exist")
    distlm("score", model, file, "--max-perplexity", 9).refused("--out")
    distlm("score", model, "--out", out).refused("standard input")
    distlm("score", model, file, "--out", out, "--min-perplexity", 9, "--max-perplexity", 8).refused("range")
    distlm("score", model, file, "--fast").refused("n-gram")
    assert files(tmp_path) == before
    distlm("score", model, out, "--out", tmp_path / "again").refused("log10_prob", "--prefix")
    distlm("score", model, out, "--out", tmp_path / "again", "--prefix", 'a"').ok()
    assert all(row['a"oov'] == row["oov"] for row in rows_in(tmp_path / "again/a.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("softmax", ["exact", "sampled"])
def test_a_penalised_network_scores_without_its_normaliser(data, unbroken, tmp_path, softmax):
    train(data, tmp_path / "run", f"softmax={softmax}", "softmax.normalizer_penalty=1").ok()
    distlm("export", tmp_path / "run", "--out", tmp_path / "model").ok()
    model, file = tmp_path / "model", written(tmp_path / "a", LINES)
    plain, penalised = (distlm("eval", each, file, "--json").json() for each in (unbroken, model))
    assert math.hypot(penalised["log_normalizer_mean"], penalised["log_normalizer_std"]) < 0.5 * math.hypot(
        plain["log_normalizer_mean"], plain["log_normalizer_std"]
    )
    assert "log normaliser" in distlm("eval", model, file).out
    exact, fast = (distlm("score", model, file, *option).json_lines() for option in ([], ["--fast"]))
    assert all(row["approximate"] for row in fast)
    gaps = [a["log10_prob"] - b["log10_prob"] for a, b in zip(fast, exact, strict=True)]
    assert sum(gaps) * math.log(10) / penalised["tokens"] == pytest.approx(
        penalised["log_normalizer_mean"], abs=1e-4
    )
    assert package.load(model, fast=True).score(LINES[0]) == pytest.approx(fast[0]["log10_prob"])


@pytest.mark.slow
def test_standard_input_and_a_closed_pipe(models, tmp_path):
    file, command = written(tmp_path / "a"), [*DISTLM, "score", models["ngram"]]
    piped = subprocess.run(command, input=file.read_bytes(), capture_output=True, check=True)
    assert piped.stdout.decode() == distlm("score", models["ngram"], file).out
    for arguments in ([*command, file], [*DISTLM, "generate", models["ngram"], "--next", "3"]):
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_an_input_keeps_its_output_whatever_it_is_scored_with(models, tmp_path):
    old, new, out = (
        written(tmp_path / "old/a.txt", ["w1"]),
        written(tmp_path / "new/a.txt", ["w2"]),
        tmp_path / "out",
    )
    for inputs in ([old], [old, new], [new]):
        result = distlm("score", models["ngram"], *inputs, "--out", out, "workers=1").ok()
    assert [row["text"] for row in rows_in(out / "a.txt.jsonl", out / "new/a.txt.jsonl")] == ["w1", "w2"]
    assert "other inputs" in result.err


def test_odd_columns_and_cells_survive(models, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/nameless.csv").write_text("text,\nw1,mine\nw2,\n")
    (tmp_path / "in/narrow.csv").write_text("text\nw1\n\nw2\n")
    pq.write_table(pa.table({"text": pa.array(["w1", ""], pa.string_view())}), tmp_path / "in/view.parquet")
    assert [
        row["tokens"] for row in distlm("score", models["ngram"], tmp_path / "in/narrow.csv").json_lines()
    ] == [2, 0, 2]
    distlm("score", models["ngram"], tmp_path / "in", "--out", tmp_path / "out", "--min-perplexity", 1).ok()
    assert [row.get("") for row in rows_in(tmp_path / "out/nameless.csv.jsonl")] == ["mine", None]
    assert [row["text"] for row in rows_in(tmp_path / "out/view.parquet")] == ["w1"]
