import csv
import json
import shutil
import statistics

import pytest
from mlflow import MlflowClient

from distlm.config.compose import Settings
from distlm.config.schema import TrainConfig
from distlm.machine import local_cores
from distlm.studies.sweep import Sweep
from distlm.tracking.mirror import publish_group

from support import SMALL, distlm, files, perplexity, rows, status, train

SHORT = [*SMALL, "train.epochs=1"]


def sweep(data, folder, *overrides):
    return distlm("train", "-m", data, "--run", folder, *SHORT, *overrides)


def points(folder):
    return sorted(path.parent.name for path in folder.glob("*/status.json"))


@pytest.mark.cluster
def test_a_sweep_goes_past_a_failure_nests_its_runs_and_knows_them_again(data, first_run, store, tmp_path):
    folder, sgd = tmp_path / "sweep", ["optimizer=sgd", "optimizer.weight_decay=0"]
    tracked = ["tracking.enabled=true", f"tracking.uri={store}", "tracking.experiment=sweep"]
    result = sweep(data, folder, *sgd, *tracked, "optimizer.lr=1e18,0.002", "seed=range(2)")
    assert result.code == 1
    assert "2 of 4 points failed" in result.err.splitlines()[-1]
    good = ["optimizer.lr=0.002,seed=0", "optimizer.lr=0.002,seed=1"]
    assert [status(folder / name)["state"] for name in points(folder)] == ["finished"] * 2 + ["failed"] * 2
    train(data, tmp_path / "alone", *SHORT, *sgd, "optimizer.lr=0.002", "seed=1").ok()
    assert rows(folder / good[1], "loss") == rows(tmp_path / "alone", "loss")
    if local_cores() > 1:  # each had begun before the other ended
        begun, ended = (
            [(folder / name / file).stat().st_mtime for name in good]
            for file in ("config.yaml", "status.json")
        )
        assert max(begun) < min(ended)

    with (folder / "report.csv").open() as file:
        best = next(csv.DictReader(file))
    scores = [perplexity(folder / name, data, "--split", "valid") for name in good]
    assert (best["optimizer.lr"], best["runs"]) == ("0.002", "2")
    assert float(best["valid_perplexity"]) == pytest.approx(statistics.mean(scores))
    assert float(best["valid_perplexity_std"]) == pytest.approx(statistics.stdev(scores))

    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    (parent,) = json.loads((folder / "mlflow.json").read_text()).values()
    nested = {
        run.info.run_name: run.info.status
        for run in runs
        if run.data.tags.get("mlflow.parentRunId") == parent
    }
    assert sorted(nested.values()) == ["FAILED"] * 2 + ["FINISHED"] * 2
    assert (len(runs), client.get_run(parent).info.status) == (5, "FAILED")
    summary = client.get_run(parent).data
    assert (summary.params["optimizer.lr"], summary.params["model.hidden"]) == ("1e+18,0.002", "12")
    assert summary.metrics["eval_test_perplexity"] == pytest.approx(float(best["test_perplexity"]))
    assert {"report.csv", "curves-by-time.png"} <= {each.path for each in client.list_artifacts(parent)}

    other = f"sqlite:///{shutil.copy(first_run[0] / 'distlm/mlflow.db', tmp_path / 'other.db')}"
    point = shutil.copytree(folder / good[0], tmp_path / "point")
    distlm("sync", point, f"tracking.uri={other}").ok()
    sent = MlflowClient(other).get_run(json.loads((point / "mlflow.json").read_text())[other])
    assert "mlflow.parentRunId" not in sent.data.tags  # as that store lacks the parent

    # The same points in other words, at other positions, with a setting changed that is free to.
    before = [files(folder / name) for name in good]
    again = sweep(data, folder, "seed=1,0", *sgd, "optimizer.lr=2e-3", "checkpoint.every_steps=5").ok()
    assert "points to train: 0 of 2" in again.err
    assert ([files(folder / name) for name in good], len(points(folder))) == (before, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.dropout=0.1,1.5"], ["model.dropout=1.5"]),
        (["parallel.vocab=1,1000"], ["at parallel.vocab=1000", "more shards"]),
        (["model=mlp7,mlp8"], ["model=mlp8"]),
        (["seed=range(40)", "model.hidden=range(1,40)"], ["1,000 points"]),
        (["seed=range(1000000000)"], ["1,000 points"]),
        (["seed=range(0)"], ["no values"]),
        (["optimizer.lr=interval(0,1)"], ["cannot sweep optimizer.lr"]),
        (["ray.wait_seconds=1,2"], ["ray must be the same"]),
    ],
)
def test_every_point_is_checked_before_any_starts(data, tmp_path, overrides, words):
    sweep(data, tmp_path / "sweep", *overrides).refused(*words)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_the_parent_run_lists_the_recipes(data, store, tmp_path):
    overrides = ["recipe=demo,brown_mlp9", f"tracking.uri={store}", "tracking.experiment=recipes"]
    found = Sweep.of(
        Settings(TrainConfig, overrides, literals={"data": str(data), "run": str(tmp_path)}).sweep()
    )
    found.folder.put_json("manifest.json", found._manifest)
    parent = publish_group(found.folder, found.tracking, "running", {})
    assert MlflowClient(store).get_run(parent).data.params["recipe"] == "demo,brown_mlp9"
