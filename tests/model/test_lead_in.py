import numpy as np
import pytest

from distlm.data.vocabulary import END
from distlm.model.contexts import LeadIn

from support import LONG, distlm, perplexity, train

COUNTS = np.array([900, 10, 50, 0, 40])
START = len(COUNTS)


def test_only_the_padding_beyond_the_start_mark_is_replaced():
    contexts = [
        [START, START, START, START, START],
        [3, START, START, START, START],
        [3, END, END, END, END],
        [3, START, START, 3, START],
        [3, 3, 3, 3, 3],
    ]
    assert (
        LeadIn(COUNTS, 5).applied(np.array(contexts)).tolist()
        == [
            [START, 4, 2, 4, 2],  # The points 0.618, 0.236, 0.854 and 0.472 fall on these words.
            [3, START, 4, 2, 4],
            [3, END, 4, 2, 4],
            *contexts[3:],
        ]
    )


def test_the_words_have_their_training_frequencies():
    (words,) = LeadIn(COUNTS, 201).applied(np.full((1, 201), START))
    assert np.bincount(words[1:]) / 200 == pytest.approx([0, 0.1, 0.5, 0, 0.4], abs=0.01)


@pytest.mark.slow
def test_it_improves_lone_records_of_text_whose_words_come_in_bursts(tmp_path, monkeypatch):
    random = np.random.RandomState(0)
    topics = [random.choice(200, 30) for _ in range(250)]
    lines = (" ".join(f"w{word}" for word in random.choice(each, 6)) for each in topics for _ in range(15))
    text, data, run = tmp_path / "text", tmp_path / "data", tmp_path / "run"
    text.write_text("\n".join(lines))
    distlm("prepare", text, "--out", data).ok()
    train(data, run, *LONG, "model.features=32", "model.dropout=0").ok()
    found = perplexity(run, data, "cross_records=false")
    monkeypatch.setattr(LeadIn, "applied", lambda _, contexts: contexts)
    assert found < 0.95 * perplexity(run, data, "cross_records=false")
