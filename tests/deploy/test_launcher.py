"""The files for Ray's launcher, through Ray's own code. No cloud's SDK is loaded, so none is called."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

import jsonschema
import pytest
import yaml

from distlm.runtime.probes import differences, versions

from support import ROOT


def launcher_file(name):
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text()))


def node_configs(config):
    return {name: each["node_config"] for name, each in config["available_node_types"].items()}


@pytest.fixture
def rays_module_for(monkeypatch):
    """Import the module with which Ray fills in a cloud's file, over stand-ins for the cloud's SDK."""
    sdks = """boto3 boto3.exceptions boto3.resources boto3.resources.base botocore botocore.client
        botocore.config botocore.exceptions googleapiclient googleapiclient.discovery googleapiclient.errors
        google_auth_httplib2 httplib2 google.oauth2 google.oauth2.credentials"""
    for name in sdks.split():
        monkeypatch.setitem(sys.modules, name, MagicMock(__version__="2"))
    yield lambda cloud: importlib.import_module(f"ray.autoscaler._private.{cloud}.config")
    for name in list(sys.modules):
        if name.startswith(("ray.autoscaler._private.aws", "ray.autoscaler._private.gcp")):
            del sys.modules[name]


@pytest.mark.parametrize("name", ["aws", "gcp", "machines"])
def test_launcher_files_meet_rays_schema(name):
    from ray.autoscaler._private.util import validate_config

    config = launcher_file(name)
    validate_config(config)
    assert config["max_workers"] > 1
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"max_worker": 1})


def test_the_head_of_your_own_machines_gets_a_key_and_each_machine_admits_the_others():
    from ray.autoscaler._private.commands import _set_up_config_for_head_node

    provider = MagicMock(prepare_for_head_node=lambda config: config)
    config, copy = _set_up_config_for_head_node(launcher_file("machines"), provider, False, False)
    with copy:
        assert yaml.safe_load(Path(copy.name).read_text())["auth"]["ssh_private_key"] in config["file_mounts"]
    nodes = [config["provider"]["head_ip"], *config["provider"]["worker_ips"]]
    for role in "head", "worker":
        assert config[f"{role}_start_ray_commands"][0].endswith(" ".join(["firewall.sh", *nodes]))


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
@pytest.mark.parametrize(("worker", "node_type"), [({"CPU": 1}, "spot"), ({"CPU": 1, "GPU": 1}, "gpu")])
def test_the_autoscaler_starts_a_gpu_node_only_for_a_gpu_worker(cloud, worker, node_type):
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil

    types = {
        name: NodeTypeConfig(name, each["min_workers"], each["max_workers"], resources=each["resources"])
        for name, each in launcher_file(cloud)["available_node_types"].items()
    }
    wanted = ResourceRequestUtil.group_by_count([ResourceRequestUtil.make(worker)] * 4)
    reply = ResourceDemandScheduler().schedule(SchedulingRequest(True, types, resource_requests=wanted))
    assert {launch.instance_type for launch in reply.to_launch} == {node_type}


def test_aws_nodes_get_the_stacks_profiles_and_its_group_unchanged(rays_module_for, monkeypatch):
    stack = yaml.safe_load((ROOT / "cluster/aws-stack.yaml").read_text())["Resources"]
    made = {name: each["Properties"] for name, each in stack.items()}
    rules = made["Group"]["SecurityGroupIngress"]
    assert [(rule["FromPort"], rule["ToPort"]) for rule in rules] == [(22, 22)]
    assert made["BetweenNodes"]["SourceSecurityGroupId"] == made["BetweenNodes"]["GroupId"]

    config, aws, ec2 = launcher_file("aws"), rays_module_for("aws"), MagicMock()
    group = MagicMock(vpc_id="vpc")
    subnet = MagicMock(state="available", vpc_id="vpc", availability_zone="us-west-2a")
    ec2.subnets.all.return_value = ec2.subnets.filter.return_value = [subnet]
    monkeypatch.setattr(aws, "_resource", lambda *_: ec2)
    ec2.security_groups.filter.return_value = []  # The stack has not been deployed.
    with pytest.raises(AssertionError):
        aws._configure_subnet(config)
    ec2.security_groups.filter.return_value = [group]
    nodes = node_configs(aws._configure_security_group(aws._configure_subnet(config)))
    assert all(node["SecurityGroupIds"] == ["YOUR_SECURITY_GROUP"] for node in nodes.values())
    group.authorize_ingress.assert_not_called()
    ec2.meta.client.create_security_group.assert_not_called()
    for name, node in nodes.items():
        profile = made["HeadProfile" if name == "head" else "NodeProfile"]
        assert node["IamInstanceProfile"] == {"Name": profile["InstanceProfileName"]}


def test_gcp_nodes_get_the_network_and_accounts_that_the_script_makes(rays_module_for, tmp_path):
    (tmp_path / "gcloud").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "gcloud").chmod(0o755)
    script = [ROOT / "cluster/gcp-setup.sh", "YOUR_PROJECT", "bucket", "203.0.113.7/32"]
    calls = subprocess.check_output(script, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    among_nodes, from_outside = (line.split() for line in calls.splitlines() if "firewall-rules" in line)
    assert "--source-tags=distlm" in among_nodes and "--source-ranges" not in str(among_nodes)
    assert "--allow=tcp:22" in from_outside

    compute = MagicMock()  # Left to choose, Ray takes the region's first subnet.
    compute.subnetworks().list().execute.return_value = {"items": [{"selfLink": "default"}]}
    config = rays_module_for("gcp")._configure_subnet(launcher_file("gcp"), compute)
    for name, node in node_configs(config).items():
        (interface,), (account,), (tag,) = (
            node["networkInterfaces"],
            node["serviceAccounts"],
            node["tags"]["items"],
        )
        *_, region, _, subnet = interface["subnetwork"].split("/")
        assert f"subnets create {subnet} --network=distlm --region={region} " in calls
        assert f"--target-tags={tag}" in among_nodes
        grants = [line for line in calls.splitlines() if f"serviceAccount:{account['email']}" in line]
        assert "gs://bucket" in grants[0] and (len(grants) == 1 or name == "head")


@pytest.mark.parametrize(
    ("addresses", "is_allowed"),
    [("203.0.113.7/32", True), ("10.0.0.0/8", True), ("0.0.0.0/0", False), ("128.0.0.0/1", False)],
)
def test_neither_cloud_can_be_told_to_open_ssh_to_everyone(addresses, is_allowed, tmp_path):
    parameter = yaml.safe_load((ROOT / "cluster/aws-stack.yaml").read_text())["Parameters"]["SshFrom"]
    assert bool(re.fullmatch(parameter["AllowedPattern"], addresses)) == is_allowed

    (tmp_path / "gcloud").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "gcloud").chmod(0o755)
    script = [ROOT / "cluster/gcp-setup.sh", "project", "bucket", f"198.51.100.1,{addresses}"]
    result = subprocess.run(script, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, capture_output=True)
    assert (result.returncode, bool(result.stdout)) == ((0, True) if is_allowed else (2, False))


def wheel(folder, name, version, requires=""):
    """Make a package that has only metadata."""
    folder.mkdir(parents=True, exist_ok=True)
    contents = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as file:
        for part, text in contents.items():
            file.writestr(f"{name}-{version}.dist-info/{part}", text)
    with (folder / "index.html").open("a") as index:
        index.write(f'<a href="{path.name}">{path.name}</a>')


def install_node(home, has_gpu, filled_in=True):
    """Run the script with the real pip, on two indexes in `home`. Return its result and its environment."""
    shutil.copytree(ROOT / "cluster", home / "distlm-cluster")
    settings = home / "distlm-cluster/node.env"
    if filled_in:
        text = settings.read_text().replace("YOUR_TORCH_INDEX", (home / "cpu").as_uri())
        settings.write_text(text.replace("YOUR_MLFLOW_ADDRESS", "mlflow"))
    (home / "distlm-pins.txt").write_text("torch==2.0\n")
    wheel(home / "distlm-dist", "distlm", "1", "Requires-Dist: torch\n")
    for version in "2.0", "3.0":
        wheel(home / "default/torch", "torch", version)
        wheel(home / "cpu/torch", "torch", f"{version}+cpu")
    (home / "bin").mkdir()
    programs = {name: shutil.which(name) for name in ("bash", "grep")} | {"python3": sys.executable}
    for name, target in (programs | ({"nvidia-smi": shutil.which("true")} if has_gpu else {})).items():
        (home / "bin" / name).symlink_to(target)
    env = {"HOME": home, "PATH": str(home / "bin"), "PIP_INDEX_URL": (home / "default").as_uri()}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    (command,) = launcher_file("machines")["worker_setup_commands"]
    return subprocess.run(["bash", "-c", command], env=env, capture_output=True, text=True), env


@pytest.mark.slow
@pytest.mark.cluster
def test_only_gpu_nodes_install_cudas_torch_and_the_driver_accepts_both_builds(tmp_path, monkeypatch):
    found = []
    for has_gpu, build in (False, "2.0+cpu"), (True, "2.0"):
        result, env = install_node(tmp_path / build.replace("+", "-"), has_gpu)
        assert result.returncode == 0, result.stderr
        show = "source ~/.bashrc; python -c 'import os; print(os.environ[\"MLFLOW_TRACKING_URI\"])'"
        assert subprocess.check_output(["bash", "-c", show], env=env) == b"http://mlflow:5000\n"
        (installed,) = env["HOME"].glob("distlm/lib/*/site-packages/torch-*")
        assert installed.name == f"torch-{build}.dist-info"
        with monkeypatch.context() as patch:
            patch.syspath_prepend(installed.parent)
            found.append(versions.__wrapped__())
    assert differences(*found) == []
    assert len(differences(found[0], versions())) == 1


def test_a_node_names_a_setting_that_is_not_filled_in(tmp_path):
    result, _ = install_node(tmp_path, has_gpu=False, filled_in=False)
    assert result.returncode == 2 and "YOUR_TORCH_INDEX" in result.stderr
    assert not (tmp_path / "distlm").exists()
