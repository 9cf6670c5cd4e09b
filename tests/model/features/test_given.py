import gzip

import numpy as np
import pytest
import torch
from gensim.models import KeyedVectors

from distlm.data.dataset import Dataset
from distlm.data.examples import Examples
from distlm.model.features.given import lsi_features
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.store.folder import Folder

from support import distlm, on_mesh, stored_network, take_step, torch_step, train, train_config, vocabulary

WORDS = ["W1", "w2", "W2", "martian", "w3"]
VALUES = np.random.RandomState(0).randn(len(WORDS), 8).astype(np.float32)
LINES = [f"{word} {' '.join(map(str, row))}" for word, row in zip(WORDS, VALUES, strict=True)]
FROZEN = ["train.freeze_features=true", "train.max_steps=20"]


def by_gensim(path, binary=False):
    vectors = KeyedVectors(8)
    vectors.add_vectors(WORDS, VALUES)
    vectors.save_word2vec_format(path, binary=binary)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("word2vec.txt", by_gensim),
        ("word2vec.bin", lambda path: by_gensim(path, binary=True)),
        (
            "cut.txt",
            lambda path: path.write_bytes(
                "\n".join(LINES).replace(" ", "  ").encode() + b"\ncaf\xc3" + b" 0" * 8
            ),
        ),
        ("glove.txt", lambda path: path.write_text("\n".join([*LINES, ". . ." + " 0" * 8]))),
        (
            "fasttext.vec.gz",
            lambda path: path.write_bytes(gzip.compress(" \n".join(["5 8", *LINES]).encode())),
        ),
        (
            "windows.txt",
            lambda path: path.write_text("\n\n".join(LINES).replace(" ", "\t"), "utf-8-sig", newline="\r\n"),
        ),
    ],
)
def test_frozen_features_stay_the_files(data, tmp_path, name, write):
    write(tmp_path / name)
    result = train(data, tmp_path / "run", f"train.init_features={tmp_path / name}", *FROZEN).ok()
    counts = vocabulary(data)
    ids = [list(counts).index(word) for word in ("w1", "w2", "w3")]
    assert np.array_equal(stored_network(tmp_path / "run").features.weight.detach()[ids], VALUES[[0, 1, 4]])
    share = sum(counts[word] for word in ("w1", "w2", "w3")) / sum(list(counts.values())[2:])
    assert f"covers 3 of {len(counts) - 2} words, and {share:.1%}" in result.err
    (tmp_path / name).unlink()
    train(data, tmp_path / "run", f"train.init_features={tmp_path / name}", FROZEN[0]).ok()


def test_tied_features_start_from_the_file_and_move(data, tmp_path):
    by_gensim(tmp_path / "v")
    train(
        data,
        tmp_path / "run",
        f"train.init_features={tmp_path / 'v'}",
        "model.tied=true",
        "train.max_steps=2",
    ).ok()
    distlm("export", tmp_path / "run", "--format", "word2vec", "--out", tmp_path / "after").ok()
    assert 0 < np.abs(KeyedVectors.load_word2vec_format(tmp_path / "after")["w3"] - VALUES[4]).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", ["empty"]),
        ("w1 1 2 3", ["set model.features=3"]),
        (LINES[3], ["no word of the vocabulary"]),
        ("\n".join(["9 8", *LINES]), ["declares 9", "has 5"]),
        ("\n".join([*LINES, "w4 1 2"]), ["line 6", "8 numbers"]),
        ("\n".join([*LINES, "w4" + " 1" * 9]), ["line 6", "8 numbers"]),
        ("\n".join([*LINES, "w4" + " 0,5" * 8]), ["line 6", "0,5"]),
        ("\n".join([*LINES, "w4" + " 1e99" * 8]), ["line 6", "finite"]),
        ("\0\1\2", ["word2vec's binary format", ".vec"]),
    ],
)
def test_a_bad_file_gets_one_line(data, tmp_path, content, words):
    (tmp_path / "v").write_text(content)
    train(data, tmp_path / "run", f"train.init_features={tmp_path / 'v'}").refused(*words)
    assert not (tmp_path / "run").exists()


def test_lsi_joins_words_that_share_contexts_in_training_alone(tmp_path):
    random, kinds = (
        np.random.RandomState(0),
        (["cat", "dog", "hen"], ["red", "blue", "pink"], ["ran", "sat", "hid"]),
    )
    (tmp_path / "text").write_text("".join(" ".join(map(random.choice, kinds)) + "\n" for _ in range(600)))
    found = []
    for name, held_out in (("a", "cat cat ran"), ("b", "hid blue hid hid")):
        (tmp_path / "held").write_text(held_out)
        splits = ["--valid", tmp_path / "held", "--test", tmp_path / "held"]
        distlm("prepare", tmp_path / "text", "--out", tmp_path / name, *splits).ok()
        found.append(lsi_features(Dataset(Folder(tmp_path / name)), 5))
    assert np.array_equal(found[0].values, found[1].values)
    vectors = KeyedVectors(5)
    vectors.add_vectors(
        [list(vocabulary(tmp_path / "a"))[at] for at in found[0].words if at < 11], found[0].values[:-1]
    )
    for first, *others in kinds:
        assert {word for word, _ in vectors.most_similar(first, topn=2)} == set(others)


@pytest.mark.parametrize("settings", [[], ["model.tied=true"]], ids=["by-row", "dense"])
def test_decay_draws_given_features_to_their_given_values(settings):
    config = train_config("model.features=8", "train.init_features=a.vec", *settings)
    (mesh,) = on_mesh(1, 1, lambda mesh: mesh)
    shard, words = Shard(config, np.ones(9), mesh), np.array([3, 5])
    shard.features.sources[0].assign(words[:1], torch.from_numpy(VALUES[:1]))
    shard.features.sources[0].table.value.add_(1)
    before, step = shard.features.of_words(words), torch_step(shard)
    for number in (1, 2, 3):
        take_step(step, Rate(number, 0.0, 0.5), Examples(np.full((1, 5), 3), words[:1]))
    expected = torch.stack([torch.from_numpy(VALUES[0]) + 1 / 8, before[1] / 8])
    torch.testing.assert_close(shard.features.of_words(words), expected)
