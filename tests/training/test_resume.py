import shutil
import signal

import pytest

from distlm.store import tensors as stored_tensors
from distlm.training import checkpoints as checkpointing
from distlm.training.worker import Worker

from support import (
    ENDLESS,
    LATE,
    SMALL,
    Command,
    checkpoints,
    distlm,
    files,
    made_up_text,
    rows,
    status,
    tensors,
    train,
    wait_until,
)


def assert_same_run(run, other):
    for key in ("loss", "valid_perplexity"):
        assert rows(run, key) == rows(other, key)
    assert tensors(checkpoints(run)[-1]) == tensors(checkpoints(other)[-1])
    assert tensors(run / "best") == tensors(other / "best")


@pytest.mark.slow
def test_pauses_change_nothing_even_when_the_folders_move(data, unbroken, tmp_path):
    epoch = rows(unbroken, "valid_perplexity")[0][0]
    for pause in (1, 37, 37, epoch, epoch + 1):
        train(data, tmp_path / "run", f"train.max_steps={pause}").ok()
        assert (status(tmp_path / "run")["state"], status(tmp_path / "run")["step"]) == ("paused", pause)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    train(shutil.copytree(data, tmp_path / "data").as_uri(), moved.as_uri()).ok()
    assert_same_run(moved, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    ["softmax=sampled softmax.samples=20", "optimizer=sgd optimizer.lr=0.003", "softmax.precision=bfloat16"],
)
def test_every_mode_learns_and_resumes_bit_for_bit(data, unbroken, tmp_path, mode):
    train(data, tmp_path / "whole", *mode.split()).ok()
    for limit in (33, "null"):
        train(data, tmp_path / "paused", *mode.split(), f"train.max_steps={limit}").ok()
    assert_same_run(tmp_path / "paused", tmp_path / "whole")
    best, plain = (status(run)["best"]["valid_perplexity"] for run in (tmp_path / "whole", unbroken))
    assert best != plain
    assert best < (rows(tmp_path / "whole", "valid_perplexity")[0][1] if "sgd" in mode else 1.1 * plain)
    scored = distlm("eval", tmp_path / "whole", data, "--split", "valid", "--json").json()
    assert scored["perplexity"] == pytest.approx(best, rel=1e-5)


@pytest.mark.slow
def test_late_rows_resume_bit_for_bit_also_at_an_epochs_end(data, tmp_path):
    train(data, tmp_path / "whole", *LATE).ok()
    epoch = rows(tmp_path / "whole", "valid_perplexity")[0][0]
    for limit in (1, 33, epoch, epoch + 1, "null"):
        train(data, tmp_path / "paused", *LATE, f"train.max_steps={limit}").ok()
    assert_same_run(tmp_path / "paused", tmp_path / "whole")
    assert any(".pending." in name for name in tensors(checkpoints(tmp_path / "paused")[-1]))
    scored = distlm("eval", tmp_path / "whole", data, "--split", "valid", "--json").json()
    assert scored["perplexity"] == pytest.approx(
        status(tmp_path / "whole")["best"]["valid_perplexity"], rel=1e-5
    )


@pytest.mark.cluster
@pytest.mark.parametrize("more", ["", "softmax=exact model.tied=false parallel.shard_features=true"])
def test_late_rows_resume_on_other_layouts(data, tmp_path, more):
    settings = [*LATE, *more.split()]
    train(data, tmp_path / "whole", *settings, "train.max_steps=40").ok()
    for limit, layout in [(10, "parallel.data=3"), (20, "parallel.vocab=2"), (40, "parallel.threads=2")]:
        train(data, tmp_path / "moved", *settings, layout, f"train.max_steps={limit}").ok()
    assert dict(rows(tmp_path / "moved", "loss")) == pytest.approx(
        dict(rows(tmp_path / "whole", "loss")), rel=1e-5
    )


@pytest.mark.slow
def test_tensors_may_span_many_pieces(data, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tensors, "PIECE_BYTES", 1000)
    train(data, tmp_path, "train.max_steps=20").ok()
    assert len(list(tmp_path.glob("checkpoints/*/output-*"))) > 5
    monkeypatch.undo()
    train(data, tmp_path).ok()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_signal_during_validation_leaves_it_for_the_resume(data, unbroken, tmp_path, monkeypatch):
    honest = Worker.validate
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "validate", lambda *call: signal.raise_signal(signal.SIGTERM) or honest(*call))
        assert train(data, tmp_path).code == 75
    assert (status(tmp_path)["state"], rows(tmp_path, "valid_perplexity")) == ("paused", [])
    train(data, tmp_path).ok()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_save_that_fails_midway_commits_nothing(data, unbroken, tmp_path, monkeypatch):
    def full(*arguments, **sections):
        raise OSError("No space left on device")

    train(data, tmp_path, "train.max_steps=20").ok()
    with monkeypatch.context() as patch:
        patch.setattr(checkpointing, "commit_model", full)
        result = train(data, tmp_path, "train.max_steps=40")
    assert (result.code, result.err.splitlines()[-1]) == (1, "error: No space left on device")
    assert "resuming from step 20" in train(data, tmp_path).ok().err
    assert_same_run(tmp_path, unbroken)


def flip(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped": lambda folder: flip(next(folder.glob("training.output.mean-*"))),
    "truncated": lambda folder: next(folder.glob("output-*")).write_bytes(b"\0" * 20),
    "missing": lambda folder: next(folder.glob("features-*")).unlink(),
    "manifest-torn": lambda folder: (folder / "manifest.json").write_text("{"),
    "manifest-altered": lambda folder: flip(folder / "manifest.json"),
}


@pytest.fixture(scope="module")
def saved_twice(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("saved") / "run"
    train(data, run, "train.max_steps=40", "checkpoint.every_steps=20").ok()
    return run


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_aloud_or_is_refused(data, unbroken, saved_twice, tmp_path, damage):
    run = shutil.copytree(saved_twice, tmp_path / "run")
    DAMAGE[damage](checkpoints(run)[1])
    hopeless = shutil.copytree(run, tmp_path / "hopeless")
    assert "falling back to the checkpoint of step 20" in train(data, run).ok().err
    assert_same_run(run, unbroken)

    DAMAGE[damage](checkpoints(hopeless)[0])
    before = files(hopeless / "checkpoints")
    train(data, hopeless).refused(checkpoints(hopeless)[1], "no other checkpoint is whole")
    assert files(hopeless / "checkpoints") == before
    assert len(rows(hopeless, "loss")) == 40


def test_a_finished_run_is_left_untouched(data, unbroken):
    before = files(unbroken)
    assert "finished" in train(data, unbroken, "parallel.vocab=2").ok().out
    assert files(unbroken) == before


@pytest.mark.slow
def test_epochs_may_rise_on_a_finished_run(data, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    train(data, run, "train.epochs=3").ok()
    before, after = rows(unbroken, "loss"), rows(run, "loss")
    assert (after[: len(before)], len(after)) == (before, len(before) * 3 // 2)
    assert status(run)["best"]["valid_perplexity"] < status(unbroken)["best"]["valid_perplexity"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "override", ["seed=1", "train.batch_size=7", "model.dropout=0.5", "optimizer.lr=0.5", "train.epochs=1"]
)
def test_a_change_that_alters_the_result_is_refused(data, unbroken, override):
    before = files(unbroken)
    train(data, unbroken, override).refused(override.partition("=")[0], "train.init_from")
    assert files(unbroken) == before


def test_other_data_is_refused(unbroken, tmp_path):
    (tmp_path / "text").write_text(made_up_text(100, seed=1))
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "data").ok()
    train(tmp_path / "data", unbroken).refused("data differs", "train.init_from")


@pytest.mark.slow
def test_a_run_that_lost_its_checkpoints_does_not_start_over(data, tmp_path):
    train(data, tmp_path, "train.max_steps=100").ok()
    shutil.rmtree(tmp_path / "checkpoints")
    before = files(tmp_path)
    train(data, tmp_path).refused("lost its checkpoints", "train.init_from")
    assert files(tmp_path) == before


@pytest.mark.slow
def test_a_lost_status_and_epochs_that_were_never_trained_block_nothing(data, unbroken, tmp_path):
    train(data, tmp_path, "train.max_steps=30").ok()
    train(data, tmp_path, "train.max_steps=30", "train.epochs=20").ok()
    train(data, tmp_path, "train.max_steps=60").ok()
    (tmp_path / "status.json").write_text("")
    train(data, tmp_path).ok()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_closed_terminal_saves(data, tmp_path):
    not_under_nohup = ["env", "--default-signal=HUP"]
    with Command("train", data, "--run", tmp_path, *SMALL, *ENDLESS, prefix=not_under_nohup) as command:
        command.process.stderr.close()
        wait_until(lambda: rows(tmp_path, "valid_perplexity"))
        command.process.send_signal(signal.SIGHUP)
        assert command.process.wait(60) == 75
    assert status(tmp_path)["checkpoint"]["step"] == rows(tmp_path, "loss")[-1][0]
