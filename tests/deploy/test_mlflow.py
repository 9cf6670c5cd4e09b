"""The templates' MLflow servers, started on loopback with their own command lines and secrets."""

import os
import re
import shutil
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
import requests
import yaml

from hosts import Running
from servers import Mlflow
from support import ROOT, rows, train


def mlflow_of_compose():
    """Return the command, the folder that lasts, the settings of authentication and the file of secrets."""
    compose = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())
    service = compose["services"]["mlflow"]
    files = {f"/{name}": compose["configs"][name]["content"] for name in service["configs"]}
    auth = files[service["environment"]["MLFLOW_AUTH_CONFIG_PATH"]]
    return service["command"], service["volumes"][0].partition(":")[2], auth, service["env_file"]


def mlflow_of_the_cloud():
    written = yaml.safe_load((ROOT / "cluster/mlflow-server.yaml").read_text())["write_files"]
    files = {each["path"]: each["content"] for each in written}
    unit = files["/etc/systemd/system/mlflow.service"].replace("\\\n", "")
    settings = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    auth = files[re.search(r"MLFLOW_AUTH_CONFIG_PATH=(\S+)", unit)[1]]
    return settings["ExecStart"], f"/var/lib/{settings['StateDirectory']}", auth, settings["EnvironmentFile"]


class MlflowCommand(Mlflow):
    """A deployed server's own command line, moved to a free port on loopback and to another folder."""

    def __init__(self, definition, moved_to, cwd, secrets):
        command, kept, auth, secrets_file = definition()
        assert secrets_file.endswith("/mlflow.env")
        (cwd / "auth.ini").write_text(auth.replace(f"{kept}/", f"{moved_to}/"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{port}"
        arguments = command.partition(" ")[2].replace(f"{kept}/", f"{moved_to}/")
        arguments = arguments.replace("0.0.0.0", "127.0.0.1")
        arguments = arguments.replace("=5000", f"={port}").replace(":5000", f":{port}")
        env = os.environ | secrets | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        env["MLFLOW_AUTH_CONFIG_PATH"] = str(cwd / "auth.ini")
        self.running = Running([sys.executable, "-m", "mlflow", *arguments.split()], env, cwd)

    @contextmanager
    def serving(self):
        try:
            self.running.until(self._answers)
            yield self
        finally:
            self.stop()


def new_secrets(home):
    """Run the script where Ray's launcher puts it on a node, and return the variables that it writes."""
    folder = shutil.copytree(ROOT / "cluster", home / "distlm-cluster", ignore=lambda *_: ["mlflow.env"])
    subprocess.run([folder / "mlflow-secrets.sh"], check=True)
    return dict(line.split("=") for line in (folder / "mlflow.env").read_text().splitlines())


def test_the_secrets_are_random_private_and_never_replaced(tmp_path):
    first, second = new_secrets(tmp_path / "first"), new_secrets(tmp_path / "second")
    assert set(first.values()) & set(second.values()) == {"admin"}
    file = tmp_path / "first/distlm-cluster/mlflow.env"
    subprocess.run([file.with_name("mlflow-secrets.sh")], check=True)
    assert first["MLFLOW_TRACKING_PASSWORD"] in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("definition", [mlflow_of_compose, mlflow_of_the_cloud])
def test_mlflow_refuses_strangers_and_tracks_a_nodes_run(definition, data, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setattr("distlm.tracking.mirror._SERVER_WAIT_SECONDS", 120)  # The machine may be busy.
    home, kept, lost, run = (tmp_path / name for name in ("home", "kept", "lost", "run"))
    kept.mkdir()
    lost.mkdir()
    secrets = new_secrets(home)
    on_a_node = ["bash", "-c", "source ~/distlm-cluster/node.env; env"]
    for line in subprocess.check_output(on_a_node, env={"HOME": home}, text=True).splitlines():
        if line.startswith("MLFLOW_"):
            monkeypatch.setenv(*line.split("=", 1))

    with MlflowCommand(definition, kept, lost, secrets).serving() as server:
        for method, path in (
            ("GET", "/"),
            ("GET", "/api/2.0/mlflow/experiments/get?experiment_id=0"),
            ("POST", "/api/2.0/mlflow/users/create"),
            ("PUT", "/api/2.0/mlflow-artifacts/artifacts/0/table.txt"),
        ):
            for login in None, ("admin", "a wrong password"):
                assert requests.request(method, server.uri + path, auth=login).status_code == 401

        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
        result = train(data, run, "tracking.enabled=true").ok()
        assert "warning" not in result.err
        client = MlflowClient(server.uri)
        (tracked,) = client.search_runs([client.get_experiment_by_name("distlm").experiment_id])
        assert tracked.info.status == "FINISHED"
        assert len(client.get_metric_history(tracked.info.run_id, "loss")) == len(rows(run, "loss"))
        client.log_text(tracked.info.run_id, "1", "table.txt")

    assert [path.name for path in lost.iterdir()] == ["auth.ini"]
    assert {"mlflow.db", "basic_auth.db", "table.txt"} <= {path.name for path in kept.rglob("*")}
    stored = [path.read_bytes() for path in (*run.rglob("*"), *kept.rglob("*")) if path.is_file()]
    printed = result.out + result.err + server.running.out + server.running.err
    for name in "MLFLOW_TRACKING_PASSWORD", "MLFLOW_FLASK_SERVER_SECRET_KEY":
        assert not any(secrets[name].encode() in each for each in (*stored, printed.encode()))


@pytest.mark.slow
@pytest.mark.cluster
def test_mlflow_has_no_default_password(tmp_path):
    server = MlflowCommand(mlflow_of_the_cloud, tmp_path, tmp_path, {"MLFLOW_FLASK_SERVER_SECRET_KEY": "key"})
    try:
        result = server.running.finish(120)
    finally:
        server.stop()
    assert result.code and "MLFLOW_AUTH_ADMIN_PASSWORD" in result.err


def test_the_clouds_mlflow_is_the_pinned_one():
    commands = yaml.safe_load((ROOT / "cluster/mlflow-server.yaml").read_text())["runcmd"]
    (pin,) = (each for each in (ROOT / "requirements.txt").read_text().split() if each.startswith("mlflow=="))
    assert any(each.endswith(f"""'{pin.replace("==", "[auth]==")}'""") for each in commands)
