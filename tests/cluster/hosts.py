"""Ray nodes on separate hosts: each has its own network, name, processes, /run and /dev/shm.

Hosts share the rest of the file system, and a bridge. As on Debian, a host's name resolves to loopback.
"""

import itertools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support import DISTLM, Result, wait_until

GATEWAY = "10.77.0.1"
QUICK_VERDICTS = {  # Ray's own settings take about a minute to give a silent node up
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "15",
}
_BOOT = """
set -e
hostname {name}
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
printf '127.0.0.1 localhost\\n127.0.1.1 {name}\\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
ip link set lo up
echo up
sleep infinity & wait
"""
_NUMBERS = itertools.count(2)


def shell(line):
    subprocess.run(line.split(), check=True)


class Running:
    """A command whose output can be read while it runs."""

    def __init__(self, command, env=None, cwd=None):
        self._files = [tempfile.NamedTemporaryFile("a") for _ in range(2)]  # noqa: SIM115
        out, err = self._files
        self.process = subprocess.Popen(list(map(str, command)), env=env, cwd=cwd, stdout=out, stderr=err)

    @property
    def out(self):
        return Path(self._files[0].name).read_text()

    @property
    def err(self):
        return Path(self._files[1].name).read_text()

    def until(self, condition, seconds=180):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.out + self.err
            return value

        try:
            return wait_until(met, seconds)
        except AssertionError:
            print(self.out, self.err)
            raise

    def says(self, text):
        self.until(lambda: text in self.out + self.err)

    def finish(self, seconds=300):
        self.until(lambda: self.process.poll() is not None, seconds)
        return Result(self.process.returncode, self.out, self.err)


class Host:
    def __init__(self, name, env, folder):
        number = next(_NUMBERS)
        self.name, self.env, self._folder = name, env, folder
        self.address, self._port = f"10.77.0.{number}", f"port{number}"
        isolate = "unshare --net --uts --mount --pid --fork --kill-child --mount-proc bash -c"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._holder = subprocess.Popen([*isolate.split(), _BOOT.format(name=name)], **pipes)
        assert self._holder.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(self._holder.pid).children()
        shell(f"ip link add {self._port} master bridge0 up type veth peer name eth0 netns {self._init.pid}")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0").ok()
        self.run("ip", "link", "set", "eth0", "up").ok()

    @property
    def is_up(self):
        return self._holder.poll() is None

    def start(self, *command, env=None):
        enter = f"nsenter --target {self._init.pid} --net --uts --mount --pid --wd=/"
        return Running([*enter.split(), "env", "--chdir", self._folder, *command], self.env | (env or {}))

    def run(self, *command, env=None):
        return self.start(*command, env=env).finish()

    def distlm(self, *arguments, env=None):
        return self.start(*DISTLM, *arguments, env=env)

    def signal(self, pid, number):
        """`pid` is as the host knows it."""
        self.run("bash", "-c", f"kill -{int(number)} {pid}").ok()

    def actors(self):
        mine = os.readlink(f"/proc/{self._init.pid}/ns/net")
        found = []
        for process in psutil.process_iter(["cmdline"]):
            try:
                if "".join(process.info["cmdline"] or []).startswith("ray::WorkerActor"):
                    found += [process] * (os.readlink(f"/proc/{process.pid}/ns/net") == mine)
            except OSError:
                continue
        return found

    def isolate(self, state):
        """Isolated hosts lose each other's packets, and still reach the rest."""
        shell(f"bridge link set dev {self._port} isolated {'on' if state else 'off'}")

    def limit(self, rate):
        shaper = f"root tbf rate {rate} burst 256kb latency 50ms"
        self.run("tc", *f"qdisc add dev eth0 {shaper}".split()).ok()

    def power_off(self):
        """Its peers get no goodbye."""
        if self.is_up:
            shell(f"ip link delete {self._port}")
            self._init.send_signal(signal.SIGKILL)
            self._holder.communicate()


class Cluster:
    """A head that takes no workers, and hosts that do."""

    def __init__(self, folder):
        self.folder, self.hosts = folder, {}
        self.env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        self.env |= QUICK_VERDICTS | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": "/run",
        }

    def __getitem__(self, name):
        return self.hosts[name]

    @property
    def head(self):
        return self["head"]

    @property
    def address(self):
        return f"{self.head.address}:6379"

    @property
    def dashboard(self):
        return f"http://{self.head.address}:8265"

    def start_head(self, dashboard=False, env=None):
        self.power_off()
        options = ["--head", f"--include-dashboard={dashboard}", "--dashboard-host=0.0.0.0", "--num-cpus=0"]
        self._start_ray(self.boot("head", env), *options).finish().ok()

    def add(self, *names, cpus=2, env=None, prepare=lambda host: None):
        hosts = [self.boot(name, env) for name in names]
        for host in hosts:
            prepare(host)
        for each in [
            self._start_ray(host, f"--address={self.address}", f"--num-cpus={cpus}") for host in hosts
        ]:
            each.finish().ok()

    def await_free_cpus(self, free, of):
        def says():
            return (
                f"{of - free:.1f} reserved in placement groups" in (out := self.head.run("ray", "status").out)
                and f"/{of:.1f} CPU" in out
            )

        wait_until(says)

    def actors(self):
        return [actor for host in self.hosts.values() if host.is_up for actor in host.actors()]

    def power_off(self):
        for host in self.hosts.values():
            host.power_off()
        self.hosts = {}

    def boot(self, name, env):
        self.hosts[name] = Host(name, self.env | (env or {}), self.folder)
        return self[name]

    def _start_ray(self, host, *options):
        common = [
            f"--node-ip-address={host.address}",
            f"--object-store-memory={80 * 2**20}",
            "--disable-usage-stats",
        ]
        return host.start("ray", "start", *common, *options)
