import itertools

import numpy as np
import pytest

from distlm.studies.scaling_law import Law, study

LAW = Law(3.5, 0.8, 0.5, 1.2, 0.3)


def rows(sizes=(0.25, 1, 4, 16), lengths=(1, 4, 16, 64), noise=0.0):
    """A token takes a microsecond of each of two cores for every million parameters."""
    random = np.random.RandomState(0)
    return [
        {
            "model.hidden": size,
            "state": "finished",
            "parameters": size * 1e6,
            "tokens": length * 1e6,
            "operations": size * length,
            "train_seconds": size * length,
            "core_hours": 2 * size * length / 3600,
            "valid_perplexity": LAW.perplexity(size * 1e6, length * 1e6) * (1 + noise * random.randn()),
        }
        for size, length in itertools.product(sizes, lengths)
    ]


@pytest.mark.slow
def test_a_known_law_and_its_best_size_are_recovered():
    worse = [row | {"valid_perplexity": 999} for row in rows()]
    found = study(worse + rows(), ["model.hidden"], budget=100)
    assert found.law == pytest.approx(LAW, rel=0.08)
    assert max(map(abs, found.held_out_errors + found.extrapolation_errors)) < 0.01
    (advice,) = found.advice
    best = (0.5 * 0.8 / (0.3 * 1.2) * 100**0.3) ** (1 / 0.8)  # This minimises the loss where N D = 100.
    assert (advice.parameters, advice.tokens) == pytest.approx((best * 1e6, 1e8 / best), rel=0.05)
    assert (advice.cores, advice.nearest, advice.is_extrapolated) == (2, {"model.hidden": 4}, False)


@pytest.mark.slow
def test_noise_shows_in_the_held_out_error_and_far_budgets_are_marked():
    found = study(rows(noise=0.05), [], budget=1e6)
    assert 0.03 < np.abs(found.held_out_errors).mean() < 0.15
    assert found.advice[0].is_extrapolated


@pytest.mark.slow
def test_a_fixed_cost_for_each_token_and_each_run_does_not_flatter_large_models():
    def seconds(parameters, tokens):
        return 2 + (parameters / 1e6 + 3) * tokens / 1e6

    times = [(row, seconds(row["parameters"], row["tokens"])) for row in rows()]
    timed = [row | {"train_seconds": time, "core_hours": 2 * time / 3600} for row, time in times]
    (advice,) = study(timed, [], budget=1e5).advice
    assert advice.parameters > 16e6
    assert seconds(advice.parameters, advice.tokens) == pytest.approx(1e5, rel=0.15)


@pytest.mark.parametrize("few", [rows(sizes=(1, 4)), rows(lengths=(1, 1.01, 1.05, 4)), rows()[::3]])
def test_too_few_points_give_no_law(few):
    assert study(few, [], None) is None
