"""The firewall and the bucket policy in cluster/ admit what distlm needs, and no more."""

import json
import os
import shutil
import sys

import pytest
import yaml

from distlm.errors import UserError
from distlm.store.folder import Folder
from distlm.store.run_folder import LogFile

from servers import S3
from support import ROOT

FIREWALL = ROOT / "cluster/firewall.sh"
_LISTEN = """
import os, socket, time
servers = [socket.create_server(("", port)) for port in (0, 6379, 19999, 22, 40022)]
print(servers[0].getsockname()[1], os.getpid(), flush=True)
time.sleep(600)
"""


@pytest.fixture
def firewalled(cluster):
    """The cluster with the firewall on every node, and a host outside it."""
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    nodes = list(cluster.hosts.values())
    outsider = cluster.boot("outsider", None)
    for node in nodes:
        ssh = {"SSH_CONNECTION": f"{outsider.address} 50000 {node.address} 40022"}
        node.run(FIREWALL, *(each.address for each in nodes), "localhost", "fd00::/64", env=ssh).ok()
    yield outsider
    cluster.hosts.pop("outsider").power_off()
    for node in nodes:
        node.run(FIREWALL, "--open").ok()


def reaches(host, other, port):
    return host.run("bash", "-c", f"exec 3<>/dev/tcp/{other.address}/{port}").code == 0


def test_the_firewall_admits_only_the_nodes_and_they_still_train(firewalled, cluster, drill):
    outsider, a, b = firewalled, cluster["a"], cluster["b"]
    drill.start().finish().ok()

    listeners = {host: host.start(sys.executable, "-c", _LISTEN) for host in (a, outsider)}
    random = {
        host: int(each.until(lambda each=each: each.out).split()[0]) for host, each in listeners.items()
    }
    for port in random[a], 6379, 19999:
        assert reaches(b, a, port) and reaches(a, a, port) and not reaches(outsider, a, port)
    assert reaches(outsider, a, 22) and reaches(outsider, a, 40022) and reaches(a, outsider, random[outsider])

    a.run(FIREWALL, "no-such-node").refused("no-such-node")
    assert not reaches(outsider, a, 6379)
    a.run(FIREWALL, outsider.address).ok()
    assert reaches(outsider, a, 6379) and not reaches(b, a, 6379)
    a.run(FIREWALL, "--open").ok()
    assert reaches(b, a, 6379)
    a.signal(int(listeners[a].out.split()[1]), 15)


class S3WithPolicy(S3):
    """The user `node` has only the policy of aws-stack.yaml, for the bucket `corpora`."""

    more_options = "-s3.iam.config=policies.json"

    def start(self):
        stack = yaml.safe_load((ROOT / "cluster/aws-stack.yaml").read_text())
        policy = stack["Resources"]["BucketPolicy"]["Properties"]["PolicyDocument"]
        # Unlike AWS, SeaweedFS checks a listing against its prefix and a batch of deletions against the
        # bucket, and does not count an upload in parts as PutObject.
        listing, objects = policy["Statement"]
        listing["Resource"] = objects["Resource"] = [
            each["Resource"]["Fn::Sub"].replace("${Bucket}", "corpora") for each in (listing, objects)
        ]
        objects["Action"] += ["s3:CreateMultipartUpload", "s3:UploadPart", "s3:CompleteMultipartUpload"]
        users = json.loads((self._folder / "users.json").read_text())
        keys = [{"accessKey": "node", "secretKey": "unimportant"}]
        users["identities"].append({"name": "node", "credentials": keys, "policyNames": ["bucket"]})
        policies = {"policy": {"defaultEffect": "Deny"}, "policies": [{"name": "bucket", "document": policy}]}
        (self._folder / "policies.json").write_text(json.dumps(policies))
        (self._folder / "users.json").write_text(json.dumps(users))
        super().start()


def test_the_bucket_policy_allows_every_operation_in_its_bucket_alone(tmp_path):
    server = S3WithPolicy(tmp_path)
    try:
        server.files.create_dir("other")
        query = f"?endpoint_override=127.0.0.1:{server.port}&scheme=http&region=us-east-1"
        bucket, other = (Folder(f"s3://node:unimportant@{name}{query}") for name in ("corpora", "other"))
        run, large = bucket / "run", os.urandom(24 * 2**20)  # It is uploaded in parts.
        run.put_all({"small": b"1", "folder/large": large})
        log = LogFile(run, "small")
        log.replace(b"1")
        log.append(b"2")
        log.consolidate()
        assert bucket.is_folder() and run.names() == ["folder", "small"]
        assert (run.get("small"), run.get("folder/large")) == (b"12", large)
        run.delete("small")
        run.delete("folder")
        assert run.names() == []
        with pytest.raises(UserError, match="refused"):
            other.put("small", b"1")
    finally:
        server.stop()
