"""The files that users deploy with, against the real schemas and tools."""

import gzip
import json
import os
import shlex
import shutil
import subprocess

import jsonschema
import pytest
import yaml

from support import ROOT, distlm, shared_data


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


@pytest.mark.parametrize("name", ["aws", "gcp", "machines"])
def test_launcher_files_meet_rays_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read(f"cluster/{name}.yaml"))
    validate_config(config)
    assert config["max_workers"] > 1
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"max_worker": 1})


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
    validator, job = (
        jsonschema.Draft4Validator(strict(version["schema"]["openAPIV3Schema"])),
        read("cluster/rayjob.yaml"),
    )
    validator.validate(job)
    assert not validator.is_valid(job | {"spec": job["spec"] | {"backOffLimit": 1}})

    settings = yaml.safe_load(distlm(*shlex.split(job["spec"]["entrypoint"])[1:], "--cfg", "job").ok().out)
    assert job["spec"]["backoffLimit"] > 0
    assert settings["run"].startswith("s3://")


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
