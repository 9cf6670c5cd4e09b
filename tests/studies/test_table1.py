import csv
import shutil

import pytest

from support import distlm, ngram, perplexity

QUICK = ["train.epochs=1", "train.batch_size=512", "softmax.samples=20", "tracking.enabled=false"]


@pytest.mark.cluster
def test_the_table_can_be_paused_and_agrees_with_the_commands(data, tmp_path):
    out = tmp_path / "out"
    command = ["reproduce", data, "--out", out, *QUICK]
    assert "paused" in distlm(*command, "train.max_steps=3").ok().out
    assert not (out / "table.csv").exists()
    first, again = distlm(*command).ok(), distlm(*command).ok()
    assert "resuming from step 3" in first.err
    assert again.out == first.out and "scoring" not in again.err
    distlm(*command, "seed=1").refused("seed", "--out")

    *rows, baseline = csv.DictReader((out / "table.csv").read_text().splitlines())
    rows = {row["model"]: row for row in rows}
    assert {f"MLP{number}" for number in range(1, 11)} < set(rows)
    assert (rows["MLP9"]["softmax"], rows["MLP3"]["softmax"], rows["MLP3"]["hidden"]) == (
        "exact",
        "sampled",
        "0",
    )
    parts = out / "mlp9", out / "ngrams/interpolated-3"
    distlm("mix", *parts, "--fit", data, "--out", tmp_path / "mixed", "--weights", "half").ok()
    for name, model in {"MLP7": out / "sampled/model=mlp7", "MLP10": tmp_path / "mixed"}.items():
        assert float(rows[name]["test"]) == pytest.approx(perplexity(model, data))
        assert float(rows[name]["ratio"]) == pytest.approx(perplexity(model, data) / float(baseline["test"]))
    assert float(rows["MLP10"]["paper_ratio"]) == pytest.approx(0.785, abs=1e-3)

    # Scores do not outlive their models: here the trigram is replaced, and its mixtures change with it.
    shutil.rmtree(parts[1])
    ngram(data, parts[1], "order=2")
    distlm(*command).ok()
    later = {row["model"]: row for row in csv.DictReader((out / "table.csv").read_text().splitlines())}
    assert float(later["interpolated"]["test"]) == pytest.approx(perplexity(parts[1], data))
    assert later["MLP9"]["test"] == rows["MLP9"]["test"] and later["MLP10"]["test"] != rows["MLP10"]["test"]


@pytest.mark.slow
def test_mistakes_get_one_line(tmp_path):
    distlm("reproduce", tmp_path / "absent.zip", "--out", tmp_path / "out").refused("absent.zip")
    distlm("reproduce", tmp_path / "absent.zip", "--out", tmp_path / "out", "model=mlp1").refused(
        "model=mlp1"
    )
    assert not (tmp_path / "out").exists()
