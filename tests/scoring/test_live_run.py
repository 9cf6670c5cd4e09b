"""Whoever reads a run that is replacing its weights must get one whole model."""

import gc
import json
import shutil
import signal
import weakref

import pytest

import distlm as package
from distlm.scoring import handle
from distlm.scoring.evaluation import read_evaluations
from distlm.store import run_folder
from distlm.store.folder import Folder
from distlm.tools import score

from support import ENDLESS, SMALL, Command, distlm, manifest, perplexity, rows, tensors, train, wait_until


@pytest.fixture(scope="module")
def stages(data, tmp_path_factory):
    """One run at three moments: with only checkpoints, and with two different best models."""
    folder = tmp_path_factory.mktemp("stages")
    for name, steps in (("early", 3), ("before", 11), ("after", 21)):
        train(data, folder / "run", "validation.every_steps=10", f"train.max_steps={steps}").ok()
        shutil.copytree(folder / "run", folder / name)
    assert not (folder / "early/best").exists()
    return folder


def replace(run, later):
    shutil.rmtree(run)
    shutil.copytree(later, run)


def overtake(monkeypatch, run, later, suffix):
    """Let the run move on just before the first read of one of its saved files whose name ends so."""
    get, pending = Folder.get, [True]

    def racing(folder, name, *rest):
        is_saved = folder.path.startswith((f"{run}/best", f"{run}/checkpoints"))
        if pending and is_saved and name.endswith(suffix):
            replace(run, later)
            pending.clear()
        return get(folder, name, *rest)

    monkeypatch.setattr(Folder, "get", racing)
    return pending


def written(*arguments, out):
    distlm(*arguments, "--out", out).ok()
    return out.read_bytes() if out.is_file() else tensors(out)


def mixed(run, data, out):
    return written("mix", run, "--cache", 20, "--fit", data, out=out), manifest(out)["model"]


def warm(run, data, out):
    train(data, out, f"train.init_from={run}", "train.max_steps=2").ok()
    return rows(out, "loss")


def reported(run, data, out):
    distlm("report", run, "--out", out).ok()
    return [(each["name"], each["step"], each["perplexity"]) for each in read_evaluations(Folder(run))]


READERS = {
    "report": reported,
    "eval": lambda run, data, out: perplexity(run, data),
    "score": lambda run, data, out: distlm("score", run, data.parent / "text.txt").lines(),
    "load": lambda run, data, out: package.load(run).score("w1 w2"),
    "neighbors": lambda run, data, out: distlm("neighbors", run, "w1").lines(),
    "export": lambda run, data, out: written("export", run, out=out),
    "word2vec": lambda run, data, out: written("export", run, "--format", "word2vec", out=out),
    "prior": lambda run, data, out: written("export", run, "--prior", data, out=out),
    "mlflow": lambda run, data, out: written("export", run, "--format", "mlflow", out=out),
    "mix": mixed,
    "warm start": warm,
}
SLOW = ("prior", "mlflow", "mix", "report")
LAST_PIECE = "output-000000000.safetensors"


@pytest.mark.parametrize(
    ("reader", "stage", "suffix"),
    [
        *(
            pytest.param(name, "before", LAST_PIECE, marks=[pytest.mark.slow] * (name in SLOW))
            for name in READERS
        ),
        ("eval", "early", "manifest.json"),
        ("load", "early", LAST_PIECE),
        ("export", "early", LAST_PIECE),
    ],
)
def test_a_reader_that_is_overtaken_gets_the_new_model(
    stages, data, tmp_path, monkeypatch, reader, stage, suffix
):
    expected = READERS[reader](shutil.copytree(stages / "after", tmp_path / "still"), data, tmp_path / "a")
    run = shutil.copytree(stages / stage, tmp_path / "run")
    pending = overtake(monkeypatch, run, stages / "after", suffix)
    assert READERS[reader](run, data, tmp_path / "b") == expected
    assert not pending
    if reader == "eval":
        assert [each["step"] for each in read_evaluations(Folder(run))] == [20]


def test_weights_that_are_lost_for_good_are_reported(stages, data, tmp_path):
    run = shutil.copytree(stages / "after", tmp_path / "run")
    next(run.glob(f"best/*/{LAST_PIECE}")).unlink()
    distlm("eval", run, data).refused("is missing")


def test_a_loaded_model_is_freed(stages):
    scorer = weakref.ref(package.load(stages / "after")._scorer)
    gc.collect()
    assert scorer() is None


@pytest.mark.cluster
def test_workers_of_which_only_one_finds_its_pieces_start_again(data, tmp_path, monkeypatch):
    from distlm.runtime import evaluating

    monkeypatch.setattr("distlm.store.tensors.PIECE_BYTES", 512)
    for name, steps in (("live", 11), ("after", 21)):
        train(data, tmp_path / name, "validation.every_steps=10", f"train.max_steps={steps}").ok()
    run, start = tmp_path / "live", evaluating._ShardedModel.__init__

    def racing(model, number, stored, *rest):
        if stored.manifest["step"] == 10:  # The run commits new weights, and begins to delete the old ones.
            shutil.copytree(tmp_path / "after/best", run / "best", dirs_exist_ok=True)
            max(run.glob("best/step-0000000010-*/output-*")).unlink()
        start(model, number, stored, *rest)

    monkeypatch.setattr(evaluating._ShardedModel, "__init__", racing)
    assert perplexity(run, data, "parallel.vocab=2") == pytest.approx(perplexity(tmp_path / "after", data))


def test_every_worker_of_score_gets_the_model_that_it_began_with(stages, data, tmp_path, monkeypatch):
    run, text, plan = (
        shutil.copytree(stages / "before", tmp_path / "run"),
        data.parent / "text.txt",
        score.plan,
    )
    expected = [each["log10_prob"] for each in distlm("score", run, text).json_lines()]

    def racing(job, inputs):
        replace(run, stages / "after")
        monkeypatch.setattr(handle, "_open", {})  # Another process has not loaded the model.
        return plan(job, inputs)

    monkeypatch.setattr(run_folder, "read_status", lambda run: {"state": "running"})
    monkeypatch.setattr(score, "plan", racing)
    distlm("score", run, text, "--out", tmp_path / "out").ok()
    (scored,) = (tmp_path / "out").glob("*.jsonl")
    assert [json.loads(line)["log10_prob"] for line in scored.read_text().splitlines()] == pytest.approx(
        expected
    )
    assert not tensors(tmp_path / "out")


@pytest.mark.slow
def test_a_real_run_that_saves_at_every_step_is_read_whole(data, tmp_path):
    run, found = tmp_path / "run", []
    often = ["validation.every_steps=1", "optimizer.lr=0.003"]
    with Command("train", data, "--run", run, *SMALL, *ENDLESS, *often) as command:
        command.process.stderr.close()  # Unread, it would fill up and hold the run.
        wait_until((run / "best/manifest.json").exists)
        while len(set(found)) < 15:
            assert len(found) < 1000, "the run has stopped improving"
            found.append(perplexity(run, data, "--split", "valid"))
            assert package.load(run).score("w1 w2") < 0
            distlm("export", run, "--out", out := tmp_path / str(len(found))).ok()
            found.append(perplexity(out, data, "--split", "valid"))
            assert found[-1] == pytest.approx(manifest(out)["valid_perplexity"], rel=1e-6)
        command.process.send_signal(signal.SIGTERM)
        assert command.process.wait(60) == 75
    logged = [pytest.approx(value, rel=1e-6) for _, value in rows(run, "valid_perplexity")]
    assert all(each in logged for each in found)
