import re
from dataclasses import asdict

import pytest
import yaml

from distlm.config.compose import Settings
from distlm.config.schema import (
    BenchConfig,
    EvalConfig,
    NgramConfig,
    PlanConfig,
    PrepareConfig,
    ScoreConfig,
    TrainConfig,
)
from distlm.tables import dotted

from support import ROOT, distlm, train_config


def shown(*arguments):
    return yaml.safe_load(distlm("train", "--cfg", "job", *arguments).ok().out)


@pytest.mark.parametrize(
    ("name", "order", "hidden", "features", "direct"),
    [
        ("mlp1", 5, 50, 60, True),
        ("mlp3", 5, 0, 60, True),
        ("mlp5", 5, 50, 30, True),
        ("mlp7", 3, 50, 30, True),
        ("mlp9", 5, 100, 30, False),
        ("ap_news", 6, 60, 100, True),
    ],
)
def test_presets_are_the_papers(name, order, hidden, features, direct):
    model = train_config(f"model={name}").model
    assert (model.order, model.hidden, model.features, model.direct) == (order, hidden, features, direct)


def test_the_command_line_beats_a_recipe():
    config = train_config("recipe=paper", "model=mlp7", "train.epochs=3")
    assert (config.optimizer.name, config.optimizer.lr) == ("sgd", 1e-3)
    assert (config.model.order, config.train.epochs) == (3, 3)


@pytest.mark.parametrize(
    "tags", ["tracking.tags={team:nlp}", "+tracking.tags.team=nlp", "tracking.tags.team=nlp"]
)
def test_tags_take_any_key(tags):
    assert train_config(tags).tracking.tags == {"team": "nlp"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mine", "train"])
@pytest.mark.parametrize(
    "defaults", ["[train, {override model: mlp7}, _self_]", "[{model: mlp7}]", "[_self_, {model: mlp7}]"]
)
def test_a_primary_config_of_ones_own(tmp_path, name, defaults):
    (tmp_path / f"{name}.yaml").write_text(
        f"defaults: {defaults}\nrun: runs/h${{model.hidden}}\noptimizer:\n  lr: 1e-2\n"
    )
    options = ["--config-dir", tmp_path, "--config-name", name]
    assert shown(*options)["run"] == "runs/h${model.hidden}"
    config = shown(*options, "--resolve")
    assert (config["run"], config["optimizer"]["lr"], config["model"]["order"]) == ("runs/h50", 0.01, 3)
    assert shown(*options, "--resolve", "model=mlp9")["run"] == "runs/h100"


@pytest.mark.parametrize(
    "overrides",
    [
        "model.hidden=7 model=mlp9 seed=1 seed=2 train.weights=[3,1] optimizer.lr=null",
        "recipe=paper optimizer=muon softmax.samples=${model.hidden} softmax=sampled train.tokens=2k",
        "tracking.tags.team=nlp ++seed=3 model.order=4",
    ],
)
def test_the_suites_shortcut_composes_what_hydra_does(monkeypatch, overrides):
    settings = Settings(TrainConfig, overrides.split())
    found = settings.unchecked(), settings.given()
    monkeypatch.setattr(Settings, "_run_hydra", Settings._run_hydra.__wrapped__)
    assert found == (settings.unchecked(), settings.given())


def test_groups_of_ones_own(tmp_path):
    for name, text in {"model/wide": "hidden: 999", "site/big": "# @package _global_\nseed: 7"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(text)
    config = shown("--config-dir", tmp_path, "model=wide", "+site=big")
    assert (config["model"]["hidden"], config["seed"]) == (999, 7)


@pytest.mark.parametrize("path", ["${oc.env:HOME}/é [1], a=b", r"a\${b}", "???x"])
def test_paths_are_not_interpolated(path):
    assert shown(f"/{path}", "--run", path, "--resolve")["run"] == path


def test_a_value_that_is_marked_as_missing_takes_its_default():
    assert train_config("seed=???") == train_config()


def test_credentials_are_not_shown():
    assert shown("tracking.uri='https://me:hunter2@host'")["tracking"]["uri"] == "https://***@host"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.hiden=3", ["model.hiden", "did you mean model.hidden"]),
        ("+model.hiden=3", ["model.hiden", "did you mean model.hidden"]),
        ("modle=mlp9", ["modle", "did you mean model"]),
        ("trian.epochs=3", ["did you mean train.epochs"]),
        ("+trian.epochs=3", ["did you mean train.epochs"]),
        ("device=gpu", ["device=gpu", "cpu or cuda"]),
        ("tracking.tags={a:[1]}", ["tracking.tags.a", "text"]),
        ("lr=0.1", ["did you mean optimizer.lr"]),
        ("tracking.tags={a$b:1}", ["a$b", "tracking.tags"]),
        ("seed=${hydra:job.num}", ["not supported"]),
        ("model=mlp2", ["model=mlp2", "mlp9"]),
        ("recipe=none", ["recipe=none", "paper"]),
        ("train.epochs=many", ["train.epochs", "many"]),
        ("train.batch_size=0", ["train.batch_size=0", "at least 1"]),
        ("optimizer.lr=nan", ["optimizer.lr", "above 0"]),
        ("optimizer.lr=inf", ["optimizer.lr", "finite"]),
        ("--epochs", ["--epochs", "KEY=VALUE", "distlm train --help"]),
        ("parallel.min_workers=2", ["parallel.max_workers"]),
        ("seed=1,2", ["seed", "several values"]),
        ("tracking.run_name=é", ["tracking.run_name", "quote it"]),
        ("seed=${nowhere}", ["nowhere"]),
        ("hydra.run.dir=x", ["hydra.run.dir", "--run"]),
        ("hydra/launcher=ray", ["ray.address"]),
    ],
)
def test_mistakes_get_one_line(override, words):
    distlm("train", "data", "--run", "run", override).refused(*words)


def test_the_models_settings_must_fit_together_unless_the_recipe_chooses_the_rest(data, tmp_path):
    distlm("train", "--cfg", "job", "model=default", "model.hidden=0").refused("model.direct=true")
    distlm("train", data, "--run", tmp_path, "model.hidden=0", "model.direct=false").refused(
        "model.direct=true"
    )
    assert shown("model.hidden=0")["model"]["hidden"] == 0


def test_a_broken_config_file_gets_one_line(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: [")
    distlm("train", "--config-dir", tmp_path, "--config-name", "mine").refused("mine.yaml")
    distlm("train", "--config-dir", tmp_path, "--config-name", "other").refused(
        "other.yaml", "does not exist"
    )


def test_every_setting_is_documented():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text()))
    for schema in (PrepareConfig, BenchConfig, PlanConfig, EvalConfig, NgramConfig, ScoreConfig):
        assert set(dotted(asdict(schema()))) <= documented
