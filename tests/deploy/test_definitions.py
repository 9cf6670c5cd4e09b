"""The files that users deploy with, against the real schemas and tools."""

import gzip
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys

import jsonschema
import pytest
import yaml

from hosts import Running
from servers import Mlflow
from support import ROOT, distlm, shared_data


def documents(name):
    return list(yaml.safe_load_all((ROOT / name).read_text()))


def strict(schema):
    """Kubernetes drops a misspelt field without a word."""
    if isinstance(schema, list):
        return list(map(strict, schema))
    if not isinstance(schema, dict):
        return schema
    closed = (
        {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    )
    return closed | {key: strict(value) for key, value in schema.items()}


def test_the_rayjob_meets_kuberays_schema_and_its_retry_resumes():
    definition = yaml.load(
        gzip.decompress(shared_data("kuberay-rayjob-crd.yaml.gz").read_bytes()), yaml.CSafeLoader
    )
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1")
    validator = jsonschema.Draft4Validator(strict(version["schema"]["openAPIV3Schema"]))
    _, job = documents("cluster/rayjob.yaml")
    validator.validate(job)
    assert not validator.is_valid(job | {"spec": job["spec"] | {"backOffLimit": 1}})

    settings = yaml.safe_load(distlm(*shlex.split(job["spec"]["entrypoint"])[1:], "--cfg", "job").ok().out)
    assert job["spec"]["backoffLimit"] > 0
    assert settings["run"].startswith("s3://")


def test_the_network_policy_covers_every_pod_and_lets_others_reach_only_the_dashboard():
    policy, job = (each["spec"] for each in documents("cluster/rayjob.yaml"))
    cluster, pods = job["rayClusterSpec"], policy["podSelector"]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        assert pods["matchLabels"].items() <= group["template"]["metadata"]["labels"].items()
    among_pods, *from_others = policy["ingress"]
    assert among_pods == {"from": [{"podSelector": pods}]}
    assert [port["port"] for rule in from_others for port in rule["ports"]] == [8265]


def mlflow_of_compose():
    service = documents("docker/compose.yaml")[0]["services"]["mlflow"]
    return service["command"], service["volumes"][0].partition(":")[2]


def mlflow_of_the_cloud():
    (unit,) = documents("cluster/mlflow-server.yaml")[0]["write_files"]
    lines = unit["content"].replace("\\\n", "").splitlines()
    settings = dict(line.split("=", 1) for line in lines if "=" in line)
    return settings["ExecStart"], f"/var/lib/{settings['StateDirectory']}"


class MlflowCommand(Mlflow):
    """A deployed server's own command line, moved to a free port on loopback and to another folder."""

    def __init__(self, command, kept, moved_to, cwd):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{port}"
        arguments = command.partition(" ")[2].replace(f"{kept}/", f"{moved_to}/")
        arguments = arguments.replace("0.0.0.0", "127.0.0.1")
        arguments = arguments.replace("=5000", f"={port}").replace(":5000", f":{port}")
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.running = Running([sys.executable, "-m", "mlflow", *arguments.split()], env, cwd)
        self.running.until(self._answers)


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("definition", [mlflow_of_compose, mlflow_of_the_cloud])
def test_mlflow_keeps_runs_and_artifacts_in_its_lasting_folder(definition, tmp_path_factory):
    from mlflow import MlflowClient

    kept, lost = tmp_path_factory.mktemp("kept"), tmp_path_factory.mktemp("lost")
    server = MlflowCommand(*definition(), kept, cwd=lost)
    try:
        client = MlflowClient(server.uri)
        client.log_text(client.create_run(client.create_experiment("one")).info.run_id, "1", "table.txt")
    finally:
        server.stop()
    assert list(lost.iterdir()) == []
    assert {"mlflow.db", "table.txt"} <= {path.name for path in kept.rglob("*")}


def test_the_clouds_mlflow_is_the_pinned_one():
    (install,) = (each for each in documents("cluster/mlflow-server.yaml")[0]["runcmd"] if "pip" in each)
    assert install.split()[-1] in (ROOT / "requirements.txt").read_text().split()


@pytest.mark.parametrize("script", sorted(ROOT.glob("jobs/*.sh")), ids=lambda path: path.name)
@pytest.mark.parametrize(("given", "seconds"), [([], "900"), (["ray.wait_seconds=1800"], "1800")])
def test_every_job_that_needs_workers_waits_for_new_nodes(script, given, seconds, tmp_path):
    recorder = tmp_path / "distlm"  # Its eval finds no baseline, so the study makes one.
    recorder.write_text('#!/bin/sh\nshift 4\necho "$@"\ncase "$*" in eval*kn5*) exit 2; esac\n')
    recorder.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    jobs = subprocess.check_output([script, "URL", "IN", "OUT", *given], env=env, text=True).splitlines()
    waits = [
        dict(word.split("=", 1) for word in job.split() if "=" in word).get("ray.wait_seconds")
        for job in jobs
        if not job.startswith(("eval", "report"))
    ]
    assert set(waits) == {seconds}


def test_compose_publishes_on_loopback_only_and_needs_a_token():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = ["docker-compose", "--file", ROOT / "docker/compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | {"RAY_AUTH_TOKEN": "x"}))[
        "services"
    ]
    assert sorted(services) == ["head", "mlflow", "worker"]
    assert [port["host_ip"] for each in services.values() for port in each.get("ports", [])] == [
        "127.0.0.1"
    ] * 2
    assert "RAY_AUTH_TOKEN" in subprocess.run(command, capture_output=True, text=True).stderr
