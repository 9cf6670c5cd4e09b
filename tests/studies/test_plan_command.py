import csv
import json
import shlex

import pytest

from distlm.config.compose import Settings
from distlm.config.schema import TrainConfig
from distlm.parallel.layout import Hardware
from distlm.planning.costs import Speeds
from distlm.planning.recipe import tokens_worth
from distlm.studies.scaling_law import Law
from distlm.training.request import fill_in

from support import distlm, status, train_config

CLUSTER = ["cluster.cores=16", "cluster.memory_gib=64"]


@pytest.fixture(autouse=True)
def typical_cores(monkeypatch, tmp_path):
    monkeypatch.setattr("distlm.studies.plan.calibrate", lambda *_: Speeds())
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_more_nodes_give_a_better_model_in_a_budget(tmp_path):
    job = ["corpus.tokens=1B", "corpus.vocab_size=50k", "train.budget=1h", *CLUSTER]
    found = distlm("plan", *job, "cluster.nodes=8,1", "--json").json()
    one, eight = found["clusters"]
    assert [(row["nodes"], row["node_hours"]) for row in (one, eight)] == [(1, 1), (8, 8)]
    assert eight["tokens"] > one["tokens"] and eight["relative_perplexity"] < one["relative_perplexity"] == 1
    assert found["command"] == eight["command"] and "ray.address=auto" in found["command"]
    with (tmp_path / "plan/plan.csv").open() as file:
        assert [row["nodes"] for row in csv.DictReader(file)] == ["1", "8"]
    assert (tmp_path / "plan/plan.png").stat().st_size


@pytest.mark.slow
def test_nodes_stop_paying_on_a_small_corpus(data):
    lines = distlm("plan", data, *CLUSTER, "cluster.nodes=1,4").ok().out.splitlines()
    assert "A cluster of more than 1 does not pay." in lines
    assert lines[-1].startswith(f"distlm train {data} ") and "ray.address" not in lines[-1]


@pytest.mark.slow
def test_the_command_gives_the_planned_run_on_any_hardware(data, tmp_path):
    found = distlm(
        "plan", data, "train.tokens=3000", "cluster.cores=1", "tracking.enabled=false", "--json"
    ).json()
    words, (planned,) = shlex.split(found["command"]), found["clusters"]
    settings = Settings(TrainConfig, [word for word in words if "=" in word], literals={"data": str(data)})
    assert not fill_in(settings, lambda _: Hardware(1, 64)).choices
    distlm(*words[1:]).ok()
    assert status(tmp_path / "runs/planned")["total_steps"] == -(-3000 // planned["batch_size"])


@pytest.mark.slow
def test_a_study_of_ones_own_and_a_sample_of_the_corpus(data, tmp_path):
    law = Law(3, 0, 1, 2, 0.5)._asdict() | {"vocab_size": 100}
    (tmp_path / "report.json").write_text(json.dumps([{"scaling_law": law}]))
    found = distlm(
        "plan", data, "corpus.tokens=100M", "cluster.cores=1", "--study", tmp_path, "--json"
    ).json()
    assert found["clusters"][0]["tokens"] == 10**8 and found["command"].startswith("distlm train DATA ")
    assert found["clusters"][0]["perplexity"] == pytest.approx(2.718282**3.2, rel=0.01)


def test_repeated_text_and_large_batches_are_worth_less():
    small, large = (train_config(f"train.batch_size={size}") for size in (4096, 2**18))
    assert tokens_worth(small, 10**9, 4e6) == pytest.approx(4e6)
    assert tokens_worth(large, 10**9, 4e6) < 1e6
    assert 3.5e6 < tokens_worth(small, 10**6, 4e6) < 4e6


def test_mistakes(data, tmp_path):
    distlm("plan").refused("corpus.tokens")
    distlm("plan", "corpus.tokens=1B").refused("corpus.vocab_size")
    distlm("plan", data, "corpus.vocab_size=50k").refused("drop corpus.vocab_size")
    distlm("plan", data, "corpus.tokens=1").refused("sample")
    distlm("plan", data, "cluster.cores=1,2").refused("only cluster.nodes")
    distlm("plan", data, "--study", tmp_path).refused("distlm report")


@pytest.mark.slow
def test_a_second_gpu_is_never_planned_to_be_slower():
    job = ["corpus.tokens=1B", "corpus.vocab_size=50k", "train.budget=1h", "device=cuda", "cluster.nodes=1,2"]
    assert distlm("plan", *job, "--json").json()["clusters"][1]["relative_perplexity"] <= 1
