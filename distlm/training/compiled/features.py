"""The compiled features add up each source's rows to make x, and pass the gradient on x back to them."""

from collections.abc import Callable

import numpy as np

from distlm.kernels.elementwise import copy
from distlm.kernels.rows import add_rows
from distlm.kernels.scratch import zeros
from distlm.kernels.tape import Tape
from distlm.kernels.update import gather_rows
from distlm.network.features.lookup import Features
from distlm.network.features.rows import RowSource
from distlm.network.features.spelling import Spelling
from distlm.network.parameter import Parameter
from distlm.network.ragged import ranges
from distlm.training.compiled.plan import Plan, integers
from distlm.training.compiled.working_set import CHUNK_ROWS, RowSums, WorkingSet, chunks, padded_with_missing


class _Spelling:
    """The mean of a word's rows is taken once a step, in a working set of the distinct words."""

    def __init__(self, source: Spelling, table: WorkingSet, grad_entries: np.ndarray) -> None:
        self._source, self._table = source, table
        self.words = WorkingSet(len(source.sizes), grad_entries.shape[1])
        self.use = self.words.new_use(grad_entries)
        self.sums = RowSums(self.words, self.words.values)
        most = max(int(np.sort(source.sizes)[-len(self.words.values) :].sum()), 1)
        self._starts, self._shares = integers(len(self.words.values) + 1), np.zeros(most, np.float32)
        self._word_of = integers(most)
        self._rows = table.new_use(self.words.values, self._shares, self._word_of)

    def plan(self, plan: Plan) -> None:
        words = self.words.plan(plan)
        self.sums.plan(plan, len(words))
        sizes = self._source.sizes[words]
        entries = ranges(sizes, sizes)
        plan.put(self._starts, entries.firsts, len(entries.owners), CHUNK_ROWS + 1)
        plan.put(self._word_of, entries.owners)
        plan.put(self._shares, 1 / sizes[entries.owners])
        self._table.want(self._rows, self._source.rows_of(words))

    def record_means(self, tape: Tape) -> None:
        for chunk in chunks(tape, len(self.words.values), self.words.count):
            means, starts = self.words.values[chunk], self._starts[chunk.start : chunk.stop + 1]
            copy(means, 0.0)
            add_rows(means, self._table.values, self._rows.slots, starts, self._shares)


class CompiledFeatures:
    def __init__(
        self, features: Features, working_set: Callable[[Parameter], WorkingSet], shape: tuple[int, int, int]
    ) -> None:
        """`shape` is the number of examples, of words in a context, and of features of a word."""
        size, self._context, self._width = shape
        self.grad_x = zeros(size, self._context * self._width)
        grad_entries = self.grad_x.reshape(-1, self._width)
        self._terms, self._spellings = [], list[_Spelling]()
        for source in features.sources:
            table = working_set(source.table)
            if isinstance(source, RowSource):
                self._terms.append((table, table.new_use(grad_entries), source.rows_of))
            else:
                assert isinstance(source, Spelling)
                self._spellings.append(spelling := _Spelling(source, table, grad_entries))
                self._terms.append((spelling.words, spelling.use, np.asarray))

    def plan(self, plan: Plan, contexts: np.ndarray, wave_edges: np.ndarray) -> None:
        for table, use, rows_of in self._terms:
            rows = padded_with_missing(rows_of(contexts.ravel()), len(use.slots))
            table.want(use, rows, wave_edges * self._context)
        for spelling in self._spellings:
            spelling.plan(plan)

    def record_words(self, tape: Tape) -> None:
        """Record what comes between the fetch and `gather`."""
        for spelling in self._spellings:
            spelling.record_means(tape)
        tape.barrier()

    def gather(self, x: np.ndarray, block: slice) -> None:
        for number, (table, use, _) in enumerate(self._terms):
            for position, slots in enumerate(use.slots.reshape(-1, self._context)[block].T):
                out = x[:, position * self._width :][:, : self._width]
                (add_rows if number else gather_rows)(out, table.values, slots)

    def record_word_gradients(self, tape: Tape) -> None:
        """Record what comes between the writing of `grad_x` and the tables' gradients."""
        tape.barrier()
        for spelling in self._spellings:
            spelling.sums.record(tape)
        tape.barrier()
