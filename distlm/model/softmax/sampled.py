"""Under the sampled softmax, a step reads and updates only its targets' rows and K sampled ones.

The normaliser is estimated as exp(the target's logit), plus exp(logit) / (K q) for each draw other than the
target. Evaluation uses the exact softmax.

The examples of a block share their draws, so that their logits are one matrix product. The error of a draw
does not average out within its block, which is why a large batch needs several.

A rare word is seldom drawn, so nothing stops a network from expecting it again whenever it has just been
seen. With `softmax.context_words`, the words of an example's own context therefore get exact terms, as the
target does, and are left out of that example's draws.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm import randomness
from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.kernels.softmax import NO_LOGIT
from distlm.model.contexts import tiles_of
from distlm.model.devices import product
from distlm.model.ops import ages_in_tiles
from distlm.model.parameter import Parameter
from distlm.model.rows import gather
from distlm.model.softmax import OUTPUT_LAYERS, Losses, Terms, Workload
from distlm.model.softmax.exact import ExactSoftmax

PROPOSAL_POWER = 0.6


class Proposal:
    """The proposal distribution q over the rows is proportional to (count + 1) ^ 0.6.

    One draw falls in each of K equal parts of q, which has less variance than independent draws.
    """

    def __init__(self, counts_by_row: np.ndarray) -> None:
        mass = (counts_by_row + 1.0) ** PROPOSAL_POWER
        self._edges = np.concatenate([[0], np.cumsum(mass / mass.sum())])

    def is_rare(self, rows: np.ndarray, samples: int) -> np.ndarray:
        """Say whether each row is drawn less than once a block."""
        return np.asarray(samples * (self._edges[rows + 1] - self._edges[rows]) < 1)

    def most_distinct(self, samples: int) -> int:
        """Bound the number of distinct rows in a draw. Parts that lie within one row all give that row."""
        parts_within = np.floor(samples * self._edges[1:] - 1e-6) - np.ceil(samples * self._edges[:-1] + 1e-6)
        return min(samples - int(np.maximum(parts_within - 1, 0).sum()), len(self._edges) - 1)

    def draw(self, key: randomness.Key, samples: int, block: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct rows drawn, in order, and their weights: each one's draws divided by K q."""
        (offsets,) = randomness.uniform((*key, "samples"), range(block, block + 1), samples)
        points = (np.arange(samples) + offsets) / samples
        rows, draws = np.unique(np.searchsorted(self._edges[1:-1], points, side="right"), return_counts=True)
        return rows, draws / (samples * (self._edges[rows + 1] - self._edges[rows]))


@OUTPUT_LAYERS.register("sampled")
class SampledSoftmax(ExactSoftmax):
    growth, is_sparse, has_fixed_shapes = 0, True, True

    def __init__(self, config: SoftmaxConfig, table: Parameter, counts: np.ndarray) -> None:
        super().__init__(config, table, counts)
        self._counts = counts

    @classmethod
    def workload(cls, config: TrainConfig, counts: np.ndarray) -> Workload:
        proposal = (counts + 1.0) ** PROPOSAL_POWER
        drawn = np.minimum(config.softmax.samples * proposal / proposal.sum(), 1)
        blocks = -(-config.train.batch_size // (config.softmax.block or config.train.batch_size))
        multiplied = min(config.softmax.samples, len(counts))
        words = min(config.softmax.context_words, config.model.order - 1)
        rare, used = counts[drawn < 1].sum() / max(counts.sum(), 1) * words, 1 - (1 - drawn) ** blocks
        return Workload(0, multiplied, 1 + rare, np.ones(len(counts)), counts / counts.sum(), used)

    @cached_property
    def proposal(self) -> Proposal:
        return Proposal(self._counts[self.order.words_of(range(self.order.size))])

    @cached_property
    def _rare_rows(self) -> np.ndarray:
        """Return the row of each word id that is rare, and -1 for the others and the start mark."""
        rows = self.order.rows_of(np.arange(self.order.size))
        is_rare = self.proposal.is_rare(rows, self.config.samples)
        return np.append(np.where(is_rare, rows, -1), -1).astype(np.int32)

    def context_rows(self, contexts: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the distinct rare rows of each example's nearest words, less its target, padded with -1."""
        rows = np.sort(self._rare_rows.take(contexts[:, : self.config.context_words]), axis=1)
        is_dropped = rows == targets[:, None]
        is_dropped[:, 1:] |= rows[:, 1:] == rows[:, :-1]
        return np.where(is_dropped, -1, rows)

    @cached_property
    def most_drawn(self) -> int:
        return self.proposal.most_distinct(self.config.samples)

    def blocks_of(self, first: int, size: int) -> dict[int, slice]:
        """Divide some examples of the global batch among its blocks, by number. Slices count from `first`."""
        length = self.config.block or first + size + 1
        numbers = range(first // length, (first + max(size, 1) - 1) // length + 1)
        return {
            at: slice(max(at * length - first, 0), min((at + 1) * length - first, size)) for at in numbers
        }

    def draws(self, key: randomness.Key, blocks: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return each block's distinct draws and the logs of their weights, padded with no row."""
        shape = len(blocks), self.most_drawn
        drawn, log_weights = np.full(shape, -1), np.full(shape, NO_LOGIT, np.float64)
        for at, block in enumerate(blocks):
            rows, weights = self.proposal.draw(key, self.config.samples, block)
            drawn[at, : len(rows)], log_weights[at, : len(rows)] = rows, np.log(weights)
        return drawn, log_weights

    def columns_of(
        self, rows: np.ndarray, examples: np.ndarray, blocks: dict[int, slice], drawn: np.ndarray
    ) -> np.ndarray:
        """Return the place of each row among the draws of its example's block, or -1. `examples` ascend."""
        columns, found = np.full(self.order.size + 1, -1, np.int32), []  # The last place takes the row -1.
        edges = examples.searchsorted([part.stop for part in blocks.values()][:-1])
        for some, own in zip(np.split(rows, edges), drawn, strict=True):
            columns[own], columns[-1] = np.arange(len(own)), -1
            found.append(columns.take(some))
            columns[own] = -1
        return np.concatenate(found, dtype=np.int64)

    def plan(self, targets: np.ndarray, contexts: np.ndarray, key: randomness.Key, first: int) -> Terms:
        """The blocks are laid out with equal lengths, as `members`, and each example has its `place` there.

        The contexts are read as tiles, of which none spans two blocks.
        """
        blocks = self.blocks_of(first, len(targets))
        drawn, log_weights = self.draws(key, blocks)
        starts, stops = np.array([(part.start, part.stop) for part in blocks.values()]).T
        members = starts[:, None] + np.arange((stops - starts).max())
        members[members >= stops[:, None]] = -1
        columns = self.columns_of(targets, np.arange(len(targets)), blocks, drawn)
        arrays = [log_weights, members, np.flatnonzero(members >= 0), columns]
        if not self.config.context_words:
            return Terms([drawn, targets], arrays)
        words, *tiles = tiles_of(contexts[:, : self.config.context_words], self.order.size, starts[1:])
        near = self._rare_rows.take(words).astype(np.int64)
        columns = self.columns_of(near, tiles[0][:, 0], blocks, drawn)
        return Terms([drawn, targets, near], [*arrays, columns, *tiles])

    def losses(self, states: Tensor, tables: Sequence[Tensor], *terms: Tensor) -> Losses:
        (table,), (drawn, targets, *arrays) = tables, terms
        near = arrays.pop(0) if self.config.context_words else None
        log_weights, members, places, target_columns, *tiles = arrays
        z = pad(states, (0, 1), value=1.0)  # (B, D)
        # The target and the context's words have terms of their own, and are left out of the draws.
        own, columns = (z * gather(table, targets)).sum(1, keepdim=True), target_columns[:, None]
        if near is not None:
            of_context, context_columns = _context_terms(z, table, targets, near, *tiles)
            own, columns = torch.cat([own, of_context], 1), torch.cat([columns, context_columns], 1)

        logits = product(gather(z, members), gather(table, drawn).mT)  # (blocks, examples, draws)
        is_own = logits.new_zeros(*members.shape, 1 + drawn.shape[1], dtype=torch.bool)
        is_own = is_own.scatter_(2, columns[members] + 1, True)[:, :, 1:]
        of_draws = (logits + log_weights.to(z.dtype)[:, None]).masked_fill(is_own, NO_LOGIT).logsumexp(2)
        log_sums = torch.cat([own, gather(of_draws.view(-1, 1), places)], 1).logsumexp(1)
        return Losses(log_sums - own[:, 0], log_sums)

    def log_normalisers(self, states: Tensor) -> Tensor:
        """Sum over all rows. Owners have different examples, so each sums over its rows for all of them."""
        owners = self.table.ownership.owners
        if owners.size == 1:
            return super().log_normalisers(states)
        sizes = owners.for_indices.gather(torch.tensor([len(states)]))[:, 0].tolist()
        everyone = owners.gather(pad(states, (0, 0, 0, max(sizes) - len(states))))
        found = self._log_sums(everyone.flatten(0, 1), owners)
        return found.view(everyone.shape[:2])[owners.rank, : len(states)]


def _context_terms(
    z: Tensor, table: Tensor, targets: Tensor, near: Tensor, columns: Tensor, *tiles: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each example's logits for its tile's words, and their columns among the draws.

    Only the rare words of its own context have a term, each where it was last seen, and its target has none.
    """
    (members, places, lengths), width = tiles, near.shape[1]
    logits = gather(product(gather(z, members), gather(table, near).mT).flatten(0, 1), places)  # (B, words)
    words = torch.arange(width, device=z.device, dtype=torch.int16)
    gaps = words - words[:, None]
    recurs_after = gaps.where((near[:, None] == near[:, :, None]) & (gaps > 0), width).amin(2)
    tile = places // members.shape[1]
    ages = ages_in_tiles(places, members.shape[1], width + 1 - members.shape[1])
    is_term = (ages >= 0) & (ages < lengths[:, None]) & (ages < recurs_after[tile])
    is_term &= (near[tile] >= 0) & (near[tile] != targets[:, None])
    return logits.where(is_term, NO_LOGIT), columns[tile].where(is_term, -1)
