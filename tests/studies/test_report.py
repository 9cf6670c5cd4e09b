import csv
import itertools
import json
import shutil

import pytest

from distlm.parallel.layout import Layout
from distlm.store.folder import Folder
from distlm.studies.report import compare
from distlm.tables import as_csv

from support import distlm, made_up_text, ngram, perplexity, records, rows, train


@pytest.mark.slow
def test_runs_on_other_held_out_text_are_ranked_apart(data, unbroken, tmp_path):
    (tmp_path / "text").write_text(made_up_text(300, words=5))
    distlm("prepare", tmp_path / "text", "--out", tmp_path / r"$\easy$").ok()
    train(tmp_path / r"$\easy$", tmp_path / "runs/easy").ok()
    train(data, tmp_path / "runs/slow", "optimizer.lr=0.0001").ok()
    result = distlm(
        "report", tmp_path / "runs/slow", tmp_path / "runs", unbroken, "--out", tmp_path / "report"
    ).ok()
    assert "cannot be compared" in result.out
    with (tmp_path / "report/report.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [row["optimizer.lr"] for row in table] == ["0.01", "0.0001", ""]
    assert "model.hidden" not in table[0]
    assert float(table[2]["valid_perplexity"]) < float(table[0]["valid_perplexity"])
    for name in ("curves-by-tokens", "curves-by-time"):
        assert (tmp_path / f"report/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert "optimizer.lr=0.0001" in (tmp_path / f"report/{name}.svg").read_text()


@pytest.mark.slow
def test_a_curve_is_validation_against_tokens_and_seconds(unbroken):
    ((curve,),) = (each.curves for each in compare([Folder(unbroken)]))
    steps, perplexities = zip(*rows(unbroken, "valid_perplexity"), strict=True)
    assert curve.perplexities == list(perplexities)
    assert curve.tokens == [dict(rows(unbroken, "tokens"))[step] for step in steps]
    assert curve.seconds == pytest.approx([dict(rows(unbroken, "train_seconds"))[step] for step in steps])


@pytest.mark.slow
def test_seeds_are_averaged_whatever_layout_they_were_given(data, tmp_path, monkeypatch):
    for seed, layout in enumerate([Layout(threads=2), Layout()]):
        monkeypatch.setattr(
            "distlm.planning.layouts.LayoutChooser.default_layout", lambda *job, layout=layout: layout
        )
        train(data, tmp_path / str(seed), f"seed={seed}", "parallel.threads=null", "train.epochs=1").ok()
    (comparison,) = compare([Folder(tmp_path)])
    assert (comparison.keys, [row["runs"] for row in comparison.rows]) == ([], [2])


def test_text_stays_text_in_a_spreadsheet():
    assert as_csv([{"name": "=1+1", "value": -1}]).decode().splitlines() == ["name,value", "'=1+1,-1"]


@pytest.mark.slow
def test_a_folder_without_runs_gets_one_line(data, tmp_path):
    distlm("report", data, "--out", tmp_path / "report").refused("not a run folder")
    distlm("report", tmp_path / "absent", "--out", tmp_path / "report").refused("does not exist")
    assert not (tmp_path / "report").exists()


@pytest.mark.slow
def test_runs_on_other_text_and_models_share_a_table_with_evals_figures(data, unbroken, models, tmp_path):
    for split in ("valid", "test"):
        (tmp_path / split).write_text("\n".join(records(data, split)))
    (tmp_path / "text").write_text(made_up_text(200, seed=3))
    held_out = ["--valid", tmp_path / "valid", "--test", tmp_path / "test", f"vocab.source={data}"]
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "small", *held_out).ok()
    train(tmp_path / "small", tmp_path / "run", "model.hidden=5", "validation.max_tokens=50").ok()
    places = [
        shutil.copytree(unbroken, tmp_path / "whole"),
        tmp_path / "run",
        models["ngram"],
        models["mixture"],
    ]
    (table,) = distlm("report", *places, "--out", tmp_path / "out", "--json").json()
    by_place = {row["folders"]: row for row in table["rows"]}
    for place, split in itertools.product(places, ("valid", "test")):
        assert by_place[str(place)][f"{split}_perplexity"] == pytest.approx(
            perplexity(place, data, "--split", split)
        )
    row = by_place[str(tmp_path / "run")]
    assert row["tokens"] == 2 * row["corpus_tokens"] == rows(tmp_path / "run", "tokens")[-1][1]
    assert row["core_hours"] == pytest.approx(row["train_seconds"] / 3600)
    assert row["operations"] == pytest.approx(6 * row["parameters"] * row["tokens"], rel=0.35)
    assert {"frontier.png", "settings.png"} <= {path.name for path in (tmp_path / "out").iterdir()}

    distlm("report", models["ngram"], "--out", tmp_path / "no").refused("--data")
    distlm("report", models["ngram"], "--out", tmp_path / "alone", "--data", data).ok()
    shutil.rmtree(tmp_path / "small")
    assert "was not found" in distlm("report", tmp_path / "run", "--out", tmp_path / "out").ok().out
    assert (
        "test perplexity"
        in distlm("report", tmp_path / "run", "--out", tmp_path / "out", "--data", data).ok().out
    )
    distlm("report", unbroken, "--out", tmp_path / "no", "--budget", "soon").refused("--budget")


def prepared(folder, name, *settings):
    for split, seed in (("train", 1), ("valid", 2), ("test", 3)):
        (folder / split).write_text(made_up_text(300, seed=seed))
    held_out = ["--valid", folder / "valid", "--test", folder / "test"]
    distlm("prepare", folder / "train", "--out", folder / name, *held_out, *settings).ok()
    return folder / name


@pytest.mark.slow
def test_unlike_vocabularies_are_ranked_by_bits_per_byte(tmp_path, monkeypatch):
    full, tiny = prepared(tmp_path, "full"), prepared(tmp_path, "tiny", "vocab.max_size=5")
    folded = prepared(tmp_path, "folded", "tokenizer.fold_digits=true")
    for data in (tiny, full, folded):
        train(data, tmp_path / "runs" / data.name, "train.epochs=1").ok()
    places = [tmp_path / "runs/tiny", tmp_path / "runs/full", ngram(tiny, tmp_path / "ngram", "order=2")]
    command = ["report", *places, "--out", tmp_path / "out"]
    assert "ranked apart" not in distlm(*command).ok().out
    assert "bits per byte" in (tmp_path / "out/frontier.svg").read_text()
    monkeypatch.setattr("distlm.studies.report.plot_report", lambda *_: [])  # Drawing takes most of the time.
    (table,) = distlm(*command, "--json").json()
    best, *others = table["rows"]
    assert (table["ranked_by"], best["folders"], len(others)) == ("valid_bits_per_byte", str(places[1]), 2)
    for row in table["rows"]:
        found = distlm("eval", row["folders"], tmp_path / "valid", "--json").json()
        assert row["valid_bits_per_byte"] == pytest.approx(found["bits_per_byte"])
    assert all(row["valid_perplexity"] < best["valid_perplexity"] for row in others)
    assert "ranked apart" in distlm(*command, tmp_path / "runs/folded").ok().out

    monkeypatch.setattr("distlm.studies.entries.scored_tokens", lambda data, split: 1500)
    sampled = distlm(*command, "--json").json()[0]["rows"][0]["valid_bits_per_byte"]
    assert best["valid_bits_per_byte"] != sampled == pytest.approx(best["valid_bits_per_byte"], rel=0.03)


@pytest.mark.slow
def test_crossing_runs_are_ranked_alone_and_incomplete_results_are_measured_again(data, unbroken, tmp_path):
    run = tmp_path / "crossing"
    train(data, run, "model.cross_records=true").ok()
    expected = distlm("eval", run, "--split", "valid", "--json").json()
    kept = json.loads((run / "evaluations/valid.json").read_text())
    del kept["perplexity_alone"]
    (run / "evaluations/valid.json").write_text(json.dumps(kept | {"perplexity": 1.5}))
    (comparison,) = compare([Folder(run), Folder(shutil.copytree(unbroken, tmp_path / "within"))])
    (row,) = (row for row in comparison.rows if row["cross_records"])
    assert comparison.measure == "valid_perplexity_alone"
    assert row["valid_perplexity"] == pytest.approx(expected["perplexity"])
    assert row["valid_perplexity_alone"] == pytest.approx(
        perplexity(run, data, "--split", "valid", "cross_records=false")
    )
    assert len({curve.kind for curve in comparison.curves}) == 2
    assert compare([Folder(run)])[0].measure == "valid_perplexity"
