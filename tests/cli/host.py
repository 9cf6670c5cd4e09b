"""A Hydra app with state of its own, which calls distlm and records what each call has changed.

In its environment, `CALLS` maps names to statements in JSON, `CHANGES` is the file to write, and `STORE`
is its MLflow URI.
"""

import faulthandler
import gc
import json
import logging
import multiprocessing
import os
import random
import re
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import hydra
import mlflow
import numpy as np
import psutil
import pyarrow as pa
import ray  # What Ray's own import does to a process is not distlm's to undo.
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

import distlm

STATUS = Path("/proc/self/status")


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def in_a_fork(function):
    reader, writer = multiprocessing.Pipe()
    if not (pid := os.fork()):
        writer.send(function())
        os._exit(0)
    os.waitpid(pid, 0)
    return reader.recv()


def threads():
    """The kernels' threads are a pool, which sleeps between calls and stays, as torch's does."""
    return {each.ident: each.name for each in threading.enumerate() if each.name != "distlm-kernels"}


def snapshot():
    loggers = {name: logging.getLogger(name) for name in ("", "distlm", "hydra", "mlflow", "torch", "ray")}
    return {
        "hydra": {kind.__name__: id(each) for kind, each in Singleton._instances.items()},
        "hydra's job": (JobRuntime().get("name"), HydraConfig.get().job.name, str(hydra.version.getbase())),
        "hydra's store": {name: id(each) for name, each in ConfigStore.instance().repo.items()},
        "composed": str(hydra.compose("train_schema")),
        "resolvers": dict(BaseContainer._resolvers),
        "torch's threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "torch's threads in a new thread": in_a_thread(torch.get_num_threads),
        "torch's threads in a fork": in_a_fork(torch.get_num_threads),
        "torch's flags": (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.distributed.is_initialized(),
        ),
        "denormals": sys.float_info.min / 2,
        "torch's random state": hash(torch.get_rng_state().numpy().tobytes()),
        "numpy's random state": hash((np.random.get_state()[1].tobytes(), np.random.get_state()[2])),
        "python's random state": hash(random.getstate()),
        "numpy's errors": np.geterr(),
        "arrow's threads": (pa.cpu_count(), pa.io_thread_count()),
        "environment": dict(os.environ),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "hooks": (sys.excepthook, threading.excepthook, warnings.showwarning, sys.stdout, sys.stderr),
        "signals as the kernel sees them": re.findall(r"Sig(?:Blk|Ign|Cgt).*", STATUS.read_text())
        if STATUS.exists()
        else None,
        "fault handler": faulthandler.is_enabled(),
        "ray": (ray.is_initialized(), ray._private.ray_constants.ENABLE_RAY_CLUSTER),
        "logging": {name: (each.level, each.propagate, *each.handlers) for name, each in loggers.items()},
        "log records": (logging.getLogRecordFactory(), logging.getLoggerClass()),
        "warnings": dict.fromkeys(warnings.filters, True),
        "folder": (os.getcwd(), os.listdir()),
        "path": dict.fromkeys(sys.path, True),
        "process": (
            gc.isenabled(),
            gc.get_threshold(),
            os.nice(0),
            resource.getrlimit(resource.RLIMIT_NOFILE),
        ),
        "mlflow": (mlflow.get_tracking_uri(), mlflow.active_run()),
        "threads": threads(),
        "children": {each.pid: each.name() for each in psutil.Process().children(recursive=True)},
    }


def changes(before, after):
    if not isinstance(before, dict):
        return f"{before} became {after}"
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return {str(key): changes(before.get(key), after.get(key)) for key in keys}


class Neighbour(threading.Thread):
    """It starts a child and sets a variable every now and then, as another part of a program might."""

    def __init__(self):
        super().__init__(daemon=True)
        self.children, self.done = [], threading.Event()

    def run(self):
        while not self.done.wait(0.5):
            self.children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
            os.environ[f"NEIGHBOUR_{self.children[-1].pid}"] = "set"

    def losses(self):
        self.done.set()
        self.join()
        lost = {"variables": sum(not os.environ.pop(f"NEIGHBOUR_{each.pid}", None) for each in self.children)}
        for each in self.children:
            each.communicate()
        lost["children"] = sum(each.returncode != 0 for each in self.children)
        return {f"a neighbour's {kind}": f"{count} lost" for kind, count in lost.items() if count}


ConfigStore.instance().store("train_schema", {"mine": 1})  # distlm has a config of this name too.


@hydra.main(config_path=None, config_name="train_schema", version_base="1.2")
def main(_):
    OmegaConf.register_new_resolver("now", lambda: "mine", replace=True)
    torch.set_num_threads(3)
    torch.set_flush_denormal(True)
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    faulthandler.enable()
    mlflow.set_tracking_uri(os.environ["STORE"])
    signal.signal(signal.SIGTERM, lambda *_: None)
    found = {}
    for name, call in json.loads(os.environ["CALLS"]).items():
        before, neighbour = snapshot(), Neighbour()
        neighbour.start()
        exec(call, {"distlm": distlm})
        lost, deadline = neighbour.losses(), time.monotonic() + 2
        while threads() != before["threads"] and time.monotonic() < deadline:
            time.sleep(0.05)  # A thread that has been told to end may need a moment.
        if changed := changes(before, snapshot()) | lost:
            found[name] = changed
    Path(os.environ["CHANGES"]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
