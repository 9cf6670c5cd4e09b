"""Estimate an n-gram model in four stages of tasks, which each keep within `memory_mib`.

1. Reading scatters the training tokens into partitions by their contexts.
2. Counting makes a trie of each partition. The driver then estimates the discounts and the boundaries.
3. Estimating smooths and prunes each partition.
4. Writing joins the partitions into the model's tensors.

Sums are taken in the same order however the text is divided, so the model is always the same, bit for bit.
"""

import re
from dataclasses import asdict
from functools import partial

import numpy as np

from distlm.config.schema import NgramConfig
from distlm.data.dataset import Dataset, fingerprint
from distlm.data.vocabulary import FILE as VOCABULARY
from distlm.data.workspace import Runner, Workspace
from distlm.errors import UserError
from distlm.ngram.backoff import floored_log
from distlm.ngram.estimation.clustering import word_classes
from distlm.ngram.estimation.counting import Boundaries, count_partition
from distlm.ngram.estimation.estimating import (
    Tensor,
    estimate_partition,
    unigram_tensors,
    word_edges,
    write_tensor,
)
from distlm.ngram.estimation.plan import Plan, partition_count, read_batch, scatter, write_batches
from distlm.ngram.estimation.smoothing import Smoothing
from distlm.ngram.interpolated import Interpolated
from distlm.ngram.model import Groups
from distlm.ngram.trie import Trie, count_bigrams, levels_of
from distlm.store.folder import Folder
from distlm.store.model_folder import COUNTING, NGRAM, commit_model
from distlm.store.tensors import Piece, map_piece, write_mappable

_FITTED_TOKENS, _SMALL_TOKENS = 1_000_000, 10_000_000
_TENSOR_FILE = re.compile(r"(words|logs|counts|firsts|backoffs)\.\d+-0{9}\.safetensors")


class Estimation:
    def __init__(self, data: Dataset, out: Folder, config: NgramConfig) -> None:
        """Refuse what cannot be done, before anything is written."""
        data.require_text("an n-gram model")
        data.verify()
        data = data.without_copies()
        partition_count(data, config)
        if out.exists(VOCABULARY) and not out.exists(COUNTING):
            raise UserError(f"{out} already has a {VOCABULARY}; move that, or choose another --out")
        self._data, self._config, self._vocabulary = data, config, data.vocabulary()
        self._is_interpolated = config.smoothing == "interpolated"
        self._held_out = (
            data.to_fit_on(max(config.levels, 2), _FITTED_TOKENS) if self._is_interpolated else None
        )
        settings = asdict(config) | {"workers": None, "ray": None}
        self._work = Workspace(out, COUNTING, fingerprint([data.fingerprint, settings]))

    @property
    def is_small(self) -> bool:
        """Say whether starting Ray would cost more time than it saves."""
        return self._data.tokens("train") < _SMALL_TOKENS

    def execute(self, run: Runner) -> list[int]:
        """Write the model, and return the number of n-grams of each order."""
        work, config = self._work, self._config
        work.claim()
        groups = self._classes() if config.smoothing == "classes" else None
        plan = Plan.of(work, config, self._data, groups.ids if groups else None)
        work.map(run, "reading", partial(scatter, plan), plan.block_ranges())
        frequencies = work.map(run, "counting", partial(count_partition, plan), plan.partitions)
        smoothing, word_counts, unigrams = _estimate_boundaries(plan, np.sum(frequencies, 0))

        edges = word_edges(plan, word_counts)
        totals = work.map(
            run, "estimating", partial(estimate_partition, plan, smoothing, edges), plan.partitions
        )
        sizes, contexts = np.sum(totals, 0).tolist()
        tensors = [
            Tensor(name, level, sizes[level], [*contexts, 0][level + 1])
            for level in range(1, config.levels)
            for name in self._tensors_of(level)
        ]
        pieces = work.map(run, "writing", partial(write_tensor, plan, edges), tensors)

        first = {"words": np.arange(len(unigrams), dtype=np.int32), "logs": unigrams, "counts": word_counts}
        if config.levels > 1:
            first |= unigram_tensors(plan, edges)
        arrays = {f"{name}.0": first[name] for name in self._tensors_of(0)}
        if groups:
            arrays |= groups.arrays()
        self._commit([*write_mappable(work.out, arrays), *pieces])
        return [len(unigrams), *sizes[1:]]

    def _tensors_of(self, level: int) -> list[str]:
        own, as_parent = ("counts", ["firsts"]) if self._is_interpolated else ("logs", ["firsts", "backoffs"])
        return ["words", own, *as_parent] if level + 1 < self._config.levels else ["words", own]

    def _classes(self) -> Groups:
        if not (file := self._work.own / "classes").is_file():
            write_batches(file, [{"ids": word_classes(*count_bigrams(self._data), self._config.classes)}])
        classes = read_batch(file, 0)["ids"]
        return Groups.of(classes, int(classes.max()) + 1, self._vocabulary.counts)

    def _commit(self, pieces: list[Piece]) -> None:
        out = self._work.out
        if self._held_out:
            arrays = {piece["tensor"]: map_piece(out, piece) for piece in pieces}
            trie, counts = Trie.from_arrays(arrays), levels_of(arrays, "counts")
            fitted = Interpolated.fitted(trie, counts, self._held_out)
            pieces += write_mappable(out, {"weights": fitted.weights})
        self._work.check()
        for name in set(filter(_TENSOR_FILE.fullmatch, out.names())) - {piece["file"] for piece in pieces}:
            out.delete(name)  # An interrupted call with other settings has left it.
        model = {"smoothing": self._config.smoothing, "order": self._config.levels}
        commit_model(out, self._vocabulary.stored(), pieces, family=NGRAM, model=model)
        self._work.root.delete("")


def _estimate_boundaries(plan: Plan, frequencies: np.ndarray) -> tuple[Smoothing, np.ndarray, np.ndarray]:
    """Return the smoothing, and the words' counts and log probabilities, given the other counts of counts."""
    boundaries = Boundaries(plan)
    smoothing = Smoothing.estimated(plan.config, plan.vocab_size, frequencies + boundaries.frequencies())
    unigrams = boundaries.answer(smoothing)
    unigrams[-1] = 0  # The start mark is never predicted.
    return smoothing, boundaries.word_counts, floored_log(unigrams)
