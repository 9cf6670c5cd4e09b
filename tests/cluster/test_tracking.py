import os
import signal
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mlflow import MlflowClient

from drills import Drill
from hosts import Running
from servers import Mlflow
from support import DISTLM, SMALL, distlm, rows, train

ON = "tracking.enabled=true"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    running = Mlflow(f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/server.db")
    yield running.uri
    running.stop()


def runs_in(uri, experiment):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def assert_mirrored(uri, found, run):
    for key in ("loss", "valid_perplexity"):
        history = MlflowClient(uri).get_metric_history(found.info.run_id, key)
        assert sorted((metric.step, metric.value) for metric in history) == rows(run, key)
    assert found.info.status == "FINISHED"


def test_a_server_gets_each_step_once_through_a_restart(server, data, tmp_path):
    drill = Drill(None, data, tmp_path)
    drill.trap("step", 59)
    drill.start(ON, f"tracking.uri={server}", "tracking.experiment=restart")
    _, pid = drill.caught()
    drill.driver.until(
        lambda: (drill.run / "mlflow.json").exists() and "loss" in runs_in(server, "restart")[0].data.metrics
    )
    os.kill(pid, signal.SIGKILL)
    drill.release()
    assert f"MLflow: {server}" in drill.driver.finish().ok().out
    (found,) = runs_in(server, "restart")
    assert_mirrored(server, found, drill.run)


class Failing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(500)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def broken(how):
    if how == "fails":
        with ThreadingHTTPServer(("127.0.0.1", 0), Failing) as failing:
            threading.Thread(target=failing.serve_forever, daemon=True).start()
            yield failing.server_port
            failing.shutdown()
    else:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            yield silent.getsockname()[1] if how == "hangs" else 9


@pytest.mark.parametrize("how", ["refuses", "fails", "hangs"])
def test_sync_sends_once_what_a_broken_server_missed(server, data, unbroken, tmp_path, how):
    with broken(how) as port:
        settings = [ON, f"tracking.uri=http://127.0.0.1:{port}", f"tracking.experiment={how}"]
        assert f"distlm sync {tmp_path}" in train(data, tmp_path, *settings).ok().err
    assert rows(tmp_path, "loss") == rows(unbroken, "loss")
    failed = distlm("sync", tmp_path)
    assert (failed.code, "is not up to date" in failed.err) == (1, True)

    count = len(rows(tmp_path, "loss") + rows(tmp_path, "valid_perplexity"))
    assert f"sent {count} missing" in distlm("sync", tmp_path, f"tracking.uri={server}").ok().out
    (found,) = runs_in(server, how)
    assert "sent 0 missing" in distlm("sync", tmp_path, f"tracking.uri={server}").ok().out
    assert [each.to_dictionary() for each in runs_in(server, how)] == [found.to_dictionary()]
    assert_mirrored(server, found, tmp_path)


def test_sync_nests_a_sweep(server, data, tmp_path):
    Running([*DISTLM, "train", "-m", data, "--run", tmp_path, *SMALL, "seed=1,2"]).finish().ok()
    distlm("sync", tmp_path, f"tracking.uri={server}", "tracking.experiment=sweep").ok()
    found = {each.info.run_name: each for each in runs_in(server, "sweep")}
    parent = found.pop(tmp_path.name)
    assert sorted(found) == ["seed=1", "seed=2"]
    for name, point in found.items():
        assert point.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert_mirrored(server, point, tmp_path / name)


def test_four_runs_start_together_on_a_new_store(data, tmp_path):
    uri, names = f"sqlite:///{tmp_path}/new/store.db", "wxyz"
    command = [*DISTLM, "train", data, *SMALL, ON, f"tracking.uri={uri}", "--run"]
    for each in [Running([*command, tmp_path / name]) for name in names]:
        assert "warning" not in each.finish().ok().err
    found = {each.info.run_name: each for each in runs_in(uri, "distlm")}
    assert sorted(found) == list(names)
    for name in names:
        assert_mirrored(uri, found[name], tmp_path / name)
