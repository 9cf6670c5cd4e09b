import numpy as np
import pytest

from distlm.data.examples import Examples
from distlm.training.noising import CountFloor

from support import distlm, log_probs, made_up_text, train


def test_an_epoch_has_the_discounted_counts_on_average():
    counts = np.array([50, 20, 100, 30, 10, 5, 1, 0])
    words = np.repeat(np.arange(8), counts)
    batch, floor = Examples(np.full((len(words), 2), 8), words), CountFloor(counts, 2, seed=0)
    changed = [floor.applied(step, batch) for step in range(3000)]
    discount = (1 + 2) / (20 + 5)  # The deficit is spread over 20 unknown tokens and five seen words.
    expected = counts - discount * np.array([0, 20, 1, 1, 1, 1, 1, 0]) + [0, 0, 0, 0, 0, 0, 1, 2]
    found = np.mean([np.bincount(each.targets, minlength=8) for each in changed], 0)
    assert found == pytest.approx(expected, abs=0.08)
    assert all((each.contexts == 8).all() for each in changed)
    assert (floor.applied(7, batch).targets == changed[7].targets).all()
    assert CountFloor(counts, 0, seed=0).applied(1, batch) is batch


@pytest.mark.slow
def test_words_that_training_never_saw_do_not_sink(tmp_path):
    (tmp_path / "text").write_text(made_up_text(300))
    (tmp_path / "test").write_text(" ".join(f"new{number}" for number in range(20)))
    data, settings = tmp_path / "data", ["vocab.count_on=all", "vocab.min_count=1"]
    distlm("prepare", tmp_path / "text", "--test", tmp_path / "test", "--out", data, *settings).ok()
    means = []
    for floor in (0, 1):
        train(data, tmp_path / str(floor), f"train.count_floor={floor}", "train.epochs=8").ok()
        means.append(log_probs(tmp_path / str(floor), data)[:-1].mean())
    assert means[1] > means[0] + 1
    assert (
        "can spare" in train(data, tmp_path / "high", "train.count_floor=500", "train.max_steps=1").ok().err
    )
