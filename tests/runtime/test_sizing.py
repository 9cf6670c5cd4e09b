import pytest

from distlm.config.schema import ParallelConfig
from distlm.parallel.layout import Layout
from distlm.runtime.sizing import choose_layout


@pytest.mark.parametrize(
    ("config", "vocab_size", "cores", "local", "layout"),
    [
        (ParallelConfig(), 17_906, 2, True, Layout(2, 1, 1)),
        (ParallelConfig(), 500, 2, True, Layout(1, 1, 2)),
        (ParallelConfig(), 17_906, 8, True, Layout(4, 1, 2)),
        (ParallelConfig(data=2), 1_000_000, 8, True, Layout(4, 2, 1)),
        (ParallelConfig(threads=4), 1_000_000, 64, False, Layout(16, 1, 4)),
        (ParallelConfig(), 17_906, 0, False, Layout(1, 1, 1)),
        (ParallelConfig(vocab=3), 500, 2, True, Layout(3, 1, 1)),
    ],
)
def test_the_default_layout_suits_the_cores(config, vocab_size, cores, local, layout):
    assert choose_layout(config, vocab_size, cores, local) == layout
