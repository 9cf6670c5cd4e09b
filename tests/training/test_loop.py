import json
import math
import shutil

import pytest
import yaml

from distlm.training.worker import Worker

from support import checkpoints, distlm, files, made_up_text, manifest, rows, status, tensors, train


def test_a_run_learns_and_records_it(data, unbroken):
    tokens = json.loads((data / "manifest.json").read_text())["splits"]["train"]["tokens"]
    epoch = math.ceil(tokens / 101)
    losses, perplexities = rows(unbroken, "loss"), rows(unbroken, "valid_perplexity")
    assert [step for step, _ in losses] == list(range(1, 2 * epoch + 1))
    assert [step for step, _ in perplexities] == [epoch, 2 * epoch]
    assert perplexities[-1][1] < 0.7 * math.exp(losses[0][1])  # The first loss is the unigram's.
    seconds = [0] + [value for _, value in rows(unbroken, "train_seconds")]
    assert rows(unbroken, "tokens_per_second")[4][1] == pytest.approx(101 / (seconds[5] - seconds[4]))
    assert yaml.safe_load((unbroken / "config.yaml").read_text())["model"]["hidden"] == 12
    found = status(unbroken)
    assert (found["state"], found["step"], found["restarts"]) == ("finished", 2 * epoch, 0)
    assert (found["layout"]["vocab"], found["layout"]["data"], found["workers"][0]["rank"]) == (1, 1, 0)


@pytest.mark.slow
def test_a_row_is_the_mean_since_the_row_before(data, unbroken, tmp_path):
    train(data, tmp_path, "train.log_every=10", "train.max_steps=15").ok()
    train(data, tmp_path, "train.log_every=10", "train.max_steps=20").ok()
    single = [loss for _, loss in rows(unbroken, "loss")]
    assert dict(rows(tmp_path, "loss")) == pytest.approx(
        {10: sum(single[:10]) / 10, 20: sum(single[10:20]) / 10}
    )


@pytest.mark.slow
def test_validating_and_saving_change_nothing(data, unbroken, tmp_path):
    train(data, tmp_path, "validation.every_steps=17", "checkpoint.every_steps=13").ok()
    assert rows(tmp_path, "loss") == rows(unbroken, "loss")
    assert len(checkpoints(tmp_path)) == len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.slow
def test_early_stopping_keeps_the_best_and_ignores_pauses(data, tmp_path):
    overfit = [
        "model.hidden=64",
        "model.dropout=0",
        "optimizer.weight_decay=0",
        "train.epochs=60",
        "train.patience=1",
    ]
    overfit += ["validation.every_steps=20"]
    assert "stopping early" in train(data, tmp_path / "whole", *overfit).ok().err
    scores, found = rows(tmp_path / "whole", "valid_perplexity"), status(tmp_path / "whole")
    best_step, best = min(scores, key=lambda score: score[1])
    epoch = found["total_steps"] // 60
    assert found["state"] == "finished"
    assert found["step"] == min(step for step, _ in scores if step >= best_step + epoch)
    measured = distlm("eval", tmp_path / "whole", data, "--split", "valid", "--json").json()
    assert measured["perplexity"] == pytest.approx(best, rel=1e-5)

    for pause in (best_step, best_step + 33, None):
        train(data, tmp_path / "paused", *overfit, f"train.max_steps={pause or 'null'}").ok()
    assert rows(tmp_path / "paused", "valid_perplexity") == scores
    assert tensors(tmp_path / "paused/best") == tensors(tmp_path / "whole/best")

    train(data, tmp_path / "whole", *overfit, "train.epochs=61").ok()
    assert status(tmp_path / "whole")["step"] >= found["step"] + epoch


@pytest.mark.slow
def test_validation_can_use_a_fixed_subset(data, tmp_path):
    train(data, tmp_path, "validation.max_tokens=300", "optimizer.lr=1e-30", "optimizer.weight_decay=0").ok()
    (_, first), (_, second) = rows(tmp_path, "valid_perplexity")
    full = distlm("eval", tmp_path, data, "--split", "valid", "--json").json()["perplexity"]
    assert first == second == pytest.approx(full, rel=0.2)
    assert first != pytest.approx(full, rel=1e-4)


@pytest.mark.slow
def test_max_time_pauses_after_some_progress(data, tmp_path):
    assert "paused" in train(data, tmp_path, "train.max_time=0.001").ok().out
    assert (status(tmp_path)["state"], status(tmp_path)["step"]) == ("paused", 1)


def test_training_without_a_validation_split(tmp_path):
    (tmp_path / "text").write_text(made_up_text(4))
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "data", "split.valid=0", "split.test=0").ok()
    assert "no validation split" in train(tmp_path / "data", tmp_path / "run").ok().err
    assert distlm("eval", tmp_path / "run", tmp_path / "text", "--json").json()["perplexity"] > 1
    distlm("eval", tmp_path / "run", tmp_path / "data").refused("test split", "empty")


@pytest.mark.slow
def test_a_real_divergence_stops_the_run(data, tmp_path):
    result = train(data, tmp_path, "optimizer=sgd", "optimizer.lr=1e18", "optimizer.weight_decay=0")
    assert result.code == 1
    assert "diverged" in result.err.splitlines()[-1]
    assert all(math.isfinite(loss) for _, loss in rows(tmp_path, "loss"))
    train(data, tmp_path).ok()  # Nothing was saved, so the folder accepts other settings.


@pytest.mark.parametrize("length", ["train.epochs=2", "train.tokens=101"])
def test_a_run_that_grows_far_worse_than_its_start_fails_at_once(data, tmp_path, length):
    result = train(data, tmp_path, "optimizer.lr=5", "optimizer.warmup_steps=0", length)
    assert (result.code, status(tmp_path)["state"], status(tmp_path)["best"]) == (1, "failed", None)
    assert "diverged" in result.err and "optimizer.lr" in result.err.splitlines()[-1]
    assert 0 < len(rows(tmp_path, "loss")) < 10 and not (tmp_path / "best").exists()


def test_a_warm_start_is_judged_against_its_own_start(data, unbroken, tmp_path):
    train(data, tmp_path, f"train.init_from={unbroken}", "train.batch_size=2000", "train.max_steps=1").ok()
    ((_, first),) = rows(tmp_path, "loss")
    assert (
        first
        < manifest(checkpoints(tmp_path)[0])["training"]["start_loss"]
        < rows(unbroken, "loss")[0][1] - 0.3
    )


@pytest.mark.slow
def test_a_resume_lowers_the_rate_from_the_last_good_checkpoint(data, tmp_path):
    rising = "optimizer.lr=8", "optimizer.warmup_steps=1000", "train.epochs=150", "checkpoint.every_steps=20"
    failure = train(data, tmp_path, *rising).err.splitlines()[-1]
    before, saved = rows(tmp_path, "loss"), status(tmp_path)["checkpoint"]["step"]
    assert f"the checkpoint of step {saved} is kept" in failure and 0 < saved < len(before)

    alone = "--run", tmp_path, "parallel.vocab=1", "parallel.data=1", f"train.max_steps={saved + 150}"
    distlm("train", *alone, "optimizer.lr=9").refused("optimizer.lr was 8")
    distlm("train", *alone, "optimizer.lr=0.2").ok()
    distlm("train", *alone).ok()
    after = rows(tmp_path, "loss")
    assert after[:saved] == before[:saved] and sum(loss for _, loss in after[-20:]) / 20 < before[0][1]
    assert manifest(tmp_path)["changes"] == [{"step": saved, "key": "optimizer.lr", "from": 8, "to": 0.2}]


@pytest.mark.slow
@pytest.mark.parametrize("poisoned_after", [24, 30], ids=["between-saves", "at-a-save"])
def test_non_finite_weights_never_replace_a_good_checkpoint(
    data, unbroken, tmp_path, monkeypatch, poisoned_after
):
    honest = Worker.train

    def poisoning(self, steps):
        stretch = honest(self, steps)
        if steps[-1] == poisoned_after:
            self._shard.output.table.value[3] = math.nan
        return stretch

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "train", poisoning)
        patch.setattr("distlm.runtime.group.STRETCH_SECONDS", 0)
        result = train(data, tmp_path, "checkpoint.every_steps=10")
    assert result.code == 1
    assert "the checkpoint of step 20 is kept" in result.err.splitlines()[-1]
    assert status(tmp_path)["state"] == "failed"
    train(data, tmp_path).ok()
    assert rows(tmp_path, "loss") == rows(unbroken, "loss")
    assert status(tmp_path)["restarts"] == 1


@pytest.mark.slow
def test_init_from_starts_at_another_runs_weights(data, unbroken, tmp_path):
    train(data, tmp_path / "a", f"train.init_from={unbroken}", "seed=1", "train.max_steps=1").ok()
    assert rows(tmp_path / "a", "loss")[0][1] < rows(unbroken, "loss")[0][1] - 0.3
    train(data, tmp_path / "b", f"train.init_from={unbroken}", "model.hidden=5").refused("model.hidden=12")


@pytest.mark.slow
def test_mistakes_leave_no_run_folder(data, tmp_path):
    run = tmp_path / "run"
    train(tmp_path / "absent", run).refused("absent", "does not exist")
    train(tmp_path, run).refused("not prepared data", "distlm prepare")
    train(data, run, "parallel.vocab=1000").refused("parallel.vocab=1000", "more shards than")
    train(data, run, "optimizer.weight_decay=100").refused("optimizer.weight_decay")
    train(data, run, "ray.address=127.0.0.1:9").refused("ray.address=127.0.0.1:9")
    distlm("train", data).refused("--run")
    distlm("status", run).refused("does not exist")
    assert not run.exists()


@pytest.mark.parametrize(
    "name",
    ["status.json", "mlflow.json", "config.yaml", "metrics.jsonl", "manifest.json", "evaluations/test.json"],
)
def test_the_users_own_files_are_not_replaced(data, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"state": "mine", "heartbeat": 1}')
    before = files(tmp_path)
    train(data, tmp_path).refused(name.partition("/")[0])
    assert files(tmp_path) == before


@pytest.mark.slow
def test_control_characters_in_names_do_not_reach_the_terminal(data, tmp_path):
    run = tmp_path / "a\x1b[2J\rb"
    results = [
        train(shutil.copytree(data, tmp_path / "c\x1b]0;d\x07"), run, "train.max_steps=1").ok(),
        distlm("status", run).ok(),
        distlm("report", run, "--out", tmp_path / "e\x9b").ok(),
        distlm("eval", run, run / "absent\x1b"),
    ]
    for result in results:
        shown = result.out + result.err
        assert r"a\x1b[2J\rb" in shown and shown.replace("\n", "").isprintable()


def test_other_folders_are_not_taken_over(data, tmp_path):
    (tmp_path / "mine/checkpoints").mkdir(parents=True)
    train(data, tmp_path / "mine").refused("not a run folder")
    copy = shutil.copytree(data, tmp_path / "data")
    train(data, copy).refused("a data folder")
    assert files(copy) == files(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ("", "vocab.max_size"),
        ("train.batch_size=200000", "lower train.batch_size"),
        ("model.subwords=true model.buckets=2000000", "lower model.buckets"),
    ],
)
def test_a_shortage_of_memory_names_the_setting_at_fault(data, tmp_path, monkeypatch, settings, cure):
    monkeypatch.setattr(Worker, "__init__", lambda *_: bytearray(2**60))
    result = train(data, tmp_path, *settings.split())
    assert (result.code, "the worker ran out of memory" in result.err) == (1, True)
    assert cure in result.err.splitlines()[-1] and cure in status(tmp_path)["error"]
