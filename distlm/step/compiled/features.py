"""The compiled features add up each source's rows to make x, and pass the gradient on x back to them."""

import numpy as np

from distlm.kernels.averages import read_runs
from distlm.kernels.elementwise import copy
from distlm.kernels.rows import add_rows
from distlm.kernels.scratch import LINE, Scratch, zeros
from distlm.kernels.update import gather_rows
from distlm.model.compiled.encoder import Activation
from distlm.model.encoders.far import FarEncoder
from distlm.model.features import RowSource
from distlm.model.features.ngrams import ROWS_AN_EXAMPLE, Ngrams
from distlm.model.features.spelling import Spelling
from distlm.ragged import ranges
from distlm.step.back_end import Plan
from distlm.step.compiled.examples import Examples
from distlm.step.compiled.rows import (
    CHUNK_ROWS,
    Chunks,
    CompiledOps,
    CompiledSet,
    integers,
    padded_with_missing,
    put,
)
from distlm.step.shard import Shard

_SPARE_RUNS = 1024


class _Spelling:
    """The mean of a word's rows is taken once a step, in a working set of the distinct words."""

    def __init__(self, source: Spelling, ops: CompiledOps, grad_entries: np.ndarray) -> None:
        self._source, self._ops, self._table = source, ops, ops.working_set(source.table)
        self.words = CompiledSet(len(source.sizes), grad_entries.shape[1])
        self.use, self._chunks = self.words.new_use(grad_entries), Chunks(ops.tape, self.words.capacity)
        most = max(int(np.sort(source.sizes)[-self.words.capacity :].sum()), 1)
        self._starts, self._shares = integers(self.words.capacity + 1), np.zeros(most, np.float32)
        self._word_of = integers(most)
        self._rows = self._table.new_use(self.words.values, self._shares, self._word_of)

    def plan(self, plan: Plan) -> None:
        words = self.words.rows
        self._chunks.plan(plan, len(words))
        self._plan_sums(plan)
        sizes = self._source.sizes[words]
        entries = ranges(sizes, sizes)
        put(plan, self._starts, entries.firsts, len(entries.owners), CHUNK_ROWS + 1)
        put(plan, self._word_of, entries.owners)
        put(plan, self._shares, 1 / sizes[entries.owners])
        self._rows.plan(plan, self._source.bags_of(words)[0])

    def record_means(self) -> None:
        for chunk in self._chunks.tasks():
            means, starts = self.words.values[chunk], self._starts[chunk.start : chunk.stop + 1]
            copy(means, 0.0)
            add_rows(means, self._table.values, self._rows.slots, starts, self._shares)

    def record_sums(self) -> None:
        self._plan_sums = self._ops.sum_all(self.words)


class CompiledFeatures:
    """An entry is one mention of a word in the step. Here each example has an entry for each context word."""

    def __init__(self, shard: Shard, examples: Examples, ops: CompiledOps) -> None:
        model = shard.config.model
        self._examples, self._context, self._width = examples, model.order - 1, model.features
        self._grad_entries = zeros(self._capacity(shard), self._width)
        self._terms, self._spellings = [], list[_Spelling]()
        for source in shard.features.sources:
            if isinstance(source, RowSource):
                table = ops.working_set(source.table)
                self._terms.append((table, table.new_use(self._grad_entries), source.rows_of))
            else:
                self._spellings.append(spelling := _Spelling(source, ops, self._grad_entries))
                self._terms.append((spelling.words, spelling.use, np.asarray))

    def _capacity(self, shard: Shard) -> int:
        return self._examples.size * self._context

    def plan(self, plan: Plan, contexts: np.ndarray) -> None:
        self._want(plan, contexts.ravel(), len(self._grad_entries))

    def _want(self, plan: Plan, words: np.ndarray, size: int) -> None:
        for spelling in self._spellings:
            spelling.words.clear()
        for _, use, rows_of in self._terms:
            use.plan(plan, padded_with_missing(rows_of(words), size))
        for spelling in self._spellings:
            spelling.plan(plan)

    def record_words(self) -> None:
        """Record what comes between the fetch and `gather`."""
        for spelling in self._spellings:
            spelling.record_means()

    def gather(self, block: slice, scratch: Scratch) -> tuple[Activation, np.ndarray | None]:
        """Return the encoder's input for a block, with the place for its gradient, and the block's runs."""
        x = scratch.take(block.stop - block.start, self._context * self._width)
        for number, (table, use, _) in enumerate(self._terms):
            for position, slots in enumerate(use.slots.reshape(-1, self._context)[block].T):
                out = x[:, position * self._width :][:, : self._width]
                (add_rows if number else gather_rows)(out, table.values, slots)
        return Activation(x, self._grad_entries.reshape(-1, x.shape[1])[block]), None

    def record_word_gradients(self) -> None:
        """Record what comes between the writing of the entries' gradients and the tables' gradients."""
        for spelling in self._spellings:
            spelling.record_sums()


class CompiledRuns(CompiledFeatures):
    """For an encoder that sees far, the entries are the words of runs, each of which lies in one block."""

    def __init__(self, shard: Shard, examples: Examples, ops: CompiledOps) -> None:
        super().__init__(shard, examples, ops)
        assert isinstance(shard.encoder, FarEncoder)
        self._encoder, self._words = shard.encoder, zeros(*self._grad_entries.shape)
        self._runs = integers(3 + shard.encoder.window + shard.encoder.induction, examples.size)
        self._cuts, self._start_mark = np.zeros(examples.size, bool), shard.order.size

    def _capacity(self, shard: Shard) -> int:
        """A run begins with a span or a block of examples, or where a span meets a block of the corpus."""
        size = self._examples.size
        runs = 2 * (size // shard.config.train.span + 2) + size // LINE + _SPARE_RUNS
        return size + min(runs, size) * (self._context - 1)

    def plan(self, plan: Plan, contexts: np.ndarray) -> None:
        words, rows = self._encoder.runs(contexts, self._start_mark, self._cuts[: len(contexts)])
        for place, values in zip(self._runs, rows, strict=True):
            put(plan, place, values, 0)
        self._want(plan, words, len(words))

    def gather(self, block: slice, scratch: Scratch) -> tuple[Activation, np.ndarray]:
        self._cuts[block.start], runs = True, self._runs[:, block]
        for number, (table, use, _) in enumerate(self._terms):
            read_runs(self._words, table.values, use.slots, runs, number)
        return Activation(self._words, self._grad_entries), runs


class CompiledNgrams:
    def __init__(self, ngrams: Ngrams, examples: Examples, ops: CompiledOps) -> None:
        self._ngrams, self._table = ngrams, ops.working_set(ngrams.table)
        self._gradients = zeros(examples.size, self._table.width)
        example_of = np.arange(examples.size).repeat(ROWS_AN_EXAMPLE)
        self._use = self._table.new_use(self._gradients, rows=example_of)

    def plan(self, plan: Plan, contexts: np.ndarray) -> None:
        rows = padded_with_missing(self._ngrams.rows_of(contexts).ravel(), len(self._use.slots))
        self._use.plan(plan, rows)

    def gather(self, block: slice, scratch: Scratch) -> Activation:
        """Return the sum of each example's rows, with the place for its gradient."""
        sums = scratch.take(block.stop - block.start, self._table.width)
        for number, slots in enumerate(self._use.slots.reshape(-1, ROWS_AN_EXAMPLE)[block].T):
            (add_rows if number else gather_rows)(sums, self._table.values, slots)
        return Activation(sums, self._gradients[block])
