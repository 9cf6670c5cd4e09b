"""Settings that the user leaves out come from the run, from its first weights, or from `recipe=auto`."""

import re
import shutil
from dataclasses import asdict, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import yaml

from distlm.config.compose import Settings
from distlm.config.schema import BenchConfig, TrainConfig, with_values
from distlm.config.values import check
from distlm.model.network import Size
from distlm.parallel.layout import Hardware
from distlm.parallel.mesh import Mesh
from distlm.planning import planner
from distlm.planning.recipe import choose
from distlm.step.shard import Shard
from distlm.store.folder import Folder
from distlm.studies.sweep import Sweep
from distlm.tables import dotted
from distlm.training.identity import fixed_settings, stored_config
from distlm.training.request import fill_in, fill_in_bench

from support import distlm, made_up_text, manifest, rows, status, train, train_config

ALONE = ["parallel.threads=1", "parallel.data=1", "parallel.vocab=1"]
QUIET = [*ALONE, "tracking.enabled=false"]


def stored(run):
    return dotted(yaml.safe_load((run / "config.yaml").read_text()))


@pytest.mark.slow
def test_a_resume_needs_no_settings_and_takes_overrides_on_top(data, unbroken, tmp_path):
    train(data, tmp_path, "train.max_steps=10", "tracking.tags.team=nlp", "tracking.run_name='\\${a}'").ok()
    assert "parallel.vocab=1" in distlm("train", data, "--run", tmp_path, "train.max_steps=10").ok().err
    distlm("train", "--run", tmp_path, *ALONE, "checkpoint.every_seconds=1h").ok()
    assert rows(tmp_path, "loss") == rows(unbroken, "loss")
    wanted = {
        "checkpoint.every_seconds": 3600,
        "tracking.enabled": False,
        "tracking.tags.team": "nlp",
        "tracking.run_name": "${a}",
        "train.max_steps": None,
    }
    assert wanted.items() <= stored(tmp_path).items()


@pytest.mark.slow
def test_presets_on_a_resume_are_not_ignored(data, unbroken):
    distlm("train", data, "--run", unbroken, "recipe=auto", *ALONE).refused("began without recipe=auto")
    distlm("train", data, "--run", unbroken, "model=default", *ALONE).refused("model.order was 3")
    distlm("train", "--cfg", "job", "model.encoder=bogus").refused("bogus")


@pytest.mark.slow
def test_a_resume_that_names_its_recipe_keeps_what_the_recipe_was(data, tmp_path):
    command = "train", data, "--run", tmp_path, "recipe=brown_fast", *QUIET
    distlm(*command, "model.features=7", "train.max_steps=1").ok()
    assert "resuming" in distlm(*command, "train.max_steps=2").ok().err
    assert stored(tmp_path)["model.features"] == 7
    distlm(*command, "model.features=8").refused("model.features was 7")


@pytest.mark.slow
def test_a_sweep_takes_the_last_of_a_key_and_auto_keeps_its_share(data, tmp_path, monkeypatch):
    def sweep(seeds):
        overrides = ["recipe=auto", "train.budget=1m,2m", "train.budget=20s", f"seed=range({seeds})"]
        return Sweep.of(
            Settings(TrainConfig, overrides, literals={"data": str(data), "run": str(tmp_path)}).sweep()
        )

    monkeypatch.setattr("distlm.studies.sweep.hardware_for", lambda config: Hardware(1, 8))
    first = sweep(2)
    first.folder.put_json("manifest.json", first._manifest)
    second = sweep(5)
    assert list(second.trainings) == [f"seed={seed}" for seed in range(5)]
    assert second._manifest["share"] == [1, 4]


@pytest.mark.slow
def test_a_run_that_failed_before_its_first_checkpoint_keeps_its_settings(data, unbroken, tmp_path):
    assert train(data, tmp_path, "optimizer.lr=1e18").code == 1
    assert "diverged" in distlm("train", "--run", tmp_path, *ALONE).err
    distlm("train", data, "--run", tmp_path, *ALONE, "optimizer.lr=0.01").ok()
    assert rows(tmp_path, "loss") == rows(unbroken, "loss")
    assert not stored(tmp_path)["tracking.enabled"] and not (tmp_path / "mlflow.json").exists()


@pytest.mark.slow
def test_a_run_that_saved_nothing_may_become_another_but_stays_untracked(data, tmp_path):
    assert train(data, tmp_path, "optimizer=sgd", "optimizer.lr=1e18", "optimizer.weight_decay=0").code == 1
    said = distlm("train", data, "--run", tmp_path, *ALONE, "model=mlp7", "train.tokens=300").ok().err
    assert "starts afresh" in said
    assert (stored(tmp_path)["optimizer.name"], stored(tmp_path)["tracking.enabled"]) == ("adamw", False)


@pytest.mark.slow
def test_a_run_that_saved_nothing_is_sized_again_for_a_new_length(data, tmp_path):
    assert distlm("train", data, "--run", tmp_path, *QUIET, "train.tokens=2k", "optimizer.lr=1e18").code == 1
    small = stored(tmp_path)["model.features"]
    longer = "train.tokens=20M", "optimizer.lr=0.001", "train.max_steps=1"
    distlm("train", data, "--run", tmp_path, *ALONE, *longer).ok()
    assert stored(tmp_path)["model.features"] > small


@pytest.mark.slow
def test_the_default_is_the_auto_recipe_unless_a_model_or_a_recipe_is_named(data):
    def asked(*overrides):
        return fill_in(Settings(TrainConfig, overrides, literals={"data": str(data)}))

    assert (asked().recipe, asked().config) == ("auto", asked("recipe=auto").config)
    assert asked("model=default").config == with_values(TrainConfig(), {"data": str(data)})
    assert asked("model=mlp9").choices == asked("recipe=paper").choices == []
    assert asked("model.hidden=20").config.model == replace(asked().config.model, hidden=20)


def test_the_layout_does_not_change_what_the_default_recipe_chooses():
    one, many = (
        chosen(5 * 10**7, f"parallel.threads={count}", "parallel.data=1", cores=16) for count in (1, 16)
    )
    assert replace(one, parallel=many.parallel) == many


def test_more_nodes_get_a_larger_batch_late_rows_and_streams():
    one, many = (chosen(10**9, cores=cores).train for cores in (16, 512))
    assert (one.late_rows, one.streams) == (False, 1)
    assert (many.late_rows, many.streams) == (True, 64)
    assert many.batch_size > 131_072 > one.batch_size
    assert chosen(10**9, "optimizer.name=adamw", cores=512).train.batch_size <= one.batch_size
    assert 10**7 / chosen(10**7, "train.epochs=1", cores=512).train.batch_size >= 500


def test_the_large_recipe_is_one_pass_of_the_default_one(data):
    def asked(*overrides):
        return fill_in(Settings(TrainConfig, overrides, literals={"data": str(data)})).config

    assert asked("recipe=large") == asked("train.epochs=1") != asked()


@pytest.mark.slow
def test_a_stored_run_does_not_follow_the_defaults(data, unbroken, tmp_path):
    train(data, tmp_path, "train.max_steps=10").ok()
    assert manifest(tmp_path)["settings"].keys() == {*dotted(asdict(TrainConfig())), "tracking.tags"}
    (tmp_path / "config.yaml").unlink()
    distlm("train", "--run", tmp_path, *ALONE).ok()
    assert rows(tmp_path, "loss") == rows(unbroken, "loss") and not stored(tmp_path)["tracking.enabled"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["run", "run/best"])
def test_init_from_inherits_the_settings_of_its_source(data, tmp_path, source):
    own = "softmax=sampled", "softmax.samples=9", "softmax.normalizer_penalty=0.2", "train.span=4"
    train(data, tmp_path / "run", *own, "train.epochs=1").ok()

    def asked(*overrides):
        overrides = f"train.init_from={tmp_path / source}", *overrides
        return fill_in(Settings(TrainConfig, overrides, literals={"data": str(data)})).config

    before = fixed_settings(stored_config(Folder(tmp_path / "run")))
    changed = {"train.init_from": str(tmp_path / source), "model.dropout": 0.5}
    assert fixed_settings(asked("model.dropout=0.5")) == before | changed
    assert asked("optimizer.name=sgd").optimizer.lr is None
    assert asked("recipe=auto").train.batch_size != 101 and asked("recipe=auto").model.hidden == 12


@pytest.mark.parametrize("has_data", [True, False])
def test_bench_takes_the_auto_recipe(data, has_data):
    config = fill_in_bench(Settings(BenchConfig, ["recipe=auto"], literals={"data": has_data and str(data)}))
    assert (config.model.tied, config.bench.baselines) == (True, [])
    assert config.softmax.name == ("exact" if has_data else "sampled")
    assert fill_in_bench(Settings(BenchConfig)) == BenchConfig()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "model.dropout=0.5",
        "train.epochs=1",
        "softmax=sampled",
        "model.hidden=5",
        "softmax=tree",
        "train.init_features=lsi",
    ],
)
def test_every_cure_for_a_changed_setting_works(data, unbroken, tmp_path, change):
    refusal = distlm("train", data, "--run", unbroken, change, *ALONE)
    refusal.refused("leave it out", "new --run")
    distlm("train", data, "--run", unbroken).ok()
    carried = re.findall(r"train\.init_from=\S+", refusal.err)
    assert bool(carried) == (change.split("=")[-1] not in ("5", "tree", "lsi"))
    distlm(
        "train",
        data,
        "--run",
        tmp_path,
        change,
        *(carried or ["model.features=8"]),
        *QUIET,
        "train.max_steps=2",
    ).ok()
    assert not carried or stored(tmp_path)["model.hidden"] == 12


@pytest.mark.slow
def test_the_cures_for_other_data_and_lost_checkpoints_work(data, unbroken, tmp_path):
    (tmp_path / "text").write_text(made_up_text(100, seed=1))
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "other").ok()
    refusal = distlm("train", tmp_path / "other", "--run", unbroken).err
    source, weights = re.findall(r"(?:vocab\.source|train\.init_from)=\S+", refusal)
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "same", source).ok()
    distlm("train", tmp_path / "same", "--run", tmp_path / "new", weights, *QUIET, "train.epochs=1").ok()

    train(data, tmp_path / "lost", "train.max_steps=5").ok()
    shutil.rmtree(tmp_path / "lost/checkpoints")
    assert distlm("train", data, "--run", tmp_path / "lost").err.endswith("or use a new --run\n")


@pytest.mark.slow
def test_auto_explains_stores_and_yields(data, tmp_path):
    auto = ["recipe=auto", "train.tokens=20k", "model.hidden=24", *QUIET]
    printed = distlm("train", data, "--run", tmp_path, *auto, "train.max_steps=9").ok().err
    choices, settings = manifest(tmp_path)["choices"], stored(tmp_path)
    assert {"softmax.name", "model.features", "train.batch_size", "optimizer.lr", "model.dropout"} <= {
        each["key"] for each in choices
    }
    for each in choices:
        assert settings[each["key"]] == each["value"] and each["reason"] and each["reason"] in printed
    assert settings["model.hidden"] == 24 and "model.hidden" not in printed
    distlm("train", data, "--run", tmp_path, *auto).ok()
    assert (status(tmp_path)["state"], manifest(tmp_path)["choices"]) == ("finished", choices)


def chosen(tokens, *overrides, cores=2, words=30_000, slowness=None, memory=np.inf):
    counts = np.maximum(tokens / 11 // np.arange(1, words + 1), 1).astype(int)
    counts[0] = tokens // 25
    values = {key: yaml.safe_load(value) for key, value in (override.split("=") for override in overrides)}
    config, given = with_values(TrainConfig(), values), values.keys()
    check(config, combinations=False)
    choices = choose(
        config,
        given,
        counts,
        Hardware(max(cores // 16, 1), min(cores, 16), node_bytes=memory),
        False,
        slowness,
    )
    assert not given & {each.key for each in choices}
    check(config := with_values(config, {each.key: each.value for each in choices}))
    return config


def test_auto_grows_with_the_budget_and_the_cores_and_regularises_a_small_corpus():
    short, long, wide = (
        chosen(5 * 10**7, f"train.budget={budget}", cores=cores)
        for budget, cores in ((60, 2), (3600, 2), (3600, 64))
    )
    assert short.model.features < long.model.features < wide.model.features
    assert short.train.batch_size < long.train.batch_size < wide.train.batch_size
    assert chosen(10**6, "train.budget=600").model.dropout > short.model.dropout == 0
    assert chosen(10**6).train.epochs > chosen(10**9).train.epochs == 1
    assert (chosen(10**6, words=500).softmax.name, short.softmax.name) == ("exact", "sampled")


def test_auto_sizes_the_model_by_the_measured_speed_and_the_memory():
    def model(budget, ratio, **more):
        return chosen(10**9, f"train.budget={budget}", slowness=lambda *_: ratio, **more).model

    assert model(36_000, 15).features == model(2400, 1).features < model(36_000, 1).features
    small = model(36_000, 1, memory=2**30)
    assert small.ngram_rows * small.hidden * 4 < 2**30 / 10 and small.ngram_rows < model(36_000, 1).ngram_rows


@pytest.mark.slow
def test_a_budget_times_the_workers_before_it_chooses(data, tmp_path, monkeypatch):
    ratios, real = [], planner.slowness
    monkeypatch.setattr(planner, "slowness", lambda *given: ratios.append(real(*given)) or 1e6)
    distlm("train", data, "--run", tmp_path, *QUIET, "train.budget=10s", "train.max_steps=1").ok()
    assert len(ratios) == 1 and 0 < ratios[0] < np.inf
    assert stored(tmp_path)["model.features"] == 32 < chosen(8000, "train.budget=10", words=50).model.features


@pytest.mark.parametrize(
    "overrides",
    [
        "model.order=3",
        "model.direct=true model.hidden=0",
        "model.hidden=0",
        "model.encoder=tanh",
        "model.window=90",
        "optimizer.name=sgd",
        "softmax.name=tree",
        "train.init_features=lsi train.freeze_features=true",
        "parallel.vocab=64",
        "device=cuda",
        "train.tokens=1",
    ],
)
@pytest.mark.parametrize("budget", ["null", 1, 1000 * 86_400])
def test_auto_makes_valid_settings_around_any_override(overrides, budget):
    chosen(10**5, *overrides.split(), f"train.budget={budget}", words=3000)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "warns"), [("20k", True), ("20M", False)])
def test_a_large_batch_that_leaves_few_steps_gets_a_warning(data, tmp_path, tokens, warns):
    settings = ["train.batch_size=2048", f"train.tokens={tokens}", "train.max_steps=1", *QUIET]
    result = distlm("train", data, "--run", tmp_path / "run", *settings).ok()
    assert ("train.batch_size=2048 leaves only" in result.err) == warns


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "model.tied=true softmax=tree model.layers=2",
        "softmax=sampled model.subwords=true model.encoder=long model.order=9",
    ],
)
def test_parameters_are_counted_as_the_network_has_them(settings):
    config = train_config(*settings.split())
    shard = Shard(config, np.ones(99), Mesh.alone(), words=lambda: pa.array(list(map(str, range(99)))))
    assert Size(config, np.ones(99)).parameters == sum(each.value.numel() for each in shard.parameters)


def short_run(data, run, *settings):
    said = train(data, run, "model.order=9", "model.direct=false", "train.tokens=300", *settings).ok().err
    return said, rows(run, "loss")


@pytest.fixture(scope="module")
def plain_run(data, tmp_path_factory):
    """Train once for each list of settings, which several cases compare themselves with."""
    return cache(lambda *settings: short_run(data, tmp_path_factory.mktemp("plain"), *settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "model.window=2",
        "model.averages=1",
        "model.buckets=1024",
        "softmax.samples=5",
        "softmax.context_words=4",
        "optimizer.slowdown=0.01",
    ],
)
def test_a_setting_is_called_unused_just_when_it_changes_no_loss(data, plain_run, tmp_path, setting):
    (said, losses), (usual, expected) = short_run(data, tmp_path / "unused", setting), plain_run()
    (needed,) = re.findall(f"warning: {setting} has no effect without (\\S*)", said)
    assert losses == expected and setting not in usual
    few = ["softmax.samples=20"] * (needed == "softmax=sampled")  # Only words that are seldom drawn are rare.
    said, losses = short_run(data, tmp_path / "used", needed, *few, setting)
    assert losses != plain_run(needed, *few)[1] and f"{setting} has no effect" not in said
