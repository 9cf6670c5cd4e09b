"""The files that users deploy with, against the real schemas and tools."""

import gzip
import json
import os
import resource
import shlex
import shutil
import socket
import subprocess
import sys

import jsonschema
import pytest
import yaml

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


@pytest.mark.slow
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


@pytest.mark.parametrize("script", sorted(ROOT.glob("jobs/*.sh")), ids=lambda path: path.name)
@pytest.mark.parametrize(("given", "seconds"), [([], "900"), (["ray.wait_seconds=1800"], "1800")])
def test_every_job_that_needs_workers_waits_for_new_nodes(script, given, seconds, tmp_path):
    recorder = tmp_path / "distlm"  # Its eval finds no baseline, so the study makes one.
    recorder.write_text('#!/bin/sh\nshift 4\necho "$@"\ncase "$*" in eval*kn5*) exit 2; esac\n')
    recorder.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [script, "URL", "IN", "OUT", "train.tokens=1M", *given]
    jobs = subprocess.check_output(command, env=env, text=True).splitlines()
    waits = [
        dict(word.split("=", 1) for word in job.split() if "=" in word).get("ray.wait_seconds")
        for job in jobs
        if not job.startswith(("eval", "report"))
    ]
    assert set(waits) == {seconds}


def test_compose_publishes_on_loopback_only_and_needs_its_secrets(tmp_path):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    for name in "cluster", "docker":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=lambda *_: ["mlflow.env"])
    command = ["docker-compose", "--file", tmp_path / "docker/compose.yaml", "config", "--format", "json"]
    env = os.environ | {"RAY_AUTH_TOKEN": "x"}
    refused = subprocess.run(command, env=env, capture_output=True, text=True)
    assert refused.returncode and "mlflow.env" in refused.stderr
    subprocess.run([tmp_path / "cluster/mlflow-secrets.sh"], check=True)
    assert "RAY_AUTH_TOKEN" in subprocess.run(command, capture_output=True, text=True).stderr

    services = json.loads(subprocess.check_output(command, env=env))["services"]
    assert sorted(services) == ["head", "mlflow", "worker"]
    published = [port["host_ip"] for each in services.values() for port in each.get("ports", [])]
    assert published == ["127.0.0.1"] * 2
    password = services["mlflow"]["environment"]["MLFLOW_AUTH_ADMIN_PASSWORD"]
    for node in services["head"], services["worker"]:
        assert node["environment"]["MLFLOW_TRACKING_PASSWORD"] == password
        assert node["ulimits"] == {"nofile": 65536}


@pytest.mark.parametrize("hard", [2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]], ids=["low", "ours"])
def test_the_batch_script_raises_the_limit_on_open_files_on_every_node(hard, tmp_path):
    stand_ins = {
        "ray": '[ "$1" != start ] || { ulimit -Sn >>limits; exec sleep 60; }',
        "srun": 'ulimit -Sn 1024; shift 4; exec "$@"',
        "python": "echo 127.0.0.1",
        "distlm": 'until [ "$(wc -l <limits)" -eq 2 ]; do sleep 0.05; done',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "limits").touch()
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "1", "SLURMD_NODENAME": "a"}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    limited = ["bash", "-c", f'ulimit -Sn 1024; ulimit -Hn {hard}; exec bash "$0"']
    subprocess.run([*limited, ROOT / "cluster/train.sbatch"], env=env, cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "limits").read_text().split() == [str(min(hard, 65536))] * 2


def test_submit_does_not_blame_the_token_when_no_server_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
        command = [sys.executable, "-m", "distlm", "submit", "--address", address, "--", "status", "run"]
        result = subprocess.run(command, env=env | {"RAY_AUTH_MODE": "token"}, capture_output=True, text=True)
    assert result.returncode == 2 and "nothing answers" in result.stderr
