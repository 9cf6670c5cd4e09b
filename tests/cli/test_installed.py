"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import ROOT, Command, distlm, status, train

PIP = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def site(tmp_path):
    """The folder into which a new wheel has been installed."""
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("distlm", "conf"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source], check=True)
    subprocess.run(
        [*PIP, "install", *OFFLINE, "--no-compile", "--target", site, *tmp_path.glob("*.whl")], check=True
    )
    return site


@pytest.mark.slow
def test_a_wheel_has_every_module_and_preset(site, tmp_path):
    def listed(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".py", ".yaml")}

    assert listed(site / "distlm") == listed(ROOT / "distlm") | {
        "conf" / path for path in listed(ROOT / "conf")
    }
    assert (site / "bin/distlm").exists()

    env = {**os.environ, "PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import distlm.conf; print(distlm.conf.__file__)"]
    assert Path(subprocess.check_output(where, env=env, cwd=tmp_path, text=True)).is_relative_to(site)


@pytest.mark.cluster
def test_the_demo_runs_from_a_wheel(site, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(site)}
    with Command(
        "demo", "train.tokens=100k", "train.batch_size=512", "parallel.data=2", env=env, cwd=tmp_path
    ) as command:
        result = command.finish().ok()
        assert command.descendants() == []
    model, unigram = (
        float(re.search(rf"{name} +([\d.]+)", result.out)[1]) for name in ("this model", "unigram")
    )
    assert model < 0.7 * unigram
    assert re.search(r"Nearest words\n  file +\S+, ", result.out)
    assert "mlflow ui --backend-store-uri sqlite:///" in result.out
    assert re.search(r"step \d+/[\d,]+  loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left", result.err)
    assert "\x1b" not in result.err
    assert status(tmp_path / "distlm-demo/run")["layout"]["data"] == 2
    assert "softmax.name=sampled" in result.err


@pytest.mark.slow
def test_the_demo_has_a_budget_unless_something_else_gives_its_length(tmp_path):
    def shown(*overrides):
        config = yaml.safe_load(distlm("demo", "--out", tmp_path, "--cfg", "job", *overrides).ok().out)
        return config["train"]["budget"], config["train"]["epochs"]

    assert shown()[0] == "45s"
    assert shown("train.epochs=2") == (None, 2)
    assert shown("recipe=demo") == (None, 4)


@pytest.mark.slow
def test_the_demo_resumes_a_run_that_began_with_another_recipe(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "python-docs.txt").touch()
    train(tmp_path / "data", tmp_path / "run", "train.max_steps=2").ok()
    assert "resuming from step 2" in distlm("demo", "--out", tmp_path).ok().err
    assert status(tmp_path / "run")["state"] == "finished"


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    heavy = "{'torch', 'ray', 'mlflow', 'pyarrow', 'hydra', 'numpy'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, distlm.cli; assert not {heavy} & set(sys.modules)"], check=True
    )
