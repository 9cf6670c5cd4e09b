import numpy as np
import pytest

from distlm.data.examples import Examples
from distlm.data.vocabulary import UNKNOWN
from distlm.training.noising import WordDropout

from support import LONG, rows, train

COUNTS = np.array([100, 50, 9800, 40, 8, 2, 0])
START = len(COUNTS)


def test_a_word_is_hidden_by_its_share_of_the_text_and_in_all_its_places():
    batch = Examples(np.tile(np.arange(START + 1), (3, 1)), np.arange(4, 7))
    changed = [WordDropout(COUNTS, 0.6, seed=0).applied(step, batch) for step in range(3000)]
    hidden = np.array([each.contexts == UNKNOWN for each in changed])
    expected = [0, 1, *(0.6 / (1 + 5000 * COUNTS[2:] / COUNTS.sum())), 0]
    assert hidden.mean((0, 1)) == pytest.approx(expected, abs=0.03)
    assert (hidden == hidden[:, :1]).all()
    assert all((each.targets == batch.targets).all() for each in changed)


@pytest.mark.cluster
def test_it_changes_the_run_alike_on_any_layout_and_after_a_resume(data, tmp_path):
    def losses(name, *calls):
        for settings in calls:
            train(data, tmp_path / name, *LONG, "train.max_steps=40", *settings.split()).ok()
        return dict(rows(tmp_path / name, "loss"))

    hide = "train.word_dropout=0.9"
    whole = losses("whole", hide)
    assert losses("resumed", f"{hide} train.max_steps=15", hide) == whole
    assert losses("shared", f"{hide} parallel.data=2") == pytest.approx(whole, rel=1e-5)
    assert losses("without", "") != pytest.approx(whole, rel=1e-4)
