"""A command replaces only the files that distlm wrote, and its pictures hold any name."""

import contextlib
import json
import os
import shutil
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest

from distlm.errors import Interrupted, UserError
from distlm.store.folder import Folder
from distlm.store.results import LEDGER, ResultFolder
from distlm.studies.plots import save_panels
from distlm.tools.words.neighbors import draw_map

from support import ROOT, SMALL, distlm, files


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report", "report.csv"),
        ("report", "report.json"),
        ("report", "frontier.svg"),
        ("sweep", "report.csv"),
        ("sweep", "mlflow.json"),
        ("reproduce", "table.csv"),
        ("reproduce", "scores.json"),
        ("demo", "python-docs.txt"),
        ("demo", "run/config.yaml"),
    ],
)
def test_a_users_file_is_refused_before_anything_is_written(data, run, tmp_path, command, name):
    out = tmp_path / "out"
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    before = files(tmp_path)
    arguments = {
        "report": ["report", run, "--out"],
        "sweep": ["train", "-m", data, *SMALL, "seed=0,1", "--run"],
        "reproduce": ["reproduce", data, "--out"],
        "demo": ["demo", "--out"],
    }[command]
    distlm(*arguments, out).refused(f"{name.partition('/')[0]} exists", arguments[-1])
    assert files(tmp_path) == before


@pytest.mark.slow
def test_a_report_replaces_its_own_files_until_the_user_edits_one(data, run, models, tmp_path):
    out = tmp_path / "out"
    distlm("report", run, "--out", out).ok()
    (out / "notes.txt").write_text("mine")
    assert (out / "curves-by-time.svg").exists()
    distlm("report", models["ngram"], "--data", data, "--out", out).ok()
    assert sorted(os.listdir(out)) == [LEDGER, "notes.txt", "report.csv", "report.json"]
    with (out / "report.csv").open("a") as table:
        table.write("my,row\n")
    before = files(out)
    distlm("report", run, "--out", out).refused("report.csv exists")
    assert files(out) == before


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_released_sweep_replaces_its_report_but_not_a_users_table(release, tmp_path):
    stored = ROOT / "tests/formats" / release
    sweep, settings = tmp_path / "sweep", json.loads((stored / "recorded.json").read_text())["sweep"]
    command = ["train", "-m", stored / "words", "--run", shutil.copytree(stored / "sweep", sweep), *settings]
    (sweep / "report.csv").write_text("mine")
    distlm(*command).refused("report.csv exists", "--run")
    (sweep / "report.csv").write_text("data,runs\r\nwords,1\r\n")
    (sweep / "curves-by-time.png").write_text("old")
    distlm(*command).ok()
    assert "valid_perplexity" in (sweep / "report.csv").read_text()
    assert (sweep / "curves-by-time.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("seed", range(5))
def test_a_kill_at_any_moment_leaves_only_known_files(tmp_path, monkeypatch, seed):
    draw, replace = np.random.RandomState(seed), os.replace

    def unreliable(draft, target):
        if draw.rand() < 0.3:
            raise Interrupted("killed")
        replace(draft, target)

    monkeypatch.setattr(os, "replace", unreliable)
    for number in range(30):
        folder, name = ResultFolder(Folder(tmp_path), ["a", "b"]), draw.choice(["a", "b"])
        with contextlib.suppress(Interrupted):
            folder.put(name, b"%d" % number)
            assert (tmp_path / name).read_text() == str(number)
    (tmp_path / "a").write_text("mine")
    for action in (lambda: folder.put("a", b""), lambda: folder.delete("a")):
        with pytest.raises(UserError, match="a exists"):
            action()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["map.png", "map.svg", "map.pdf"])
def test_a_map_replaces_only_an_unedited_map(unbroken, tmp_path, name):
    file = tmp_path / name
    command = ["neighbors", unbroken, "--map", file, "--among"]
    distlm(*command, 5).ok()
    first = file.read_bytes()
    distlm(*command, 6).ok()
    assert os.listdir(tmp_path) == [name] and file.read_bytes() != first
    for content in (b"", b"mine", first[:99] + b"edited" + first[99:]):
        file.write_bytes(content)
        distlm(*command, 5).refused(f"{name} exists", "--map")
        assert file.read_bytes() == content


@pytest.mark.parametrize("odd", ["\x1b[31m", "\x00\x08\r", "\udcff", "\uffff", "--><&"])
def test_pictures_hold_any_name(tmp_path, odd):
    def draw(axes, name):
        axes.plot([0, 1], label=name)
        axes.set_xticks([0, 1], [name, "plain"])
        axes.set_ylabel(name)
        axes.annotate(name, (0, 0))
        axes.legend(title=name)

    save_panels(Folder(tmp_path), "plot", {f"first\nsecond{odd}": f"run{odd}"}, draw)
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.01
    plot = (tmp_path / "plot.svg").read_bytes()
    assert b"<!-- first -->" in plot and plot.count(b"<!-- run") == 5
    for picture in (plot, draw_map([f"a{odd}", "b", "c"], np.eye(3), [], "svg")):
        assert ElementTree.fromstring(picture).tag.endswith("svg")
