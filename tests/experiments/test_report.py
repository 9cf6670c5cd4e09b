import csv

import pytest

from distlm.experiments.report import compare
from distlm.parallel.layout import Layout
from distlm.store.folder import Folder
from distlm.tables import as_csv

from support import distlm, made_up_text, rows, train


@pytest.mark.slow
def test_runs_are_ranked_only_within_a_vocabulary(data, unbroken, tmp_path):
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
