import numpy as np
import pytest

from distlm.network.softmax.tree import ClassOrder


@pytest.mark.parametrize("size", [3, 4, 36, 37, 101, 17_906, 274_833])
def test_every_word_has_one_row_and_shards_hold_whole_classes(size):
    order = ClassOrder(size)
    assert np.array_equal(order.words_of(range(size))[order.rows_of(np.arange(size))], np.arange(size))
    assert order.sizes.min() >= 1
    for shards in (1, 3, order.most_shards):
        cuts = [order.shard(shards, index) for index in range(shards)]
        assert [0, *(cut.stop for cut in cuts)] == [*(cut.start for cut in cuts), size]
        assert {cut.start for cut in cuts if cut} <= set(order.edges.tolist())


def test_shards_get_even_rows_and_even_work_under_zipfs_law():
    order, shares = ClassOrder(274_833), 1 / np.arange(1, 274_834)
    work = order.by_class(shares) * order.sizes
    for each in (work, order.sizes):
        assert [part.sum() for part in np.array_split(each, 8)] == pytest.approx(
            [each.sum() / 8] * 8, rel=0.05
        )
