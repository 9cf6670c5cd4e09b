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
    Arrays,
    Doubles,
    Floats,
    Integers,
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

MOST_ORDER = 256

_BLOCK, _PATH_CELLS = 256, 8 * MOST_ORDER
_END = 0
_MINUS_ZERO = -(2**31)  # These are the bits of the float -0.


def _one_if(condition: Value) -> Value:
    return condition.convert("zext", INT)


class _Searches:
    """This emits a block of binary searches among nodes' children. It avoids unpredictable branches."""

    def __init__(self, firsts: Integers, words: Words) -> None:
        self._firsts, self._words, self._count = firsts, words, Variable(0)
        self._items, self._wanted, self._low, self._size, self._open = (
            Integers.on_stack(_BLOCK + 1) for _ in range(5)
        )

    def add(self, item: Value, parent: Value, word: Value, is_needed: Value) -> None:
        at, low = self._count.value, self._firsts[parent]
        # Children are sorted and distinct, so a word stands no further in than its id.
        size = minimum(minimum(self._firsts[parent + 1], self._words.columns) - low, word + 1)
        self._items[at], self._wanted[at], self._low[at], self._size[at] = item, word, low, size
        self._open[at] = at
        self._words.prefetch(0, low + (size >> 1))
        self._count.value = at + _one_if(is_needed & (low >= 0) & (low < self._words.columns) & (size > 0))

    def results(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the searches that could succeed, as (item, node, whether that is the wanted child)."""
        left = Variable(self._count.value)
        with repeat_while(lambda: left.value > 0):
            count, left.value = left.value, 0
            for place in loop(0, count):
                at = self._open[place]
                low, half = self._low[at], self._size[at] >> 1
                low += half * _one_if(self._words[low + half] <= self._wanted[at])
                size = self._size[at] - half
                self._low[at], self._size[at], self._open[left.value] = low, size, at
                self._words.prefetch(0, low + (size >> 1))
                left.value += _one_if(size > 1)
        for at in loop(0, self._count.value):
            yield self._items[at], self._low[at], self._words[self._low[at]].equals(self._wanted[at])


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
    history = backoffs.rows
    block = minimum(as_type(_PATH_CELLS, INT) // (history + 1) - 1, _BLOCK)
    contexts = Integers.on_stack(_PATH_CELLS, block + 1)  # This has the nodes before each target, by level.
    nodes, depths, growing = (Integers.on_stack(_BLOCK + 1) for _ in range(3))
    for start in loop(0, request[0], block):
        size, own = minimum(block, request[0] - start), targets.part(0, 1, start)
        for level in loop(0, history):
            contexts[level, 0] = state[level] - 1
        for item in loop(0, size):
            nodes[item], depths[item], growing[item] = own[item], 0, item
            contexts[0, item + 1] = select(own[item].equals(_END), request[1], own[item])

        count = Variable(size)
        for level in loop(0, history):
            shorter, searches = (
                words.item(Words, level),
                _Searches(firsts.item(Integers, level), words.item(Words, level + 1)),
            )
            for at in loop(0, count.value):
                item = growing[at]
                before = contexts[level, item]
                searches.add(item, nodes[item], shorter[select(before < 0, nodes[item], before)], before >= 0)
            for item in loop(0, size):
                contexts[level + 1, item + 1] = -1
            count.value, inner = 0, minimum(level + 1, history - 1)
            needed = logs.item(Floats, level + 1), backoffs.item(Floats, inner), firsts.item(Integers, inner)
            for item, node, is_found in searches.results():
                nodes[item], depths[item] = (
                    select(is_found, node, nodes[item]),
                    depths[item] + _one_if(is_found),
                )
                contexts[level + 1, item + 1] = select(is_found & own[item].differs_from(_END), node, -1)
                growing[count.value] = item
                count.value += _one_if(is_found)
                for each in needed:
                    each.prefetch(0, node * _one_if(is_found))

        for item in loop(0, size):
            total = Variable(logs.item(Floats, depths[item])[nodes[item]].convert("fpext", DOUBLE))
            for level in loop(0, history):
                is_used = (level >= depths[item]) & (contexts[level, item] >= 0)
                weights = backoffs.item(Floats, level * _one_if(is_used))
                weight = weights[contexts[level, item] * _one_if(is_used)]
                total.value += select(is_used, weight, 0).convert("fpext", DOUBLE)
            found[start + item], lengths[start + item] = total.value, depths[item] + 1
        _store_state(state, contexts.part(0, history, size), backoffs)


def _store_state(state: Integers, context: Integers, backoffs: Arrays) -> None:
    is_needed = Variable(0)
    for back in loop(0, context.rows):
        level = context.rows - 1 - back
        with when(context[level, 0] >= 0):
            bits = backoffs.item(Floats, level)[context[level, 0]].convert("bitcast", INT32)
            is_needed.value |= _one_if(bits.differs_from(_MINUS_ZERO))
        state[level] = (context[level, 0] + 1) * is_needed.value
