"""Word errors, cross-validation and the bootstrap, each against a plain definition."""

import random
from functools import cache

import numpy as np
import pytest

from distlm.config.schema import RescoreConfig
from distlm.tools.rescoring.nbest import Hypothesis, Lists
from distlm.tools.rescoring.weights import Rescoring, Weights, tune
from distlm.tools.rescoring.word_errors import (
    WordErrors,
    are_mismatched,
    bootstrap_interval,
    edit_distance,
    errors_by_kind,
)

from support import made_up_text


def rescoring(lists):
    """Each hypothesis is a text, a score and a log10 probability."""
    by_id = {
        str(at): [Hypothesis(str(at), text, score, [], text) for text, score, _ in each]
        for at, each in enumerate(lists)
    }
    log10_probs = np.array([log10_prob for each in lists for _, _, log10_prob in each], float)
    return Rescoring(Lists(by_id, "text", RescoreConfig()), log10_probs)


def noise(lists, seed):
    """Lists of several sizes, and errors that have nothing to do with their scores."""
    draw = random.Random(seed)

    def hypothesis():
        return "a " * draw.randrange(4), draw.gauss(), draw.gauss()

    scored = rescoring([[hypothesis() for _ in range(draw.randint(1, 6))] for _ in range(lists)])
    return scored, np.array([draw.randrange(5) for _ in scored.hypotheses])


@cache
def alignments(reference, words):
    """The substitutions, insertions and deletions of every alignment."""
    if not reference or not words:
        return {(0, len(words), len(reference))}
    differs = reference[0] != words[0]
    return (
        {(s + differs, i, d) for s, i, d in alignments(reference[1:], words[1:])}
        | {(s, i + 1, d) for s, i, d in alignments(reference, words[1:])}
        | {(s, i, d + 1) for s, i, d in alignments(reference[1:], words)}
    )


def test_kinds_of_error_are_those_of_the_best_of_all_alignments():
    draw = random.Random(0)
    for _ in range(300):
        a, b = (tuple(draw.choices("abc", k=draw.randrange(8))) for _ in range(2))
        best = min(alignments(a, b), key=lambda kinds: (sum(kinds), kinds[0]))
        assert (errors_by_kind(a, b), edit_distance(a, b)) == (best, sum(best))


@pytest.mark.parametrize("seed", range(5))
def test_a_bad_recogniser_is_told_from_mismatched_references(seed):
    draw, references = random.Random(seed), made_up_text(150, seed, words=2000).splitlines()
    words = " ".join(references).split()

    def recognised(error_rate):
        def heard(text):
            return " ".join(
                draw.choice(words) if draw.random() < error_rate else word for word in text.split()
            )

        by_id = {str(at): [Hypothesis(str(at), "", 0, [], heard(text))] for at, text in enumerate(references)}
        return Lists(by_id, "text", RescoreConfig())

    assert not any(are_mismatched(recognised(error_rate), references) for error_rate in (0, 0.5, 0.75))
    for wrong in (
        draw.sample(references, 150),
        [references[at] for at in sorted(range(150), key=str)],
        [*references[:120], *references[121:], "one more"],
        made_up_text(150, seed + 10, words=2000).splitlines(),
    ):
        assert are_mismatched(recognised(0.1), wrong)


def test_references_that_are_all_the_same_match():
    by_id = {str(at): [Hypothesis(str(at), "", 0, [], "wake up")] for at in range(30)}
    assert not are_mismatched(Lists(by_id, "text", RescoreConfig()), ["wake up"] * 30)


def test_the_interval_is_the_normal_one_for_many_lists():
    draw = np.random.RandomState(0)
    lengths = draw.randint(1, 30, 2000)
    changes = draw.binomial(lengths, 0.1) - draw.binomial(lengths, 0.3)
    rate = changes.sum() / lengths.sum()
    half = 1.96 * np.sqrt(((changes - rate * lengths) ** 2).sum()) / lengths.sum()
    found = bootstrap_interval(changes, lengths)
    assert found == pytest.approx([rate - half, rate + half], abs=0.1 * half)
    assert (found == bootstrap_interval(changes, lengths)).all()


def test_cross_validation_widens_the_interval_and_few_changes_get_none():
    errors = WordErrors(rescoring([[("a b", 0, 0), ("a c", 0, 0)]] * 20), ["a c"] * 20)

    def change(better, *options):
        return errors.change(2 * np.arange(20) + (np.arange(20) < better), *options)

    assert change(5) == {"wer": -5 / 40, "interval": None, "lists_better": 5, "lists_worse": 0}
    assert change(6)["interval"] == pytest.approx([-10 / 40, -2 / 40], abs=1 / 39)  # binomial quantiles
    assert np.ptp(change(6, True)["interval"]) == pytest.approx(2**0.5 * np.ptp(change(6)["interval"]))


@pytest.mark.parametrize("lists", [2, 7, 30])
def test_a_fold_gets_the_weights_that_the_other_folds_choose(lists):
    scored, errors = noise(lists, seed=lists)
    size = max(lists // 10, 1)
    fold = np.arange(lists) // size == 1
    others = tune(scored, errors * ~fold[scored.list_of]).weights
    assert (tune(scored, errors).held_out[fold] == scored.winners(others)[fold]).all()


def test_fitting_noise_gains_only_on_the_fitted_lists():
    fitted = held_out = 0
    for seed in range(5):
        scored, errors = noise(30, seed)
        tuned, expected = tune(scored, errors), (1 / np.bincount(scored.list_of))[scored.list_of] @ errors
        fitted += errors[scored.winners(tuned.weights)].sum() - expected
        held_out += errors[tuned.held_out].sum() - expected
    assert fitted < -30 < held_out


def test_one_list_is_not_cross_validated_and_a_useless_model_gets_no_weight():
    scored = rescoring([[("a", 0, -2), ("b", -1, -1)]])
    assert tune(scored, np.array([0, 1])) == (Weights(0, 0), None)
    assert tune(scored, np.array([1, 0])).weights.weight > 1
