"""Words outside the vocabulary, and senses."""

import math

import numpy as np
import pytest
import torch

import distlm as package
from distlm.scoring import predictors
from distlm.scoring.loading import open_network
from distlm.store.folder import Folder

from support import distlm, stored_network, train, vocabulary

TEXTS = ["w1 zork w2 blip zork w3 w4 w5 zork", "", "zork zork w1", "w1 w2"]
ANIMALS, COLOURS = ["cat", "dog", "hen", "fox"], ["red", "blue", "pink", "grey"]


def plain_score(network, counts, text):
    """A token at a time."""
    ids, table, seen, total = list(counts), network.features.weight, {}, 0.0
    weights = torch.tensor([0, *(1 / (count + 1) for count in list(counts.values())[1:])])
    plain, inferred = [table[-1]] * 2, [table[-1]] * 2
    for word in [*text.split(), "</s>"]:
        as_unknown, as_inferred = (
            network.output(network.hidden(torch.cat(x[:-3:-1])[None]))[0] for x in (plain, inferred)
        )
        index = ids.index(word if word in ids else "<unk>")
        total += as_inferred.log_softmax(0)[index].item() / math.log(10)
        plain.append(table[index])
        if word not in ids:
            chances = as_unknown.softmax(0) * weights
            seen.setdefault(word, []).append(chances @ table[:-1] / chances.sum())
        inferred.append(torch.stack(seen[word]).mean(0) if word in seen else table[index])
    return total


def test_a_new_word_has_the_mean_of_its_guesses_so_far_in_the_record(data, unbroken, monkeypatch):
    expected = [plain_score(stored_network(unbroken), vocabulary(data), text) for text in TEXTS]
    model = package.load(unbroken, share_unknown=False, infer_unknown=True)
    assert model.score_batch(TEXTS) == pytest.approx(expected, abs=1e-4)
    assert sum(each for each, _, _ in model.full_scores(TEXTS[0])) == pytest.approx(expected[0], abs=1e-4)
    assert package.load(unbroken, share_unknown=False).score(TEXTS[0]) != pytest.approx(expected[0], abs=1e-2)
    honest = predictors.chunks_of_records
    monkeypatch.setattr(predictors, "chunks_of_records", lambda *arguments: honest(*arguments[:3], 2))
    assert model.score_batch(TEXTS) == pytest.approx(expected, abs=1e-4)


def test_a_mixture_infers_and_an_ngram_model_cannot(models, tmp_path):
    (tmp_path / "text").write_text("\n".join(TEXTS))
    plain, inferred = (
        distlm("score", models["mixture"], tmp_path / "text", *flag).json_lines()
        for flag in ([], ["--infer-unknown"])
    )
    assert [a == pytest.approx(b) for a, b in zip(plain, inferred, strict=True)] == [False, True, False, True]
    distlm("score", models["ngram"], tmp_path / "text", "--infer-unknown").refused("n-gram")


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """Text in which "chestnut" is an animal twice as often as it is a colour."""
    folder, random = tmp_path_factory.mktemp("farm"), np.random.RandomState(0)
    shapes = [("we fed the {} today", ANIMALS)] * 2 + [("it was painted {} again", COLOURS)]
    lines = [shape.format(random.choice([*kind, "chestnut"])) for shape, kind in shapes * 400]
    (folder / "text").write_text("\n".join(lines))
    distlm("prepare", folder / "text", "--out", folder / "data", "split.valid=0", "split.test=0").ok()
    train(folder / "data", folder / "run", "softmax=tree", "model.subwords=true", "model.buckets=4096").ok()
    return folder


def test_a_new_words_neighbours_follow_its_contexts_or_its_spelling(farm, unbroken, tmp_path):
    (tmp_path / "new.csv").write_text("body\nwe fed the yak today\nit was painted mauve again\n")
    options = ["--corpus", tmp_path / "new.csv", "text_field=body", "--count", 3, "--json"]
    found = distlm("neighbors", farm / "run", "yak", "mauve", *options).json()
    assert set(found["yak"]) <= {*ANIMALS, "chestnut"}
    assert set(found["mauve"]) <= {*COLOURS, "chestnut"}
    assert list(distlm("neighbors", farm / "run", "painter", "--count", 1, "--json").json()["painter"]) == [
        "painted"
    ]
    distlm("neighbors", unbroken, "gnu", *options).refused("'gnu'", "or in --corpus")


def test_senses_part_the_contexts(farm):
    command = ["neighbors", farm / "run", "chestnut", "--senses", 2, "--corpus", farm / "text", "--count", 4]
    animal, colour = distlm(*command, "--json").json()["chestnut"]
    assert (set(animal["substitutes"]), animal["examples"]) == (set(ANIMALS), ["we fed the [chestnut] today"])
    assert (set(colour["substitutes"]), colour["examples"]) == (
        set(COLOURS),
        ["it was painted [chestnut] again"],
    )
    assert animal["share"] == (farm / "text").read_text().count("the chestnut") / (
        farm / "text"
    ).read_text().count("chestnut")
    assert distlm(*command).lines()[1] == "    we fed the [chestnut] today"
    distlm(*command, "gnu").refused("'gnu' 0 times")
    distlm(*command[:5]).refused("--corpus")


@pytest.mark.slow
def test_a_trees_distributions_are_its_probabilities(data, tmp_path):
    train(data, tmp_path / "run", "softmax=tree", "train.max_steps=50").ok()
    ids, expected = list(vocabulary(data)), package.load(tmp_path / "run").next_words("w1 w2")
    (found,) = open_network(Folder(tmp_path / "run")).distributions(
        np.array([[ids.index("w2"), ids.index("w1")]])
    )
    assert np.log10(found[0]) == pytest.approx([expected[word] for word in ids], abs=1e-5)
