"""Every command says when a typed setting has no effect."""

import pytest

from support import distlm, made_up_text, manifest, train


def unused(result):
    return [line.split()[1] for line in result.ok().err.splitlines() if "has no effect" in line]


def test_ngram(data, tmp_path):
    assert unused(distlm("ngram", data, "--out", tmp_path / "a", "classes=500", "order=2")) == ["classes=500"]
    assert unused(distlm("ngram", data, "--out", tmp_path / "b", "classes=5", "smoothing=classes")) == []


def test_prepare(tmp_path):
    for seed, name in enumerate(("text", "other")):
        (tmp_path / name).write_text(made_up_text(100, seed))
    given = tmp_path / "text", "--test", tmp_path / "other", "split.valid=0.2"
    assert unused(distlm("prepare", *given, "--out", tmp_path / "a", "split.test=0.3")) == ["split.test=0.3"]
    assert unused(distlm("prepare", *given, "--out", tmp_path / "b", "text_field=body")) == [
        "text_field=body"
    ]
    assert manifest(tmp_path / "a")["fingerprint"] == manifest(tmp_path / "b")["fingerprint"]


def test_score_and_eval(data, models):
    text = data.parent / "text.txt"
    assert unused(distlm("score", models["ngram"], text, "workers=2")) == ["workers=2"]
    assert unused(distlm("eval", models["ngram"], data, "record=paragraph")) == ["record=paragraph"]
    assert unused(distlm("eval", models["ngram"], data, text, "record=line")) == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("train.tokens=300", ["train.epochs=2"]),
        ("tracking.tags.team=nlp", ["tracking.tags.team=nlp"]),
        ("recipe=large softmax=exact", []),  # The recipe has set softmax.samples, and not the user.
    ],
)
def test_train(data, tmp_path, settings, expected):
    assert unused(train(data, tmp_path, "train.max_steps=1", *settings.split())) == expected


def test_a_config_file_counts_as_typed(data, tmp_path):
    (tmp_path / "mine.yaml").write_text("delta: 0.5\norder: 2\n")
    options = "--config-dir", tmp_path, "--config-name", "mine"
    assert unused(distlm("ngram", data, "--out", tmp_path / "model", *options)) == ["delta=0.5"]
