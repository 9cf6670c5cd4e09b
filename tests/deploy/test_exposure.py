"""No file in cluster/ or docker/ opens a port to everyone, or runs MLflow without authentication."""

import re

import pytest
import yaml

from support import ROOT

TEMPLATES = [*ROOT.glob("cluster/*"), *ROOT.glob("docker/*")]
_OPEN = {
    "a rule for every address": r"0\.0\.0\.0/0|::/0",
    "MLflow without authentication": r"mlflow (server|ui)(?!.*--app-name=basic-auth)",
    "a secret that everyone knows": r"(PASSWORD|SECRET_KEY|AUTH_TOKEN)(=|: )[^$]",
    "a firewall rule without a source, which GCP opens to all": r"firewall-rules create(?!.*--source-)",
}


def exposures(name, text):
    lines = re.sub(r"(?m)^\s*#.*", "", text).replace("\\\n", " ")
    yield from (fault for fault, pattern in _OPEN.items() if re.search(pattern, lines))
    for document in yaml.safe_load_all(text) if name.endswith(".yaml") else ():
        provider = document.get("provider", {}).get("type")
        for node in (each["node_config"] for each in document.get("available_node_types", {}).values()):
            if provider == "aws" and not node.get("SecurityGroupIds"):
                yield "a node in Ray's own security group"
            if provider == "gcp" and "subnetworks/distlm" not in str(node.get("networkInterfaces")):
                yield "a node on the default network"
        for role in ("head", "worker") if provider == "local" else ():
            if "firewall.sh" not in document[f"{role}_start_ray_commands"][0]:
                yield "a machine without a firewall"
        for service in document.get("services", {}).values():
            if not all(port.startswith("127.0.0.1:") for port in service.get("ports", ())):
                yield "a port that is published beyond loopback"
        for rule in document.get("spec", {}).get("ingress", ()):
            if not all(peer.get("podSelector") for peer in rule.get("from") or [{}]):
                yield "a port that is open to every pod"


@pytest.mark.parametrize(
    "path", sorted(path for path in TEMPLATES if path.name != "mlflow.env"), ids=lambda path: path.name
)
def test_no_template_lets_everyone_in(path):
    assert list(exposures(path.name, path.read_text())) == []


@pytest.mark.parametrize(
    ("name", "safe", "unsafe"),
    [
        ("cluster/aws-stack.yaml", "{Ref: SshFrom}", "0.0.0.0/0"),
        ("cluster/aws.yaml", "SecurityGroupIds: *group", ""),
        ("cluster/gcp.yaml", "networkInterfaces: *network", ""),
        ("cluster/gcp-setup.sh", "--source-tags=distlm", ""),
        ("cluster/machines.yaml", "- *firewall", ""),
        ("cluster/mlflow-secrets.sh", "=$password", "=password1234"),
        ("cluster/mlflow-server.yaml", "--app-name=basic-auth", ""),
        ("cluster/rayjob.yaml", "podSelector: {matchLabels: {job-name: distlm}}", "namespaceSelector: {}"),
        ("docker/compose.yaml", "--app-name=basic-auth", ""),
        ("docker/compose.yaml", "127.0.0.1:5000:5000", "5000:5000"),
    ],
)
def test_the_check_can_fail(name, safe, unsafe):
    assert len(set(exposures(name, (ROOT / name).read_text().replace(safe, unsafe)))) == 1
