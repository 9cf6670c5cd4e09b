"""The rivals must be real language models, and a race must measure each contender once."""

import csv

import numpy as np
import pytest
import torch

from distlm.data.dataset import Dataset
from distlm.studies.rivals import RIVALS, Rival

from support import distlm


@pytest.mark.parametrize("name", RIVALS)
@pytest.mark.parametrize("is_training", [True, False])
def test_a_rival_never_sees_a_later_word(name, is_training):
    def states(x):
        torch.manual_seed(0)
        with torch.set_grad_enabled(is_training):
            return RIVALS[name](64).train(is_training)(x)

    x = torch.randn(3, 64, 64)
    found, changed = states(x), states(torch.cat([x[:, :40], -x[:, 40:]], 1))
    torch.testing.assert_close(changed[:, :40], found[:, :40])
    assert not torch.allclose(changed[:, 40], found[:, 40], atol=1e-3)


@pytest.mark.parametrize("name", RIVALS)
def test_a_rival_without_features_has_the_unigrams_perplexity(data, name):
    data = Dataset.at([str(data)])
    rival = Rival(name, data, 1e9, 0)
    rival._table[:, :-1] = 0
    targets = np.concatenate([examples.targets for examples in data.split("valid", 2)])
    log_probs = rival._table[:, -1].log_softmax(0).numpy()[targets]
    assert rival.perplexity() == pytest.approx(np.exp(-log_probs.mean()), rel=1e-5)


@pytest.mark.slow
def test_a_race_writes_its_table_and_plot_and_repeats_nothing(data, tmp_path):
    command = "bench", data, "--out", tmp_path, "bench.budgets=[1s]", "parallel.threads=1"
    first = distlm(*command).ok()
    table = list(csv.DictReader((tmp_path / "race.csv").read_text().splitlines()))
    assert [row["method"] for row in table] == ["distlm", *RIVALS]
    assert all(1 < float(row["valid_perplexity"]) < Dataset.at([str(data)]).vocab_size for row in table)
    assert (tmp_path / "race.png").exists() and not (tmp_path / ".distlm-race").exists()
    again = distlm(*command).ok()
    assert again.out == first.out and "training LSTM" in first.err and "training" not in again.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [("parallel.data=2", "single processes"), ("device=cuda", "CPU"), ("bench.budgets=[0]", "from 1s")],
)
def test_a_race_refuses_what_it_cannot_compare(data, tmp_path, setting, message):
    distlm("bench", data, "--out", tmp_path, "bench.budgets=[1s]", setting).refused(message)
    distlm("bench", "--out", tmp_path, "bench.budgets=[1s]").refused("validation split")
