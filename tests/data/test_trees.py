from collections import Counter

import numpy as np
import pytest

import distlm as package
from distlm.data import shards
from distlm.data.batches import Batches
from distlm.data.dataset import Dataset

from support import distlm, records, train

WHOLE = ["vocab.min_count=1", "split.valid=0", "split.test=0"]


def random_trees(count):
    """Return CoNLL-U, and each word with its three nearest ancestors."""
    random, lines, paths = np.random.RandomState(0), [], []
    for _ in range(count):
        order = random.permutation(random.randint(1, 15)) + 1
        heads = {word: random.choice(order[:at]) if at else 0 for at, word in enumerate(order)}
        forms = {word: f"w{random.randint(30)}" for word in order}
        lines += ["# text = a comment", "1-2\tjoined" + "\t_" * 8]
        for word in sorted(order):
            lines.append(f"{word}\t{forms[word]}\t_\tX\t_\t_\t{heads[word]}\tdep\t_\t_")
            path = [word]
            for _ in range(3):
                path.append(heads.get(path[-1], 0))
            paths.append(tuple(forms.get(each, "<s>") for each in path))
        lines.append("")
    return "\r\n".join(lines), paths


def test_contexts_are_ancestors_also_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 64)
    text, paths = random_trees(200)
    (tmp_path / "t.conllu").write_text(text)
    distlm("prepare", tmp_path / "t.conllu", "--out", tmp_path / "data", "contexts=tree", *WHOLE).ok()
    data = Dataset.at([tmp_path / "data"])
    words = np.array([*data.vocabulary().words.to_pylist(), "<s>"])
    found = [tuple(row) for each in data.split("train", 4) for row in words[np.column_stack(each[::-1])]]
    assert Batches(data.split("train", 4), 9, 0).take(1, range(0)).contexts.shape == (0, 3)
    assert Counter(row for row in found if row[0].startswith("w")) == Counter(paths)
    assert Counter(row[1:] for row in found if row[0] == "</w>") == Counter(path[:3] for path in paths)


@pytest.mark.slow
def test_such_a_model_gives_vectors_and_no_scores(tmp_path):
    file, data, run = tmp_path / "t.conllu", tmp_path / "data", tmp_path / "run"
    file.write_text(random_trees(200)[0])
    distlm("prepare", file, "--out", data, "contexts=tree").ok()
    train(data, run).ok()
    assert "w2" in distlm("neighbors", run, "w1", "--count", 40).ok().out
    distlm("export", run, "--format", "word2vec", "--out", tmp_path / "vectors.txt").ok()
    for command in (
        ["eval", run, data],
        ["score", run, file],
        ["generate", run],
        ["export", run, "--format", "mlflow", "--out", tmp_path / "no"],
        ["ngram", data, "--out", tmp_path / "no"],
        ["mix", run, run, "--fit", data, "--out", tmp_path / "no"],
    ):
        distlm(*command).refused("contexts=tree")
    with pytest.raises(package.UserError, match="left to right"):
        package.load(run)


def test_without_trees_a_sentence_is_its_words_in_order(models, tmp_path):
    rows = ["1\tred\t_\t_\t_\t_\t_\t_\t_\t_", "2\tfox\t_\t_\t_\t_\t_\t_\t_\t_"]
    (tmp_path / "t.conllu").write_text("\n".join([*rows, "", *rows[:1]]))
    distlm("prepare", tmp_path / "t.conllu", "--out", tmp_path / "data", *WHOLE).ok()
    assert records(tmp_path / "data", "train") == ["red fox", "red"]
    assert (
        "kept 2 of 2"
        in distlm("score", models["ngram"], tmp_path / "t.conllu", "--out", tmp_path / "scored").ok().out
    )
    distlm("prepare", tmp_path / "t.conllu", "--out", tmp_path / "no", "contexts=tree").refused(
        "line 1", "HEAD"
    )
    (tmp_path / "plain.txt").write_text("\nred fox\n")
    distlm("prepare", tmp_path / "plain.txt", "--out", tmp_path / "no", "contexts=tree").refused(
        "line 2", "CoNLL-U"
    )
