"""However a manifest is altered, a command gives a result or a one-line error."""

import copy
import json
import random
import shutil
from pathlib import Path

import pytest

from distlm.config.schema import ModelConfig
from distlm.errors import UserError
from distlm.store import filesystems
from distlm.store.folder import Folder
from distlm.store.manifests import Name, checksum
from distlm.store.validation import check_shape
from distlm.studies import report
from distlm.studies.sweep import Sweep

from fuzzing import TIMES
from support import checkpoints, distlm, manifest, train

FORMATS = Path(__file__).parents[1] / "formats"
VALUES = [None, True, -1, 0, 1, 7, 2**70, 0.5, float("nan"), "", "text", "a\0b", [], [1], {}, {"a": 1}]


def paths_in(value, path=()):
    """Yield the path of each entry, but of only the first two in a list or in a table of settings."""
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        for key in keys[:2] if isinstance(value, list) or "seed" in value else keys:
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def mutants(original, count, seed=0):
    chosen, paths = random.Random(seed), list(paths_in(original))
    for _ in range(count):
        *above, key = path = chosen.choice(paths)
        holder = altered = copy.deepcopy(original)
        for each in above:
            holder = holder[each]
        change = chosen.choice(["set", "set", "remove", "rename", "add"][: 5 if isinstance(key, str) else 3])
        if change == "set":
            holder[key] = change = chosen.choice(VALUES)
        elif change == "remove":
            del holder[key]
        else:
            holder[f"{key}x"] = holder.pop(key) if change == "rename" else 1
        yield altered, (path, change)


def resealed(content):
    """A right checksum lets an alteration reach the checks behind it."""
    return content | {"sha256": checksum(content)}


def assert_survives(folder, commands, count, seal=dict):
    refused = 0
    for altered, change in mutants(manifest(folder), count * TIMES):
        for command in commands:
            (folder / "manifest.json").write_text(json.dumps(seal(altered)))
            try:
                result = command()
            except Exception as error:
                raise AssertionError(change) from error
            errors = [line for line in result.err.splitlines() if line.startswith("error: ")]
            assert (result.code, len(errors)) in ((0, 0), (2, 1)), (change, result.err)
            refused += bool(result.code)
    assert 0 < refused < count * TIMES * len(commands)


@pytest.fixture
def drawing_once(monkeypatch):
    """Most alterations leave a report's figures as they were, and drawing them takes most of the time."""
    plot, drawn = report.plot_report, {}

    def shown(curve):
        return curve._replace(first=(curve.first.losses, curve.first.progress.tolist()))

    def remembered(comparisons, out):
        key = repr([each._replace(curves=list(map(shown, each.curves))) for each in comparisons])
        if key not in drawn:
            drawn[key] = plot(comparisons, out)
        return drawn[key]

    monkeypatch.setattr(report, "plot_report", remembered)


def test_every_released_manifest_fits_the_schema():
    found = [path.parent for path in FORMATS.rglob("manifest.json")]
    assert {Folder(each).manifest(manifest(each)["kind"])["kind"] for each in found} == {
        "data",
        "model",
        "run",
        "sweep",
    }


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: found.pop("block_tokens"), "it lacks block_tokens"),
        (lambda found: found.update(block_tokens=0), "block_tokens is not from 1"),
        (lambda found: found.update(vocab_size=True), "vocab_size is not a whole number"),
        (
            lambda found: found["splits"]["test"]["shards"][0].update(file=3),
            r"test.shards\[0\].file is not text",
        ),
        (lambda found: found["splits"]["test"]["shards"].clear(), "test is not as long as its shards"),
    ],
)
def test_the_error_names_the_entry(data, tmp_path, change, words):
    change(found := manifest(data))
    (tmp_path / "manifest.json").write_text(json.dumps(found))
    with pytest.raises(UserError, match=words):
        Folder(tmp_path).manifest("data")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"order": 1}, "is damaged: model.order is not from 2 to 256"),
        ({"hidden": "12"}, "is damaged: model.hidden is not a whole number"),
        ({"novel": 1}, "has 'model.novel', which is more than this distlm can read"),
    ],
)
def test_stored_settings_are_held_to_their_types_and_limits(change, words):
    with pytest.raises(UserError, match=words):
        check_shape(change, ModelConfig, "file", "model")


def test_a_path_need_not_be_valid_text():
    check_shape(["/data/\udcff"], list[Name], "file")


@pytest.mark.slow
def test_altered_data(data, models, tmp_path, monkeypatch):
    monkeypatch.setattr(filesystems, "MISSING_SECONDS", 0.1)  # An altered name would be waited for.
    monkeypatch.setattr(filesystems, "_LONGEST_PAUSE_SECONDS", 0.01)
    copied = shutil.copytree(data, tmp_path / "data")

    def trained():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return train(copied, tmp_path / "run", "train.max_steps=1")

    assert_survives(copied, [lambda: distlm("eval", models["ngram"], copied), trained], 127)


@pytest.mark.slow
def test_altered_models(data, any_model, tmp_path):
    model = shutil.copytree(
        any_model / "best" if (any_model / "best").exists() else any_model, tmp_path / "model"
    )
    assert_survives(model, [lambda: distlm("eval", model, data)], 30, resealed)


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_altered_runs_and_checkpoints(data, tmp_path, drawing_once, is_checkpoint):
    run = tmp_path / "run"
    train(data, run, "train.max_steps=2").ok()

    def on_a_copy(*command):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        return distlm(*command, shutil.copytree(run, tmp_path / "copy"))

    commands = [
        lambda: on_a_copy(
            "train", "train.max_steps=3", "parallel.threads=1", "parallel.data=1", "parallel.vocab=1", "--run"
        )
    ]
    if is_checkpoint:
        assert_survives(checkpoints(run)[-1], commands, 20, resealed)
    else:
        commands += [
            lambda: distlm("eval", run, data),
            lambda: on_a_copy("report", "--out", tmp_path / "report"),
        ]
        assert_survives(run, commands, 20)


@pytest.mark.slow
def test_altered_sweeps(tmp_path, monkeypatch, drawing_once):
    release = FORMATS / "0.1.0"
    sweep = shutil.copytree(release / "sweep", tmp_path / "sweep")
    settings = json.loads((release / "recorded.json").read_text())["sweep"]
    monkeypatch.setattr(Sweep, "execute", lambda sweep: {})  # A forgotten point would be trained anew.
    assert_survives(sweep, [lambda: distlm("train", "-m", release / "words", "--run", sweep, *settings)], 30)
