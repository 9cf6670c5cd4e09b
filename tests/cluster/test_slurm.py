"""The batch script, on a real Slurm of one node."""

import shutil
import signal

import pytest

from drills import SETTINGS
from support import ENDLESS, ROOT, rows, status, train

_CONFIG = """
ClusterName=test
SlurmctldHost=slurm(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket,cred_expire=10
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=slurm NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=all Nodes=slurm Default=YES State=UP
"""
_START = """
set -e
chmod 755 /run
mkdir /run/state /run/spool
mungekey --create --keyfile /run/munge.key
munged --force --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munge.pid \\
    --log-file /run/munge.log --seed-file /run/munge.seed
slurmctld -D & slurmd -D & wait
"""


@pytest.fixture
def log(tmp_path):
    """The job's output, which a failure shows."""
    path = tmp_path / "log"
    path.touch()
    yield path
    print(path.read_text())


def test_a_warned_job_saves_requeues_and_goes_on(hosts, data, tmp_path, log):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs Slurm and MUNGE")
    (tmp_path / "slurm.conf").write_text(_CONFIG)
    hosts.power_off()
    env = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    node = hosts.boot("slurm", env)
    daemons = node.start("bash", "-c", _START)
    daemons.until(lambda: "idle" in node.run("sinfo").out)

    run = tmp_path / "run"
    settings = [*SETTINGS, *ENDLESS, "checkpoint.every_steps=null"]
    script = [
        ROOT / "cluster/train.sbatch",
        data,
        "--run",
        run,
        *settings,
        "parallel.vocab=1",
        "parallel.data=1",
    ]
    job = node.run("sbatch", "--parsable", f"--output={log}", *script).ok().out.strip()
    daemons.until(lambda: rows(run, "loss"))
    node.run("scancel", "--batch", "--signal=USR1", job).ok()
    daemons.until(lambda: "PENDING" in node.run("squeue", "--format=%T").out)
    step = rows(run, "loss")[-1][0]
    assert (status(run)["state"], status(run)["checkpoint"]["step"]) == ("paused", step)
    assert not node.run("pgrep", "--list-name", "gcs_server|raylet").out

    # A node refuses a job that starts again within the second in which it was killed.
    node.run("scontrol", "update", f"JobId={job}", "StartTime=now+5").ok()
    daemons.until(lambda: rows(run, "loss")[-1][0] > step)
    node.signal(status(run)["writer"]["pid"], signal.SIGTERM)
    daemons.until(lambda: "ExitCode=75" in node.run("scontrol", "show", "job", job).out)
    assert f"resuming from step {step:,}" in log.read_text()
    train(data, tmp_path / "unbroken", *ENDLESS, f"train.max_steps={status(run)['step']}").ok()
    assert rows(run, "loss") == rows(tmp_path / "unbroken", "loss")
    hosts.power_off()
