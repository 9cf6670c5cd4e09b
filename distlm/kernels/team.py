"""A team of threads runs tasks, each of which is a list of kernel calls, with no Python in between.

Tasks are grouped in phases, and a phase opens when every task before it is done. Any free thread takes the
next open task, so a thread that is late, or has lost its core, delays only the task that it holds. A thread
with nothing to do spins briefly and then sleeps.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from distlm.kernels.language import (
    INT,
    INT32,
    POINTER,
    VOID,
    Integers,
    Value,
    Variable,
    as_type,
    branch,
    call,
    code,
    maximum,
    repeat_while,
    when,
)
from distlm.kernels.library import Kernel

_SPINS = 6000  # This takes about 0.15 ms, which is a little more than it costs to be woken.
_FLUSH_DENORMALS = 0x8040

# These are the offsets of a team's shared words, in bytes. Tasks are counted over the team's whole life.
_CLAIMED, _OPEN, _DONE, _FIRST, _END, _TASKS, _SLEEPERS, _MUTEX, _CONDITION, _SIZE = range(0, 1280, 128)


class Task(NamedTuple):
    """The team reads a task as a row of integers."""

    first_call: int
    """This is the address of the first call: a kernel's address, the number of words, and the words."""
    calls: int
    phase_end: int
    """This is the number of tasks up to the end of this one's phase."""
    counter: int
    """The task is skipped unless the integer at this address is greater than `item`."""
    item: int
    run_end: int
    """If the task is skipped, so are all that come before the task of this number."""


class _Shared:
    """This emits the operations on a team's shared words."""

    def __init__(self, words: Integers) -> None:
        self._base = words.address

    def __getitem__(self, word: int) -> Value:
        return Value(code.build.load_atomic(self._base.offset(word).llvm, "seq_cst", 8, typ=INT))

    def __setitem__(self, word: int, value: Value) -> None:
        self._exchange("xchg", word, value)

    def add(self, word: int, amount: Value | int) -> Value:
        return self._exchange("add", word, as_type(amount, INT)) + amount

    def claim_up_to(self, end: Value) -> Value:
        """Claim every task before `end` that is still free, and return their number."""
        return maximum(end - self._exchange("max", _CLAIMED, end), 0)

    def _exchange(self, operation: str, word: int, value: Value) -> Value:
        return Value(code.build.atomic_rmw(operation, self._base.offset(word).llvm, value.llvm, "seq_cst"))

    def claim(self, task: Value) -> Value:
        claimed = self._base.offset(_CLAIMED).llvm
        swap = code.build.cmpxchg(claimed, task.llvm, (task + 1).llvm, "seq_cst", "seq_cst")
        return Value(code.build.extract_value(swap, 1))

    def field(self, task: Value, name: str) -> Value:
        at = (task - self[_FIRST]) * len(Task._fields) + Task._fields.index(name)
        return self[_TASKS].convert("inttoptr", POINTER).offset(8 * at).load(INT)

    def open_phase(self, task: Value) -> None:
        self[_OPEN] = self[_FIRST] + self.field(task, "phase_end")

    def _pthread(self, name: str, *words: int) -> None:
        call(f"pthread_{name}", INT32, *(self._base.offset(each) for each in words))

    def sleep_unless(self, is_needed: Callable[[], Value]) -> None:
        self._pthread("mutex_lock", _MUTEX)
        self.add(_SLEEPERS, 1)
        with when(~is_needed()):
            self._pthread("cond_wait", _CONDITION, _MUTEX)
        self.add(_SLEEPERS, -1)
        self._pthread("mutex_unlock", _MUTEX)

    def wake(self) -> None:
        with when(self[_SLEEPERS] > 0):
            self._pthread("mutex_lock", _MUTEX)
            self._pthread("mutex_unlock", _MUTEX)
            self._pthread("cond_broadcast", _CONDITION)


def _emit_work(words: Integers, tasks: Integers) -> None:
    """Take tasks. A thread that brings `tasks` returns when they are done, and the others never return."""
    shared, spins = _Shared(words), Variable(0)
    with when(tasks.given):
        shared[_FIRST], shared[_END] = shared[_DONE], shared[_DONE] + tasks.rows
        shared[_TASKS] = tasks.location
        shared.open_phase(shared[_FIRST])
        shared.wake()

    def is_finished() -> Value:
        return tasks.given & shared[_DONE].equals(shared[_END])

    with _denormals_flushed(), repeat_while(lambda: ~is_finished()):
        task = shared[_CLAIMED]
        for is_open in branch(task < shared[_OPEN]):
            if is_open:
                with when(shared.claim(task)):
                    end, phase_end, spins.value = shared[_END], shared[_OPEN], 0
                    with when(shared.add(_DONE, _run(shared, task)).equals(phase_end)):
                        with when(phase_end < end):
                            shared.open_phase(phase_end)
                        shared.wake()
                continue
            spins.value += 1
            if code.target.is_x86:
                call("llvm.x86.sse2.pause", VOID)
            elif code.build.module.triple.startswith(("aarch64", "arm64")):
                call("llvm.aarch64.isb", VOID, as_type(15, INT32))  # Arm's `yield` does not pause at all.
            with when(spins.value > _SPINS):
                shared.sleep_unless(lambda: (shared[_CLAIMED] < shared[_OPEN]) | is_finished())
                spins.value = 0


def _run(shared: _Shared, task: Value) -> Value:
    """Run a task or skip it, and return the number of tasks that are done by that."""
    count, done = shared.field(task, "counter").convert("inttoptr", POINTER).load(INT), Variable(1)
    with when(count <= shared.field(task, "item")):
        done.value += shared.claim_up_to(shared[_FIRST] + shared.field(task, "run_end"))
    with when(count > shared.field(task, "item")):
        at = Variable(shared.field(task, "first_call").convert("inttoptr", POINTER))
        left = Variable(shared.field(task, "calls"))
        with repeat_while(lambda: left.value > 0):
            entry = at.value.load(INT).convert("inttoptr", ir.FunctionType(VOID, [POINTER]).as_pointer())
            code.build.call(entry.llvm, [at.value.offset(16).llvm])
            at.value, left.value = at.value.offset(16 + 8 * at.value.offset(8).load(INT)), left.value - 1
    return done.value


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Flush denormals to 0 on this thread. Unlikely words produce them, and they slow x86 100-fold."""
    if not code.target.is_x86:
        yield
        return
    before = Variable(0, INT32)
    call("llvm.x86.sse.stmxcsr", VOID, before.address)
    call("llvm.x86.sse.ldmxcsr", VOID, Variable(before.value | as_type(_FLUSH_DENORMALS, INT32)).address)
    yield
    call("llvm.x86.sse.ldmxcsr", VOID, before.address)


_work = Kernel("work", [Integers, Integers], _emit_work, None)


class Team:
    def __init__(self, threads: int) -> None:
        self._words, self._lock = np.zeros(_SIZE // 8, np.int64), threading.Lock()
        libc, address = ctypes.CDLL(None), self._words.ctypes.data
        libc.pthread_mutex_init(ctypes.c_void_p(address + _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(address + _CONDITION), None)
        for _ in range(threads - 1):
            threading.Thread(target=_work, args=[self._words], name="distlm-kernels", daemon=True).start()

    def runner_of(self, tasks: np.ndarray) -> Callable[[], None]:
        """Return a function that runs the tasks, which are rows of `Task`, on its thread and the others."""
        work = _work.bound_to(self._words, tasks)

        def run() -> None:
            with self._lock:
                work()

        return run


team_of = cache(Team)
"""This returns the process's team of so many threads, the caller included. Its users take turns."""

os.register_at_fork(after_in_child=team_of.cache_clear)  # Threads do not survive a fork.
