import numpy as np
import pytest
import torch

from distlm.tools.words.priors import predicted_rows

from support import assert_normalised, distlm, perplexity, train

ENDINGS = "ing", "ness", "ously"


def made_up_words(random, count):
    return ["".join(random.choice(list("bcdfghjklm"), 6)) + ENDINGS[at % 3] for at in range(count)]


def test_a_row_is_predicted_from_other_words_spelling_and_never_from_itself():
    words = made_up_words(np.random.RandomState(0), 900)
    generator, counts = torch.Generator().manual_seed(0), torch.full([900], 20.0)
    by_ending, noise = torch.eye(3).repeat(300, 1), torch.randn(900, 3, generator=generator)
    assert (predicted_rows(by_ending + 0.1 * noise, words, counts) - by_ending).square().mean() < 0.01
    assert np.corrcoef(predicted_rows(noise, words, counts).ravel(), noise.ravel())[0, 1] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["model.tied=true", "softmax=tree"]])
def test_the_prior_helps_where_spelling_tells_a_words_use(tmp_path, settings):
    random = np.random.RandomState(0)
    words = made_up_words(random, 1500)
    drawn = (1500 ** random.rand(2500, 3)).astype(int)
    (tmp_path / "text").write_text(
        "".join(" ".join(f"before{at % 3} {words[at]} after{at % 3}" for at in row) + "\n" for row in drawn)
    )
    data, run, out = tmp_path / "data", tmp_path / "run", tmp_path / "model"
    distlm(
        "prepare",
        tmp_path / "text",
        "--out",
        data,
        "vocab.min_count=1",
        "split.valid=0.15",
        "split.test=0.15",
    ).ok()
    train(data, run, *settings).ok()
    table = distlm("export", run, "--out", out, "--prior", data).lines()
    assert float(table[-1].split()[-1]) == pytest.approx(perplexity(out, data, "--split", "valid"), abs=0.01)
    assert perplexity(out, data) < perplexity(run, data)
    assert_normalised(out, data)
