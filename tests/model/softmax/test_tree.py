import numpy as np
import pytest

from distlm.model.softmax.tree import ClassOrder


@pytest.mark.parametrize("size", [3, 4, 36, 37, 101, 17_906, 274_833])
def test_every_word_has_one_row_and_no_class_is_empty(size):
    order = ClassOrder(size)
    assert np.array_equal(order.words_of(range(size))[order.rows_of(np.arange(size))], np.arange(size))
    assert order.sizes.min() >= 1
