from collections import Counter

import pytest

import distlm as package

from support import distlm


def test_the_next_words_are_the_models(any_model):
    expected = package.load(any_model).next_words("w1 w2", top=4)
    found = [line.split("\t") for line in distlm("generate", any_model, "w1", "w2", "--next", 4).lines()]
    assert [(word, float(chance)) for chance, word in found] == [
        (word, pytest.approx(10**log, abs=1e-6)) for word, log in expected.items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "top_k"), [(1, 1000), (2, 3), (0, 1000)])
def test_draws_follow_the_tempered_distribution_without_the_unknown_word(models, temperature, top_k):
    logs = package.load(models["ngram"]).next_words("w0")
    del logs["<unk>"]
    top = list(logs.items())[: top_k if temperature else 1]
    mass = {word: 10 ** (log / (temperature or 1)) for word, log in top}
    options = ["--count", 1000, "--max-words", 1, "--temperature", temperature, "--top-k", top_k]
    drawn = Counter(
        line[3:] or "</s>" for line in distlm("generate", models["ngram"], "w0", *options).lines()
    )
    assert set(drawn) <= set(mass)
    for word, its in mass.items():
        assert drawn[word] / 1000 == pytest.approx(its / sum(mass.values()), abs=0.05)


def test_the_seed_decides_the_text(unbroken):
    first, again, other = (
        distlm("generate", unbroken, "--count", 20, "--seed", seed).lines() for seed in (1, 1, 2)
    )
    assert first == again != other
    assert all(first)
    assert len(set(first)) > 10
    result = distlm("generate", unbroken, "w1 martian")
    assert result.out.startswith("w1 martian")
    assert "'martian'" in result.err
    distlm("generate", unbroken, "--temperature", -1).refused("--temperature")
    distlm("generate", unbroken, "--top-k", 0).refused("--top-k")


def test_a_setting_is_not_taken_for_a_prompt(models):
    distlm("generate", models["ngram"], "w1", "top_k=3").refused("--top-k 3")
    distlm("generate", models["ngram"], "w1 top_k=3").ok()
