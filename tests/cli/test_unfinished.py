"""An export or a mixture that fails leaves nothing, can be run again, and spares the user's files."""

import errno
import itertools
import os
import shutil

import pytest

from support import distlm, files, tensors

FOLDERS = [
    "model",
    "mix",
    pytest.param("prior", marks=pytest.mark.slow),
    pytest.param("mlflow", marks=pytest.mark.slow),
]


@pytest.fixture
def commands(models, data):
    return {
        "model": ["export", models["mixture"]],
        "prior": ["export", models["neural"], "--prior", data],
        "mlflow": ["export", models["neural"], "--format", "mlflow"],
        "mix": ["mix", models["neural"], models["ngram"], "--fit", data],
        "arpa": ["export", models["ngram"], "--format", "arpa"],
        "word2vec": ["export", models["neural"], "--format", "word2vec"],
        "word2vec-binary": ["export", models["neural"], "--format", "word2vec-binary"],
    }


def on_each_write(patch, folder, action):
    """Call `action` whenever a draft in `folder` is about to become a file."""
    replace = os.replace

    def watched(draft, target):
        if str(target).startswith(str(folder)):
            action()
        replace(draft, target)

    patch.setattr(os, "replace", watched)


def fail_after(writes):
    counted = itertools.count()

    def action():
        if next(counted) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    return action


@pytest.mark.parametrize("name", [*FOLDERS, "arpa", "word2vec", "word2vec-binary"])
def test_a_full_disk_leaves_nothing(commands, name, tmp_path, monkeypatch):
    is_file = name.startswith(("arpa", "word2vec"))
    distlm(*commands[name], "--out", tmp_path / "whole").ok()
    out, count = tmp_path / ("out" if is_file else "new/out"), len(files(tmp_path / "whole"))
    for writes in {0, count // 2, count}:
        with monkeypatch.context() as patch:
            on_each_write(patch, out, fail_after(writes))
            result = distlm(*commands[name], "--out", out)
        assert (result.code, "the disk is full" in result.err) == (1, True)
        assert os.listdir(tmp_path) == ["whole"]
    distlm(*commands[name], "--out", out).ok()
    assert tensors(out) == tensors(tmp_path / "whole")


@pytest.mark.parametrize("name", FOLDERS)
def test_what_a_kill_leaves_does_not_hinder_the_same_command(commands, name, tmp_path, monkeypatch):
    out, moments = tmp_path / "out", []
    with monkeypatch.context() as patch:  # A kill leaves the folder as it was at that moment.
        on_each_write(patch, out, lambda: moments.append(shutil.copytree(out, tmp_path / str(len(moments)))))
        distlm(*commands[name], "--out", out).ok()
    for left in (moments[len(moments) // 2], moments[-1]):
        distlm(*commands[name], "--out", left).ok()
        assert files(left).keys() == files(out).keys()
        assert tensors(left) == tensors(out)
    distlm(*commands[name], "--out", moments[0]).ok()


def test_the_users_files_are_never_removed_or_replaced(commands, tmp_path, monkeypatch):
    out = tmp_path / "out"
    (out / "parts/0").mkdir(parents=True)
    for name in ("notes.txt", "mine.safetensors", "requirements.txt", "parts/0/notes.txt"):
        (out / name).write_text("mine")
    mine = files(out)
    with monkeypatch.context() as patch:
        on_each_write(patch, out, fail_after(12))
        assert distlm(*commands["model"], "--out", out).code == 1
    assert files(out) == mine

    (out / "vocabulary.parquet").write_text("mine")
    distlm(*commands["model"], "--out", out).refused("vocabulary.parquet", "--out")
    (out / "vocabulary.parquet").unlink()
    (out / ".unfinished-mlflow").touch()
    distlm(*commands["mlflow"], "--out", out).refused("not empty")
    distlm(*commands["model"], "--out", out).ok()
    assert mine.items() <= files(out).items()
