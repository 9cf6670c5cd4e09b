import itertools

import numpy as np
import pytest

from distlm.studies.scaling_law import Law, fit, study

LAW = Law(3.5, 0.8, 0.5, 1.2, 0.3)


def rows(sizes=(0.25, 1, 4, 16), lengths=(1, 4, 16, 64), noise=0.0):
    """A token takes a microsecond of each of two cores for every million parameters."""
    random = np.random.RandomState(0)
    return [
        {
            "model.hidden": size,
            "state": "finished",
            "network_parameters": size * 1e6,
            "tokens": length * 1e6,
            "operations": size * length,
            "train_seconds": size * length,
            "core_hours": 2 * size * length / 3600,
            "valid_perplexity": LAW.perplexity(size * 1e6, length * 1e6) * (1 + noise * random.randn()),
        }
        for size, length in itertools.product(sizes, lengths)
    ]


def settings_of(row):
    return [f"model.hidden={row['model.hidden']}"]


@pytest.mark.slow
def test_a_known_law_and_its_best_size_are_recovered():
    worse = [row | {"valid_perplexity": 999} for row in rows()]
    found = study(worse + rows(), settings_of, 1e9, budget=100)
    assert found.law == pytest.approx(LAW, rel=0.08)
    assert max(map(abs, found.held_out_errors + found.extrapolation_errors)) < 0.01
    (advice,) = found.advice  # Where N D = 100, the loss is least at N = 6.4.
    assert (advice.cores, advice.settings) == (2, ["model.hidden=4", "train.tokens=25000000"])
    assert (advice.seconds, advice.perplexity) == pytest.approx((100, LAW.perplexity(4e6, 25e6)), rel=0.01)


@pytest.mark.slow
def test_noise_shows_in_the_held_out_error():
    assert 0.03 < np.abs(study(rows(noise=0.05), settings_of, 1e9, None).held_out_errors).mean() < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(("corpus", "tokens"), [(1e6, 64e6), (1e8, 1e8), (1e12, 64e7)])
def test_advice_stays_within_an_epoch_and_near_the_studied_runs(corpus, tokens):
    (advice,) = study(rows(), settings_of, corpus, budget=1e6).advice
    assert advice.settings == ["model.hidden=16", f"train.tokens={tokens:.0f}"]
    assert "range ends" in str(advice)


@pytest.mark.parametrize("few", [rows(sizes=(1, 4)), rows(lengths=(1, 1.01, 1.05, 4)), rows()[::3]])
def test_too_few_points_give_no_law(few):
    assert study(few, settings_of, 1e9, None) is None


def test_a_law_whose_terms_are_coupled_is_followed_far_beyond_its_points():
    law = Law(0, 400, 0.35, 300, 0.3, 0.25)
    sizes, lengths = np.array(list(itertools.product((1e6, 2e6, 4e6), (1e6, 2e6, 4e6, 8e6)))).T
    found = fit(sizes, lengths, law.perplexity(sizes, lengths))
    assert found.perplexity(1e7, 1e8) == pytest.approx(law.perplexity(1e7, 1e8), rel=0.02)
