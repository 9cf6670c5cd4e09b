"""A local run talks to nobody, with no help from its environment.

Each command runs under strace in a network namespace of its own. Beside `lo` it has an interface with an
address and the default route, plugged into nothing, which Ray and gloo would pick if they were let.
"""

import ipaddress
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from distlm.runtime.connection import private_ray

from support import SMALL, Command, rows

pytestmark = pytest.mark.slow

_NETWORK = """
set -e
ip link set lo up
ip link add outer type veth peer name unplugged
ip address add 192.0.2.2/24 dev outer
ip link set outer up
ip route add default dev outer
hostname 192.0.2.2
exec "$@"
"""
_CALLS = "bind,listen,connect,sendto,sendmsg,sendmmsg,openat"
_ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')


@pytest.fixture
def traced(tmp_path):
    tools = all(map(shutil.which, ("strace", "ip", "unshare")))
    if not tools or subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("needs strace, iproute2 and the right to make network namespaces")
    strace = [
        "strace",
        "--follow-forks",
        "--seccomp-bpf",
        "-yy",
        f"--trace={_CALLS}",
        "-o",
        tmp_path / "trace",
    ]
    return ["unshare", "--net", "--uts", "sh", "-c", _NETWORK, "sh", *map(str, strace)]


def off_loopback(trace):
    """Calls that listen on, or send to, anything but loopback. A DNS query counts wherever it goes."""

    def is_local(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    found = []
    for line in trace.splitlines():
        addresses = ["".join(groups) for groups in _ADDRESS.findall(line)]
        if not all(map(is_local, addresses)) or "htons(53)" in line:
            found.append(line)
    return found


def test_the_check_can_fail(traced, tmp_path):
    listen = "import socket; socket.create_server(('', 0)); socket.create_server((socket.gethostname(), 0))"
    subprocess.run([*traced, sys.executable, "-c", listen], check=True)
    found = off_loopback((tmp_path / "trace").read_text())
    assert [_ADDRESS.search(line)[1] for line in found] == ["0.0.0.0", "192.0.2.2"]


@pytest.mark.cluster
def test_a_local_run_stays_on_loopback(traced, data, tmp_path):
    # The user's home keeps Ray's guard file as a safety net. The trace shows that it is not the one used.
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Without /dev/shm the workers fall back on gloo, so its sockets are checked too.
    no_shared_memory = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"',
        "sh",
    ]
    arguments = [
        "train",
        data,
        "--run",
        tmp_path / "run",
        *SMALL,
        "parallel.vocab=2",
        "tracking.enabled=true",
    ]
    env = {"PATH": os.environ["PATH"], "HOME": str(home)}
    with Command(*arguments, prefix=[*no_shared_memory, *traced], env=env) as command:
        command.finish().ok()
    trace = (tmp_path / "trace").read_text()
    assert rows(tmp_path / "run", "loss")
    assert (tmp_path / "run/mlflow.json").exists()
    assert trace.count("listen(") > 4
    assert off_loopback(trace) == []
    (opened,) = set(re.findall(r'"([^"]*)/ray_bootstrap_config.yaml", O_RDONLY', trace))
    assert Path(opened) != home
    assert sorted(path.name for path in home.iterdir()) == [".cache", ".local", "ray_bootstrap_config.yaml"]
    assert [path.name for path in (home / ".cache").iterdir()] == ["distlm"]


@pytest.mark.cluster
@pytest.mark.parametrize("prefix", ["a" * 7, "\N{SNOWMAN}" * 7], ids=["the longest", "too long in bytes"])
def test_no_other_user_can_enter_a_private_rays_folder(prefix, monkeypatch):
    import ray

    with tempfile.TemporaryDirectory(prefix=prefix, dir="/tmp") as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        with private_ray(1, 0):
            socket = Path(ray.nodes()[0]["ObjectStoreSocketName"])
            home = Path(ray.get(ray.remote(lambda: os.environ["HOME"]).remote()))
            assert socket.is_socket() and socket.is_relative_to(home)
            assert stat.S_IMODE(home.stat().st_mode) == 0o700
            assert home.parent == Path(parent if prefix.isascii() else "/tmp")
        assert not home.exists()
