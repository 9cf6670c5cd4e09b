import os

import pytest

from drills import Drill
from hosts import GATEWAY, Cluster, shell
from servers import S3, Gcs
from support import wait_until


@pytest.fixture(scope="session", autouse=True)
def bridge(quiet):
    if "DISTLM_TEST_ISOLATED" not in os.environ:
        pytest.skip("makes hosts and starts servers, so it runs under `make test-cluster` alone")
    shell("ip link add bridge0 up type bridge")
    shell(f"ip address add {GATEWAY}/24 dev bridge0")
    shell("ip link set bridge0 address 02:00:00:00:00:01")  # or it would change as hosts come and go


@pytest.fixture(scope="session")
def small_disk(bridge, tmp_path_factory):
    """Every host has it."""
    folder = tmp_path_factory.mktemp("small")
    shell(f"mount -t tmpfs -o size=2m none {folder}")
    return folder


@pytest.fixture(scope="session")
def hosts(small_disk, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cwd"))
    yield cluster
    cluster.power_off()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server
    server.stop()


@pytest.fixture(scope="module")
def gcs():
    server = Gcs()
    yield server
    server.stop()


def restore(hosts):
    if sorted(hosts.hosts) != ["a", "b", "head"] or not all(each.is_up for each in hosts.hosts.values()):
        hosts.start_head()
        hosts.add("a", "b")


@pytest.fixture
def no_actor_left(hosts):
    yield
    try:
        wait_until(lambda: not hosts.actors(), 30)
    except AssertionError:
        hosts.power_off()
        raise


@pytest.fixture
def cluster(hosts, no_actor_left):
    """A head, and the hosts a and b with two CPUs each."""
    restore(hosts)
    return hosts


@pytest.fixture
def drill(cluster, data, tmp_path):
    return Drill(cluster, data, tmp_path)


@pytest.fixture(scope="session")
def on_two_hosts(hosts, data, tmp_path_factory):
    """The unbroken run."""
    restore(hosts)
    drill = Drill(hosts, data, tmp_path_factory.mktemp("reference"))
    drill.start().finish().ok()
    return drill.run


@pytest.fixture(scope="session")
def without_distlm(tmp_path_factory):
    """An environment in which Python does not find the editable install, unless INSTALLED is set."""
    folder = tmp_path_factory.mktemp("bare")
    hide = """
import os, sys
if "INSTALLED" not in os.environ:
    sys.meta_path[:] = [each for each in sys.meta_path if "distlm" not in repr(each)]
"""
    (folder / "sitecustomize.py").write_text(hide)
    return {"PYTHONPATH": str(folder)}
