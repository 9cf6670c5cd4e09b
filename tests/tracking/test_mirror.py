import json
import signal
import socket

import pytest
from mlflow import MlflowClient

from distlm.tracking import mirror

from support import ENDLESS, SMALL, Command, files, perplexity, rows, train, wait_until

pytestmark = pytest.mark.slow

ON = "tracking.enabled=true"


def only_run(uri, experiment):
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, run


def history(client, run, key):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))


def test_one_run_across_resumes_in_the_default_store(data, first_run):
    folder, result = first_run
    uri = f"sqlite:///{folder}/distlm/mlflow.db"
    assert f"mlflow ui --backend-store-uri {uri}" in result.out
    assert list((folder / "cwd").iterdir()) == []
    _, paused = only_run(uri, "distlm")
    assert (paused.info.status, paused.data.tags["distlm.state"]) == ("KILLED", "paused")

    assert "warning" not in train(data, folder / "run", ON, "train.epochs=3").ok().err
    client, run = only_run(uri, "distlm")
    assert (run.info.run_id, run.info.run_name, run.info.status) == (paused.info.run_id, "run", "FINISHED")
    assert run.data.params["model.hidden"] == "12"
    assert (
        run.data.params["data.fingerprint"] == json.loads((data / "manifest.json").read_text())["fingerprint"]
    )
    assert (run.data.tags["team"], run.data.tags["resumed.train.epochs"]) == ("nlp", "3")
    for key in ("loss", "tokens_per_second", "valid_perplexity"):
        assert history(client, run, key) == rows(folder / "run", key)


def test_a_killed_trainer_is_marked_failed_in_the_environments_store(data, store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the environment")
    run = tmp_path / "run"
    with Command("train", data, "--run", run, *SMALL, *ENDLESS, ON, "train.log_every=50") as command:
        wait_until((run / "mlflow.json").exists)
        assert wait_until(lambda: "loss" in only_run(store, "from the environment")[1].data.metrics)
        command.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not command.descendants())
    client, found = only_run(store, "from the environment")
    assert found.info.status == "FAILED"
    assert history(client, found, "loss") == rows(run, "loss")


def test_a_silent_server_fails_nothing_and_credentials_are_not_kept(data, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_SERVER_WAIT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://me:hunter2@127.0.0.1:{silent.getsockname()[1]}"
        result = train(data, tmp_path, ON, f"tracking.uri='{uri}'").ok()
    assert "is not up to date" in result.err
    assert rows(tmp_path, "loss") == rows(unbroken, "loss")
    assert "hunter2" not in result.out + result.err + str(files(tmp_path))


def test_mlflow_has_what_it_takes_to_compare_runs(data, store, tmp_path):
    settings = [ON, f"tracking.uri={store}", "tracking.experiment=compared", "optimizer.lr=null"]
    train(data, tmp_path / "run", "recipe=demo", *settings).ok()
    found = perplexity(tmp_path / "run", data)
    _, run = only_run(store, "compared")
    params, (dataset,) = run.data.params, run.inputs.dataset_inputs
    assert (params["recipe"], float(params["optimizer.lr"])) == (
        "demo",
        pytest.approx(0.003 * (101 / 256) ** 0.5),
    )
    assert float(params["optimizer.weight_decay"]) > 0 and int(params["parameters"]) > 1000
    assert (dataset.dataset.name, dataset.dataset.digest) == ("data", params["data.fingerprint"])
    assert (run.data.metrics["eval_test_perplexity"], run.info.status) == (found, "FINISHED")


def test_tracking_goes_on_when_its_experiment_is_deleted(data, store, tmp_path, monkeypatch):
    run, client, close = tmp_path / "run", MlflowClient(store), mirror.Mirror.close
    settings = [ON, f"tracking.uri={store}", "tracking.experiment=gone"]
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "gone")

    def delete_first(sender):
        wait_until(lambda: (run / "mlflow.json").exists() and only_run(store, "gone")[1].data.metrics)
        client.delete_experiment(client.get_experiment_by_name("gone").experiment_id)
        return close(sender)

    with monkeypatch.context() as patch:
        patch.setattr(mirror.Mirror, "close", delete_first)
        assert "goes to 'gone-2'" in train(data, run, *settings, "train.max_steps=30").ok().err
    _, found = only_run(store, "gone-2")
    assert (found.info.status, history(client, found, "loss")) == ("KILLED", rows(run, "loss"))

    client.delete_experiment(found.info.experiment_id)
    assert "not up to date" not in train(data, run, *settings, "tracking.log_model=true").ok().err
    _, found = only_run(store, "gone-3")
    assert (found.info.status, history(client, found, "loss")) == ("FINISHED", rows(run, "loss"))
    assert len(client.search_logged_models([found.info.experiment_id])) == 1
    assert client.get_experiment_by_name("gone").lifecycle_stage == "deleted"
