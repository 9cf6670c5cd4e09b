"""Fast scoring goes by a network's measured normaliser, which `eval` measures independently."""

import math
import re

import pytest

import distlm as package
from distlm.errors import UserError
from distlm.scoring.loading import open_network
from distlm.store.folder import Folder

from support import LONG, distlm, made_up_text, train

DRIFTING = ["optimizer.lr=0.05", "model.dropout=0"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(made_up_text(100, seed=7))
    return tmp_path / "text"


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["softmax=sampled"], ["softmax=tree"], LONG])
def test_the_sample_agrees_with_eval_and_repeats(data, text, tmp_path, settings):
    train(data, run := tmp_path / "run", *DRIFTING, *settings).ok()
    measured, network = distlm("eval", run, text, "--json").json(), open_network(Folder(run))
    sample, deviation = network.sampled_log_normalisers(), measured["log_normalizer_std"]
    assert sample.mean() == pytest.approx(measured["log_normalizer_mean"], abs=0.4 * deviation)
    assert sample.std() == pytest.approx(deviation, rel=0.3)
    assert (sample == network.sampled_log_normalisers()).all()


@pytest.mark.slow
def test_a_slight_penalty_is_refused_and_the_cure_works(data, models, text, tmp_path):
    train(data, slight := tmp_path / "slight", *DRIFTING, "softmax.normalizer_penalty=1e-6").ok()
    distlm("mix", slight, models["ngram"], "--fit", data, "--out", tmp_path / "mixed").ok()
    for model in (tmp_path / "mixed", next((slight / "checkpoints").iterdir())):
        distlm("score", model, text, "--fast").refused("nats", "standard deviation")
    with pytest.raises(UserError) as refusal:
        package.load(slight, fast=True)

    (cure,) = re.findall(r"softmax\.normalizer_penalty=\S+", str(refusal.value))
    train(data, cured := tmp_path / "cured", *DRIFTING, cure).ok()
    exact, fast = (package.load(cured, fast=fast).perplexity(text.read_text()) for fast in (False, True))
    assert abs(math.log(fast / exact)) < 0.2


def test_a_network_that_needs_no_penalty_is_accepted(data, text, tmp_path):
    train(data, run := tmp_path / "run", "optimizer.lr=1e-4").ok()  # It starts with a normaliser of 1.
    exact, fast = (package.load(run, fast=fast).perplexity(text.read_text()) for fast in (False, True))
    assert fast == pytest.approx(exact, rel=0.02)
