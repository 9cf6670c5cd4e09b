"""Every kernel must agree with its reference on awkward sizes, at every vector width."""

import platform
import re

import numpy as np
import pytest

from distlm.data.examples import Reach, examples_at
from distlm.kernels import elementwise, library, spellings
from distlm.kernels.language import Target
from distlm.model.contexts import runs_of
from distlm.ngram.trie import Trie

SIZES = [1, 2, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 101, 131, 270]
HOST = library.host()
library.load()
TARGETS = {
    "avx2": HOST._replace(lanes=8, registers=16),
    # LLVM splits vectors that the processor cannot hold, so this shape runs anywhere.
    "avx512": HOST._replace(lanes=16, registers=32),
    "generic": Target("generic", "+sse2" * HOST.is_x86, 4, 16),
}


class Maker:
    """This makes arguments. A matrix lies inside a larger one, which shows any write out of bounds."""

    def __init__(self, seed):
        self.random = np.random.RandomState(seed)
        self.rows, self.columns, self.depth = self.random.choice(SIZES, 3).tolist()

    def floats(self, rows=None, columns=None, scale=1.0):
        shape = (rows or self.rows) + 2, (columns or self.columns) + 40
        return (scale * self.random.randn(*shape)).astype(np.float32)[1:-1, 3:-37]

    def vector(self, size):
        return self.floats(1, size)[0]

    def positive(self, *shape):
        values = self.floats(*shape)
        return np.add(np.abs(values), 0.1, out=values)

    def integers(self, size, low, high):
        return self.random.randint(low, high, size + 2)[1:-1]

    def starts(self, bags):
        return np.concatenate([[0], np.cumsum(self.integers(bags, 0, 5)) + 1])

    def one_of(self, *options):
        return options[self.random.randint(len(options))]

    def broadcast(self):
        return self.one_of(self.floats(), self.floats(rows=1), self.floats(columns=1), 0.7)


def multiply(make):
    out = make.floats()
    left = make.one_of(make.floats(make.rows, make.depth), make.floats(make.depth, make.rows).T)
    return out, left, make.floats(make.depth, scale=0.1), make.one_of(None, out, make.broadcast())


def add_rows(make):
    starts = make.one_of(None, make.starts(make.rows))
    entries = make.rows if starts is None else starts[-1]
    rows, weights = (
        make.one_of(None, make.integers(entries, -1, entries)),
        make.one_of(None, make.vector(entries)),
    )
    return (
        make.floats(),
        make.floats(entries),
        rows,
        starts,
        weights,
        make.one_of(None, make.random.permutation(entries)),
    )


def window_logits(make):
    width, places = make.one_of(16, 48), make.one_of(1, 4)
    pieces = [make.integers(5 * width, -40, 40).astype(np.int8) for _ in range(make.one_of(0, 1, 3))]
    words = make.integers(make.rows * places, 0, 9).reshape(-1, places)
    tables = make.floats(6, places * width), make.floats(3, places * width), make.floats(7, width, 0.1)
    hashed = make.integers(2 * make.rows, 0, 5 * len(pieces) or 1).reshape(-1, 2)
    return (
        make.vector(make.rows),
        words,
        make.integers(make.rows, -1, 7),
        *tables,
        make.vector(7),
        hashed,
        pieces,
    )


def dot_rows(make):
    starts = make.one_of(None, make.starts(make.rows))
    entries = make.rows if starts is None else starts[-1]
    rows = make.one_of(None, make.integers(entries, 0, entries))
    return make.vector(entries), make.floats(scale=0.1), make.floats(entries), rows, starts


def ragged_cross_entropy(make):
    starts = make.starts(make.rows)
    targets = (make.random.rand(make.rows) * np.diff(starts)).astype(int)
    return make.floats(1, starts[-1], 30)[0], make.vector(make.rows), starts, targets, make.vector(make.rows)


def decay(make):
    """Return a table's rows, its number of decayed columns, the decay so far, markers and an anchor."""
    rows = make.one_of(None, make.random.permutation(make.rows + 1)[:-1] - 1)
    markers = -make.integers(1 if rows is None else make.rows, 0, 3) / 10
    return (
        rows,
        make.one_of(0, make.columns - 1, make.columns),
        np.array([-0.25]),
        markers,
        make.one_of(None, make.floats()),
    )


def adam(make):
    return make.floats(), make.floats(), make.positive(), np.float32([2]), decay(make)[0]


def normalise_rows(make):
    return make.floats(), np.abs(make.floats(make.rows, 1)), np.float32([2]), decay(make)[0]


def descend(make):
    return make.floats(), make.floats(), np.float32([0.1]), make.one_of(0.0, -np.inf), *decay(make)


def cross_entropy(make):
    shift = make.floats(scale=5)
    inputs = make.positive(), shift, shift - make.positive(), make.broadcast(), 0.3, make.one_of(0.0, 1.0)
    return make.floats(), make.floats(), make.floats(), *inputs


def runs(make, context=37):
    """Return runs as `model.runs` makes them, with some examples left over, and their number of words."""
    tokens = make.random.randint(0, 30, 400)
    positions = (make.integers(make.rows, context, 300)[:, None] + np.arange(make.one_of(1, 9, 50))).ravel()
    contexts = examples_at(tokens, positions[: make.rows], 30, Reach(context + 1)).contexts
    words, *rows = runs_of(contexts, 30, slice(0))
    found = np.stack(rows)
    return found, len(words), context + make.rows


def read_runs(make):
    found, words, _ = runs(make)
    return (
        make.floats(words),
        make.floats(9, make.columns + 1),
        make.integers(words, -1, 9),
        found,
        make.one_of(0, 1),
    )


def summarise(make):
    (found, words, longest), count, window = runs(make), make.one_of(1, 3), make.one_of(1, 4)
    ages = np.minimum(make.random.randint(-1, 30, (window, make.rows)), found[1] - found[0])
    found = np.vstack([found, ages])
    x, weights = (
        make.floats(columns=(window + count) * make.columns, scale=0.1),
        make.floats(count * make.rows, longest),
    )
    learned = make.floats(count, scale=0.2), make.vector(count) - 2
    return x, weights, make.floats(words, scale=0.2), *learned, found, make.vector(longest)


def summarise_backward(make):
    x, weights, words, gates, rates, found, scratch = forward = summarise(make)
    library.KERNELS["summarise"](*forward)
    gradients = (
        make.floats(len(words)),
        make.floats(len(gates)),
        make.vector(len(gates)),
        make.floats(*x.shape, 0.01),
    )
    return *gradients, x, weights, words, gates, rates, found, make.floats(len(scratch), make.columns + 1)


def add_own_terms(make):
    starts = make.starts(make.columns)
    terms = make.floats(1, starts[-1], 30)[0], make.integers(starts[-1], -1, make.rows)
    return make.positive(2), make.floats(), *terms, starts


def own_gradients(make):
    starts = make.starts(make.rows)
    return make.vector(starts[-1]), make.vector(make.rows), make.vector(make.rows), starts


def trie(make):
    """Return the words and first children of a random trie of 60 words, whose levels may be empty."""
    keys = [np.arange(61)]
    for _ in range(make.one_of(0, 1, 3, 4)):
        parents = make.integers(
            make.one_of(5, 900) * bool(len(keys[-1])), 0, min(len(keys[-1]), make.one_of(5, 900)) or 1
        )
        keys.append(np.unique(parents * 61 + make.integers(len(parents), 0, make.one_of(5, 61))))
    found = Trie.of_keys(keys)
    return found.words, found.firsts


def find_children(make):
    while len((levels := trie(make))[0]) < 2:
        pass
    parents, wanted = make.integers(make.rows, -1, 7), make.integers(make.rows, 0, 61)
    return make.integers(make.rows, 0, 9), parents, wanted, levels[1][0], levels[0][1]


def score_words(make):
    words, firsts = trie(make)
    logs, backoffs = ([make.vector(len(each) + 1)[1:] for each in part] for part in (words, words[:-1]))
    state = np.zeros(len(words), int)
    state[0] = make.one_of(0, 61) * bool(backoffs)
    results = np.zeros(make.rows), np.zeros(make.rows, int)
    targets, request = (
        make.integers(make.rows, 0, make.one_of(5, 60)),
        np.array([make.rows, make.one_of(-1, 60)]),
    )
    return *results, state, targets, request, words, firsts, logs, backoffs


def look_up_words(make):
    words = [bytes(make.integers(size, 0, 2).tolist()) for size in make.integers(make.rows + 9, 0, 19)]
    keys = np.frombuffer(b"".join(spellings.key_of(each[:15]) for each in words[::2]), np.int64).reshape(
        -1, 2
    )
    slots = np.zeros(2**spellings.SLOT_BITS, np.int32)
    slots[spellings.slots_of(keys)] = np.arange(len(keys))
    chunks = [make.one_of(b" ", b"" if each else b" ") + each for each in words]
    text, edges = (
        np.frombuffer(b"".join(chunks) + b"x" * 16, np.uint8).copy(),
        np.cumsum([0, *map(len, chunks)]),
    )
    return np.zeros(len(words), int), text, edges, slots, keys.copy()


def formula(name, outputs=1):
    inputs = len(getattr(elementwise, name).kinds) - outputs - 1
    return lambda make: (
        *(make.floats() for _ in range(outputs)),
        make.floats(scale=8),
        *(make.broadcast() for _ in range(inputs)),
    )


ARGUMENTS = {
    each.__name__: each
    for each in (
        multiply,
        add_rows,
        dot_rows,
        ragged_cross_entropy,
        adam,
        normalise_rows,
        descend,
        cross_entropy,
    )
}
ARGUMENTS |= {
    each.__name__: each for each in (read_runs, summarise, summarise_backward, add_own_terms, own_gradients)
}
ARGUMENTS |= {
    name: formula(name) for name in ("copy", "times", "plus_product", "shifted_exp", "tanh", "tanh_backward")
}
ARGUMENTS |= {
    "find_children": find_children,
    "score_words": score_words,
    "look_up_words": look_up_words,
    "window_logits": window_logits,
    "relu_squared": formula("relu_squared"),
    "relu_squared_backward": formula("relu_squared_backward"),
    "norm_scale": lambda make: (make.floats(), make.positive(), 7),
    "highway": formula("highway", 3),
    "highway_backward": formula("highway_backward", 3),
    "transpose": lambda make: (make.floats(), make.floats(make.columns, make.rows)),
    "exponentiate": lambda make: (make.floats(scale=make.one_of(1, 1000)), make.floats(make.depth + 1)),
    "exclude": lambda make: (make.floats(), make.integers(make.columns, -1, make.rows)),
    "read_rows": lambda make: (make.floats(), make.floats(), *decay(make), decay(make)[0]),
    "dropout_mask": lambda make: (
        make.floats(),
        np.append(make.integers(2, -(2**63), 2**63), 9),
        make.depth,
        20_000,
        1.5,
    ),
    "invert": lambda make: (
        *(make.integers(size, 0, 9) for size in (21, make.rows)),
        make.integers(make.rows, -1, 20),
    ),
    "number_distinct": lambda make: (
        *(make.integers(size, 0, 9) for size in (make.rows, 20)),
        np.array([2]),
        make.integers(make.rows, -1, 20),
        np.array([0, 2, 0, 1] + [0] * 16),
    ),
}


@pytest.fixture(scope="module")
def libraries(quiet):
    return {
        name: library.load() if target == HOST else library.Library(target)
        for name, target in TARGETS.items()
    }


def after(function, name, seed):
    """Return all the memory around a function's arguments after the call."""
    arguments = ARGUMENTS[name](Maker(seed))
    function(*arguments)
    return [each if each.base is None else each.base for each in arguments if isinstance(each, np.ndarray)]


def test_no_kernel_is_left_out():
    assert set(ARGUMENTS) == {name for name, each in library.KERNELS.items() if each.reference}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_kernel_agrees_with_its_reference(monkeypatch, libraries, name, target):
    monkeypatch.setattr(library, "_loaded", libraries[target])
    kernel = library.KERNELS[name]
    for seed in range(120 if name == "multiply" else 30):
        for found, expected in zip(
            after(kernel, name, seed), after(kernel.reference, name, seed), strict=True
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg=f"seed {seed}")


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_vector_width_does_not_change_the_bits(monkeypatch, libraries, name):
    def results(target):
        monkeypatch.setattr(library, "_loaded", libraries[target])
        return [each.tobytes() for seed in range(10) for each in after(library.KERNELS[name], name, seed)]

    assert results("avx2") == results("avx512")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's back end for x86")
def test_code_for_avx512_uses_its_instructions():
    compiled = library.compile_kernels(Target("skylake-avx512", "+sse2,+avx512f", 16, 32))
    # This is the prefix of a 512-bit fused multiply-add on packed floats.
    assert re.search(rb"\x62..[\x40-\x5f][\x98\xa8\xb8]", compiled, re.DOTALL)


def test_exp_is_as_exact_as_float32_allows():
    x, found = np.linspace(-87, 87, 100_001, dtype=np.float32), np.empty(100_001, np.float32)
    elementwise.shifted_exp(found, x, 0.0, 1.0)
    errors = np.abs(found / np.exp(x.astype(float)) - 1)
    assert errors[np.abs(x) < 10].max() < 4e-7
    assert errors.max() < 2e-6
    elementwise.shifted_exp(found[:3], np.float32([-1e30, -np.inf, np.nan]), 0.0, 1.0)
    np.testing.assert_equal(found[:3], [0, 0, np.nan])


def test_an_array_of_another_type_is_refused():
    with pytest.raises(TypeError, match="float64"):
        elementwise.copy(np.zeros(3), 1.0)
