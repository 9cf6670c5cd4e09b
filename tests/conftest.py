import compileall
import functools
import gc
import os
import pickle
import re
import shutil
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import typer
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from distlm.config import compose
from distlm.config.compose import Settings
from distlm.model.encoders import ENCODERS
from distlm.parallel import mesh
from distlm.parallel.layout import Layout
from distlm.runtime.local_group import LocalGroup, set_up_torch
from distlm.store import filesystems
from distlm.store.filesystems import Volume
from distlm.training import lease

from support import ROOT, distlm, example_plugin, made_up_text, ngram, train


@pytest.fixture(scope="session", autouse=True)
def quiet(tmp_path_factory):
    """Keep Ray and MLflow from calling out, and the tests out of the user's home and tracking store."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    guards = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("MLFLOW_", "RAY_")) or name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
                patch.delenv(name)
        for name, value in guards.items():
            patch.setenv(name, value)
        patch.setattr(mesh, "TIMEOUT", timedelta(seconds=30))  # One failed thread must not hang the others.
        torch.set_num_threads(1)
        yield


def composing_once(run_hydra):
    """Compose each choice of presets and files once, and let Hydra apply the plain values to a copy."""
    parse, composed = functools.cache(compose._parse), {}

    def is_value(override):
        is_plain = re.match(r"(?!tracking\.tags)\w+(\.\w+)*=", override)
        parsed = parse(override)
        return is_plain and parsed.key_or_group not in compose._GROUPS and not parsed.is_sweep_override()

    @functools.wraps(run_hydra)
    def quickly(settings, blank=None):
        chosen, values, own = list(settings.overrides), [], None
        if settings.config_dir and os.path.isdir(settings.config_dir):
            folder = Path(settings.config_dir).resolve()
            own = (
                folder,
                settings.config_name,
                *((each, each.read_bytes()) for each in folder.rglob("*.y*ml")),
            )
        elif settings.config_dir or settings.config_name:
            return run_hydra(settings, blank)
        elif all(is_value(each) or parse(each).key_or_group in compose._GROUPS for each in chosen):
            values = [parse(each) for each in chosen if is_value(each)]
            chosen = [each for each in chosen if not is_value(each)]
        if (key := (settings.schema, bool(blank), own, *chosen)) not in composed:
            composed[key] = pickle.dumps(run_hydra(replace(settings, overrides=chosen), blank))
        ConfigLoaderImpl._apply_overrides_to_config(values, config := pickle.loads(composed[key]))
        return config

    return quickly


def only_where_it_can_pass(with_deadline):
    """Start no thread for a local file, unless the test has shortened the deadline."""
    usual = filesystems.DEADLINE_SECONDS

    def quickly(volume, action, *arguments):
        if volume is filesystems._volume("") and usual == filesystems.DEADLINE_SECONDS:
            return action()
        return with_deadline(volume, action, *arguments)

    return quickly


@pytest.fixture(scope="session", autouse=True)
def without_repeated_waits():
    """Spare the commands that run in this process some fixed costs, which the suite would pay many times.

    Hydra takes a tenth of a second to compose the same presets again, a new lease waits as long for a rival
    writer, Typer builds its parser anew, and each file gets a thread and is flushed to the disk. Commands
    that run as subprocesses still do all that. They are spared compiling the source, where Python writes no
    bytecode.
    """
    compileall.compile_dir(ROOT / "distlm", quiet=2)
    gc.freeze()  # so that collections skip the objects of torch and MLflow
    gc.set_threshold(20_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "_run_hydra", composing_once(Settings._run_hydra))
        patch.setattr(Volume, "with_deadline", only_where_it_can_pass(Volume.with_deadline))
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(lease, "_SETTLE_SECONDS", 0)
        yield


@pytest.fixture(autouse=True)
def gpu(request):
    """Skip a test that is marked `gpu` unless it has its GPUs, and give it a worker's settings of torch."""
    if not (marker := request.node.get_closest_marker("gpu")):
        yield
        return
    (count,) = marker.args or [1]
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs CUDA GPUs: {count}")
    with LocalGroup(layout := Layout(device="cuda"))._as_worker():
        set_up_torch(layout)
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory, quiet):
    """Prepared made-up text: about 80 steps an epoch at the tests' batch size."""
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "text.txt").write_text(made_up_text(900))
    splits = ["split.valid=0.1", "split.test=0.1", "vocab.min_count=20"]
    distlm("prepare", folder / "text.txt", "--out", folder / "data", *splits).ok()
    return folder / "data"


@pytest.fixture(scope="session")
def unbroken(data, tmp_path_factory):
    """A finished run on one worker. Tests must not change it."""
    run = tmp_path_factory.mktemp("unbroken") / "run"
    train(data, run).ok()
    return run


@pytest.fixture(scope="session")
def models(data, unbroken, tmp_path_factory):
    """One of each family. Tests must not change them."""
    folder = tmp_path_factory.mktemp("models")
    kneser_ney = ngram(data, folder / "ngram", "order=4")
    distlm(
        "mix", unbroken, kneser_ney, "--fit", data, "--out", folder / "mixture", "--weights", "binned"
    ).ok()
    return {"neural": unbroken, "ngram": kneser_ney, "mixture": folder / "mixture"}


@pytest.fixture
def plugin(tmp_path_factory, monkeypatch):
    """The manual's encoder, in a module that the environment names. This yields the module's folder."""
    folder = tmp_path_factory.mktemp("plugin")
    for name, value in example_plugin(folder).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("residual", None)
    ENCODERS.pop("residual", None)


@pytest.fixture(params=["neural", "ngram", "mixture"])
def any_model(models, request):
    return models[request.param]


@pytest.fixture(scope="session")
def first_run(data, tmp_path_factory):
    """A paused run, tracked with nothing configured."""
    folder = tmp_path_factory.mktemp("tracked")
    (folder / "cwd").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(folder))
        patch.chdir(folder / "cwd")
        result = train(
            data, folder / "run", "tracking.enabled=true", "train.max_steps=30", "tracking.tags={team:nlp}"
        ).ok()
    return folder, result


@pytest.fixture
def store(first_run, tmp_path):
    """Copying a store is much quicker than making one."""
    return f"sqlite:///{shutil.copy(first_run[0] / 'distlm/mlflow.db', tmp_path / 'copy.db')}"
