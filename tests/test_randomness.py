import numpy as np

from distlm import randomness


def test_any_rows_equal_the_same_rows_of_the_whole_table():
    random = np.random.RandomState(0)
    for _ in range(50):
        width, (start, stop) = random.randint(1, 70), sorted(random.randint(0, 40, 2).tolist())
        for dtype in (np.uint16, np.uint32):
            whole = randomness.bits((1, "x"), range(40), width, dtype)
            assert np.array_equal(
                randomness.bits((1, "x"), range(start, stop), width, dtype), whole[start:stop]
            )


def test_draws_are_uniform_and_unrelated_between_keys():
    one, other = (randomness.uniform((seed, "x"), range(1000), 100).ravel() for seed in (1, 2))
    assert np.allclose(np.histogram(one, 10, (0, 1))[0], 10_000, rtol=0.04)
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.02
