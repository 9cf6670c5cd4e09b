"""What each release stored still opens, resumes and scores as it did. `record.py` made the folders here."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

import distlm as package
from distlm.store.manifests import FORMATS

from rules import batch_order, tokens
from support import distlm, manifest, perplexity, records, rows, status

HERE = Path(__file__).parent
RECORDED = {path.parent: json.loads(path.read_text()) for path in sorted(HERE.glob("*/recorded.json"))}
each_release = pytest.mark.parametrize("release", RECORDED, ids=lambda path: path.name)


def each(section):
    return [
        pytest.param(release, name, found, id=f"{release.name}/{name}")
        for release, recorded in RECORDED.items()
        for name, found in recorded[section].items()
    ]


@pytest.mark.skipif("dev" in package.__version__, reason="formats may still change before the release")
def test_the_formats_of_today_are_recorded():
    stored = {
        (found["kind"], found["format"])
        for found in (manifest(p.parent) for p in HERE.rglob("manifest.json"))
    }
    assert set(FORMATS.items()) <= stored


@each_release
def test_prepared_data_is_whole_and_takes_more_text(release, tmp_path):
    splits = ["split.valid=0", "split.test=0"]
    for name in ("words", "subwords"):
        old, new = release / name, tmp_path / name
        distlm("prepare", HERE / "text.txt", "--out", new, f"vocab.source='{old}'", *splits).ok()
        assert manifest(new)["vocab_fingerprint"] == manifest(old)["vocab_fingerprint"]
        stored = [records(old, split) for split in ("train", "valid", "test")]
        assert all(stored) and sorted(records(new, "train")) == sorted(itertools.chain(*stored))
    distlm("ngram", release / "words", "--out", tmp_path / "model", "order=3").ok()
    expected = RECORDED[release]["models"]["trained/kneser_ney"]["perplexity"]
    assert perplexity(tmp_path / "model", release / "words") == pytest.approx(expected)


@pytest.mark.parametrize(("release", "name", "recorded"), each("models"))
def test_models_score_as_they_did(release, name, recorded, tmp_path):
    model = shutil.copytree(release / name, tmp_path / "model")  # `eval` writes its result into a run.
    found = perplexity(model, release / recorded["data"])
    assert found == pytest.approx(recorded["perplexity"], rel=1e-5)
    scores = package.load(model).score_batch(RECORDED[release]["sentences"])
    assert scores == pytest.approx(recorded["scores"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name", "recorded"), each("runs"))
def test_checkpoints_resume_to_the_unbroken_run(release, name, recorded, tmp_path):
    run = shutil.copytree(release / name, tmp_path / "run")
    assert status(run)["state"] == "paused"
    data = [release / each for each in recorded.get("data", ["words"])]
    assert "resuming from step 20" in distlm("train", *data, "--run", run, *recorded["settings"]).ok().err
    for key in ("loss", "valid_perplexity"):
        assert {str(step): value for step, value in rows(run, key)} == pytest.approx(recorded[key], rel=1e-5)


@pytest.mark.slow
@each_release
def test_mlflow_models_load(release):
    import mlflow.pyfunc

    recorded = RECORDED[release]
    found = mlflow.pyfunc.load_model(str(release / "served")).predict(recorded["sentences"])
    assert list(found["log10_prob"]) == pytest.approx(
        recorded["models"]["trained/network"]["scores"], rel=1e-5
    )


@pytest.mark.parametrize(
    "release", [each for each in RECORDED if "rescoring" in RECORDED[each]], ids=lambda path: path.name
)
def test_saved_weights_rerank_as_they_did(release):
    files = [release / "lists.nbest", "--references", release / "references.txt"]
    result = distlm(
        "rescore",
        release / "trained/kneser_ney",
        *files,
        "--load-weights",
        release / "weights.json",
        "--json",
    )
    for key in ("weight", "penalty", "wer"):
        assert result.json()[key] == RECORDED[release]["rescoring"][key]
    assert result.json()["wer_before"] == 178 / 208  # The recorded rate also counts six differences of case.
    assert "another model" not in result.err and result.json()["wer"] < result.json()["wer_before"]


@each_release
def test_text_is_tokenised_and_batches_are_ordered_as_they_were(release):
    assert (tokens(), batch_order()) == (RECORDED[release]["tokens"], RECORDED[release]["order"])


@each_release
def test_a_sweep_knows_its_finished_point(release, tmp_path):
    sweep = shutil.copytree(release / "sweep", tmp_path / "sweep")
    result = distlm("train", "-m", release / "words", "--run", sweep, *RECORDED[release]["sweep"]).ok()
    assert "points to train: 0 of 1" in result.err


def altered(release, tmp_path, change):
    run = shutil.copytree(release / "training/exact", tmp_path / "run")
    found = manifest(run)
    change(found)
    (run / "manifest.json").write_text(json.dumps(found))
    return run, [
        "train",
        release / "words",
        "--run",
        run,
        *RECORDED[release]["runs"]["training/exact"]["settings"],
    ]


@pytest.mark.slow
def test_a_run_from_before_a_setting_had_its_default(tmp_path):
    """Only format 1 may leave a setting out."""
    _, resume = altered(HERE / "0.1.0", tmp_path, lambda found: found["settings"].pop("train.count_floor"))
    distlm(*resume, "train.count_floor=5").refused("train.count_floor was 1")
    distlm(*resume).ok()


@each_release
def test_a_run_from_a_later_release_asks_for_an_upgrade(release, tmp_path):
    _, resume = altered(release, tmp_path / "a", lambda found: found["settings"].update({"model.novel": 1}))
    distlm(*resume).refused("model.novel", "upgrade")
    run, resume = altered(release, tmp_path / "b", lambda found: found.update(format=99))
    for command in (
        resume,
        ["status", run],
        ["eval", run, release / "words"],
        ["sync", run],
        ["report", run],
    ):
        distlm(*command).refused("format 99", "upgrade")


@each_release
def test_a_stored_sweep_keeps_the_settings_that_its_points_share(release, tmp_path):
    sweep = shutil.copytree(release / "sweep", tmp_path / "sweep")
    settings = [each for each in RECORDED[release]["sweep"] if not each.startswith(("model", "train.batch"))]
    assert (
        "points to train: 0 of 1"
        in distlm("train", "-m", release / "words", "--run", sweep, *settings).ok().err
    )
