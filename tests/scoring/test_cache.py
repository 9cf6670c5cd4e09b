import numpy as np
import pytest

from distlm.data.examples import Reach, chunks_of_records
from distlm.scoring import mixture as module
from distlm.scoring.mixture import Cache, Weighting

from support import distlm, manifest, ngram, perplexity

V = 9


class Keys:
    reach = Reach(3, crosses=True)
    table = np.random.RandomState(0).randn(V + 1, 2, 4).astype(np.float32)

    def states(self, contexts):
        return self.table[contexts, [0, 1]].sum(1)


def by_the_formula(ids, place, cache, crosses):
    first = 0 if crosses else max((at + 1 for at in range(place) if ids[at] == 0), default=0)
    earlier = np.arange(max(first, place - cache.size), place)
    if not len(earlier):
        return np.nan
    states = Keys().states(next(chunks_of_records(ids, V, Reach(3, crosses))).contexts)
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    sharpness, forgetting = cache.weighting
    weights = np.exp(sharpness * states[earlier] @ states[place]) * (place - earlier) ** -forgetting
    return weights[ids[earlier] == ids[place]].sum() / weights.sum()


@pytest.mark.parametrize("seed", range(12))
def test_probabilities_follow_the_formula_and_sum_to_one(seed, monkeypatch):
    monkeypatch.setattr(module, "_QUERIES", 7)
    monkeypatch.setattr(module, "_STATES", 30)
    random, crosses, keys = np.random.RandomState(seed), seed % 2 == 0, Keys() if seed % 3 else None
    ids = random.randint(0, V, 120)
    cache = Cache(int(random.choice([1, 5, 40, 500])), V, keys, Weighting(5.0 * bool(keys), 0.5))
    chunks = list(chunks_of_records(ids, V, cache.reach._replace(crosses=crosses), 50))
    expected = [by_the_formula(ids, place, cache, crosses) for place in range(len(ids))]
    np.testing.assert_allclose(np.concatenate([cache.probs(each) for each in chunks]), expected, rtol=1e-4)
    for row in range(0, 50, 7):
        every = cache.probs(chunks[1].with_every_target(row, V))
        np.testing.assert_allclose(every[ids[50 + row]], expected[50 + row], rtol=1e-4)
        assert np.isnan(expected[50 + row]) or every.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_a_cache_helps_on_text_with_topics_and_survives_export_and_nesting(tmp_path):
    random = np.random.RandomState(0)
    for name in ("train", "valid", "test"):
        topics = [random.choice(200, 10) for _ in range(30)]
        lines = [
            " ".join(f"w{word}" for word in random.choice(topic, 9)) for topic in topics for _ in range(20)
        ]
        (tmp_path / name).write_text("\n".join(lines))
    data, held_out = tmp_path / "data", ["--valid", tmp_path / "valid", "--test", tmp_path / "test"]
    distlm("prepare", tmp_path / "train", *held_out, "--out", data).ok()
    counted, cached = ngram(data, tmp_path / "ngram", "order=2"), tmp_path / "cached"
    distlm("mix", counted, "--cache", 100, "--fit", data, "--out", cached, "--weights", "binned").ok()
    assert perplexity(cached, data) < 0.5 * perplexity(counted, data)
    assert perplexity(cached, data, "cross_records=false") < perplexity(counted, data)
    assert manifest(cached)["model"]["weights_alone"] != manifest(cached)["model"]["weights"]
    assert manifest(cached)["model"]["cache"]["sharpness"] == 0
    distlm("export", cached, "--out", tmp_path / "copy").ok()
    distlm("mix", cached, cached, "--fit", data, "--out", tmp_path / "nested", "--weights", "half").ok()
    for other in ("copy", "nested"):
        assert perplexity(tmp_path / other, data) == pytest.approx(perplexity(cached, data))


@pytest.mark.parametrize("options", [["--cache", 0], ["--cache", 10**9], ["--cache", 5, "--weights", "half"]])
def test_mistakes_get_one_line(data, unbroken, tmp_path, options):
    distlm("mix", unbroken, "--fit", data, "--out", tmp_path / "out", *options).refused("cache")
    assert not (tmp_path / "out").exists()
