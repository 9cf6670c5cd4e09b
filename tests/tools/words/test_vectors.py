from dataclasses import replace

import matplotlib.image
import numpy as np
import pyarrow as pa
import pytest
from gensim.models import KeyedVectors

from distlm.scoring.loading import open_network
from distlm.store.folder import Folder
from distlm.tools.words.neighbors import draw_map
from distlm.tools.words.vectors import WordVectors

from support import distlm, stored_network, vocabulary


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(("format", "name"), [("word2vec", "v.txt"), ("word2vec-binary", "v.bin.gz")])
def test_gensim_reads_the_networks_vectors_and_finds_the_same_neighbours(
    models, data, tmp_path, side, format, name
):
    distlm("export", models["mixture"], "--format", format, "--vectors", side, "--out", tmp_path / name).ok()
    theirs, network = (
        KeyedVectors.load_word2vec_format(tmp_path / name, binary="bin" in name),
        stored_network(models["neural"]),
    )
    table = network.features.weight[:-1] if side == "input" else network.output.weight
    assert theirs.index_to_key == list(vocabulary(data))
    assert np.array_equal(theirs.vectors[1:], table.detach()[1:])
    expected = [each for each in theirs.most_similar("w3", topn=7) if "<" not in each[0]][:5]
    found = distlm("neighbors", models["neural"], "w3", "--count", 5, "--vectors", side, "--json").json()
    assert list(found["w3"].items()) == [(word, pytest.approx(cosine, abs=1e-5)) for word, cosine in expected]


@pytest.mark.parametrize("binary", [False, True])
def test_words_with_white_space_stay_distinct_and_readable(unbroken, tmp_path, binary):
    words = ["</s>", "<unk>", "a b", "a\\u0020b", "\n", "é\u00a0", "\x1c", "a\\b"]
    space = WordVectors.of(open_network(Folder(unbroken)), "input")
    odd = WordVectors(replace(space.vocabulary, words=pa.array(words)), space.values[: len(words)])
    (tmp_path / "v").write_bytes(b"".join(odd.as_word2vec(binary)))
    theirs = KeyedVectors.load_word2vec_format(tmp_path / "v", binary=binary)
    assert theirs.index_to_key[2:] == [
        "a\\u0020b",
        "a\\u005cu0020b",
        "\\u000a",
        "é\\u00a0",
        "\\u001c",
        "a\\b",
    ]
    assert np.array_equal(theirs.vectors, odd.values)


@pytest.mark.slow
def test_maps(unbroken, tmp_path):
    distlm("neighbors", unbroken, "--map", tmp_path / "all.PNG", "--among", 30).ok()
    assert matplotlib.image.imread(tmp_path / "all.PNG").std() > 0.01
    near = distlm("neighbors", unbroken, "w1", "--map", tmp_path / "w1.svg", "--json").json()["w1"]
    assert all(f"<!-- {word} -->" in (tmp_path / "w1.svg").read_text() for word in near)
    assert b"$x^$" in draw_map(["$x^$", "<b>", "c"], np.eye(3), [], "svg")


def test_mistakes_get_one_line(models, tmp_path):
    distlm("neighbors", models["neural"], "martian").refused("martian", "vocabulary")
    distlm("neighbors", models["neural"], "w1 w2").refused("2 tokens")
    distlm("neighbors", models["neural"], "--map", tmp_path / "a.gif").refused(".png")
    distlm("neighbors", models["ngram"], "w1").refused("no word vectors")
    (tmp_path / "mine").write_text("mine")
    distlm("export", models["neural"], "--format", "word2vec", "--out", tmp_path / "mine").refused("exists")
    distlm("export", models["neural"], "--format", "mlflow", "--out", tmp_path).refused("not empty")
    distlm("export", models["neural"], "--format", "onnx", "--out", tmp_path / "a").refused("word2vec-binary")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
