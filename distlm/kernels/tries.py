"""These kernels search the trie of an n-gram model, which `distlm.ngram.trie` describes.

A large trie lies outside the processor's caches. So a block of searches runs in step, and each fetches its
next probe while the others take theirs. No index that is read from the trie is trusted, because a mapped
file may be damaged.
"""

from collections.abc import Iterator

import numpy as np

from distlm.kernels.language import (
    DOUBLE,
    INT,
    INT32,
    Array,
    Arrays,
    Doubles,
    Floats,
    Integers,
    Span,
    Value,
    Variable,
    Words,
    as_type,
    loop,
    minimum,
    repeat_while,
    select,
    when,
)
from distlm.kernels.library import kernel

_BLOCK = 256
_LANES = 16  # A search ends by comparing this many words at once.
_END = 0
_MINUS_ZERO = -(2**31)  # These are the bits of the float -0.


def _one_if(condition: Value) -> Value:
    return condition.convert("zext", INT)


class _Searches:
    """This emits a block of binary searches among nodes' children. It avoids unpredictable branches."""

    def __init__(self, firsts: Integers, words: Words) -> None:
        self._firsts, self._words, self._count, self._left = firsts, words, Variable(0), Variable(0)
        self._items, self._wanted, self._low, self._size, self._open = (
            Integers.on_stack(_BLOCK + 1) for _ in range(5)
        )

    def add(self, item: Value, parent: Value, word: Value, is_needed: Value) -> None:
        at, low = self._count.value, self._firsts[parent]
        # Children are sorted and distinct, so a word stands no further in than its id.
        size = minimum(minimum(self._firsts[parent + 1], self._words.columns) - low, word + 1)
        is_needed &= (low >= 0) & (low < self._words.columns) & (size > 0)
        self._items[at], self._wanted[at], self._count.value = item, word, at + _one_if(is_needed)
        self._narrow(at, low, size * _one_if(is_needed))

    def _narrow(self, at: Value, low: Value, size: Value) -> None:
        self._low[at], self._size[at], self._open[self._left.value] = low, size, at
        self._left.value += _one_if(is_wide := size > _LANES)
        self._words.prefetch(0, low + select(is_wide, size >> 1, 0))
        self._words.prefetch(0, low + select(is_wide, size >> 1, size - 1))

    def results(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the searches that could succeed, as (item, node, whether there is such a node)."""
        with repeat_while(lambda: self._left.value > 0):
            count, self._left.value = self._left.value, 0
            for place in loop(0, count):
                at = self._open[place]
                low, half = self._low[at], self._size[at] >> 1
                low += half * _one_if(self._words[low + half] <= self._wanted[at])
                self._narrow(at, low, self._size[at] - half)
        for at in loop(0, self._count.value):
            place = self._words.place_of(self._wanted[at], Span(self._low[at], _LANES, self._size[at]))
            yield self._items[at], self._low[at] + place, place < self._size[at]


def _child(firsts: np.ndarray, words: np.ndarray, parent: int, word: int) -> int:
    children = range(firsts[parent], firsts[parent + 1]) if parent >= 0 else ()
    return next((node for node in children if words[node] == word), -1)


def _find_children(
    found: np.ndarray, parents: np.ndarray, wanted: np.ndarray, firsts: np.ndarray, words: np.ndarray
) -> None:
    found[...] = [_child(firsts, words, *each) for each in zip(parents, wanted, strict=True)]


@kernel(_find_children)
def find_children(
    found: Integers, parents: Integers, wanted: Integers, firsts: Integers, words: Words
) -> None:
    """Find each parent's child that adds the wanted word. -1 stands for no node."""
    for start in loop(0, found.columns, _BLOCK):
        searches = _Searches(firsts, words)
        for item in loop(start, minimum(start + _BLOCK, found.columns)):
            found[item], parent = -1, parents[item]
            searches.add(item, select(parent < 0, 0, parent), wanted[item], parent >= 0)
        for item, node, is_found in searches.results():
            found[item] = select(is_found, node, -1)


def _score_words(
    found: np.ndarray,
    lengths: np.ndarray,
    state: np.ndarray,
    targets: np.ndarray,
    request: np.ndarray,
    *trie: list[np.ndarray],
) -> None:
    (count, restart), (words, firsts, logs, backoffs) = request, trie
    context = [node - 1 for node in state if node]
    for at, target in enumerate(targets[:count]):
        path = [target]
        for level, node in enumerate(context):
            if (child := _child(firsts[level], words[level + 1], path[-1], words[level][node])) < 0:
                break
            path.append(child)
        weights = [float(backoffs[level][context[level]]) for level in range(len(path) - 1, len(context))]
        found[at], lengths[at] = sum(weights, float(logs[len(path) - 1][path[-1]])), len(path)
        context = ([restart] * int(restart >= 0) if target == _END else path)[: len(backoffs)]
        while context and backoffs[len(context) - 1].view(np.int32)[context[-1]] == _MINUS_ZERO:
            context.pop()
    state[...] = [node + 1 for node in context] + [0] * (len(state) - len(context))


@kernel(_score_words)
def score_words(
    found: Doubles,
    lengths: Integers,
    state: Integers,
    targets: Integers,
    request: Integers,
    words: Arrays,
    firsts: Arrays,
    logs: Arrays,
    backoffs: Arrays,
) -> None:
    """Give consecutive words their log probabilities under a back-off model, and their n-grams' lengths.

    `request` holds the number of targets, and the context that follows an end mark: a word, or -1 for none.
    `state` is the context before the first word, and becomes the one after the last. For each level, it holds
    1 + the node of so many of the last words, or 0. It drops the contexts whose back-off weight is -0.
    """
    for start in loop(0, request[0], _BLOCK):
        block = _Block(targets.part(0, 1, start, minimum(request[0] - start, _BLOCK)), request[1])
        for level in loop(0, backoffs.rows):
            block.exchange(state, level)
            inner = minimum(level + 1, backoffs.rows - 1)
            block.extend(
                level,
                _Searches(firsts.item(Integers, level), words.item(Words, level + 1)),
                words.item(Words, level),
                backoffs.item(Floats, level),
                [logs.item(Floats, level + 1), firsts.item(Integers, inner)],
            )
        for item in loop(0, block.size):
            own = logs.item(Floats, block.levels[item])[block.nodes[item]].convert("fpext", DOUBLE)
            found[start + item], lengths[start + item] = own + block.weights[item], block.levels[item] + 1

        is_needed = Variable(0)
        for back in loop(0, backoffs.rows):
            level = backoffs.rows - 1 - back
            with when(state[level] > 0):
                bits = backoffs.item(Floats, level)[state[level] - 1].convert("bitcast", INT32)
                is_needed.value |= _one_if(bits.differs_from(_MINUS_ZERO))
            state[level] *= is_needed.value


class _Block:
    """This emits the search for some consecutive words' longest n-grams, a level at a time.

    A word's node is the next word's context, and only a word with a context can reach the level above.
    """

    def __init__(self, targets: Integers, restart: Value) -> None:
        self._targets, self.size, self._count = targets, targets.columns, Variable(0)
        self.nodes, self.levels, self._items, self._contexts, self._earlier, self._earlier_contexts = (
            Integers.on_stack(_BLOCK + 2) for _ in range(6)
        )
        self.weights, self._last = Doubles.on_stack(_BLOCK), Variable(-1)
        for item in loop(0, self.size):
            self.nodes[item], self.levels[item], self.weights[item] = targets[item], 0, 0
            self._follow(item, select(targets[item].equals(_END), restart, targets[item]))

    def _follow(self, item: Value, context: Value) -> None:
        """List the word after `item` as having this context, unless that is -1."""
        self._items[self._count.value], self._contexts[self._count.value] = item + 1, context
        self._count.value += _one_if((context >= 0) & (item + 1 < self.size))
        self._last.value = select((item + 1).equals(self.size), context, self._last.value)

    def exchange(self, state: Integers, level: Value) -> None:
        """Take the first word's context from the state, and put in the one that follows the last word."""
        last = self._last.value
        self._follow(as_type(-1, INT), state[level] - 1)
        state[level], self._last.value = last + 1, -1

    def extend(
        self, level: Value, searches: _Searches, words: Words, backoffs: Floats, later: list[Array]
    ) -> None:
        """Find the n-grams of the next level, or else back off. `later` will be read at the nodes found."""
        count, self._count.value = self._count.value, 0
        for at in loop(0, count):
            item = self._earlier[at] = self._items[at]
            context = self._earlier_contexts[at] = self._contexts[at]
            is_level = self.levels[item].equals(level)
            searches.add(item, self.nodes[item] * _one_if(is_level), words[context], is_level)
            backoffs.prefetch(0, context)
        for item, node, is_found in searches.results():
            self.nodes[item] = select(is_found, node, self.nodes[item])
            self.levels[item] += _one_if(is_found)
            self._follow(item, select(is_found & self._targets[item].differs_from(_END), node, -1))
            for each in later:
                each.prefetch(0, node * _one_if(is_found))
        for at in loop(0, count):
            item, weight = self._earlier[at], backoffs[self._earlier_contexts[at]]
            self.weights[item] += select(self.levels[item] > level, 0, weight).convert("fpext", DOUBLE)
