"""A memo is a dictionary that computes what it lacks. A hit costs no more than in a plain one."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """It forgets everything when its keys' sizes reach `most`, which costs less than tracking their use."""

    def __init__(
        self, compute: Callable[[Key], Value], most: int, size_of: Callable[[Key], int] = lambda key: 1
    ) -> None:
        self._compute, self._most, self._size_of, self._size = compute, most, size_of, 0

    def __missing__(self, key: Key) -> Value:
        return self.keep(key, self._compute(key))

    def keep(self, key: Key, value: Value) -> Value:
        if self._size >= self._most:
            self.clear()
            self._size = 0
        self[key], self._size = value, self._size + self._size_of(key)
        return value
