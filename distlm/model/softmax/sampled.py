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
from distlm.model.parameter import Parameter
from distlm.model.rows import dot_rows, gather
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
    growth, is_sparse = 0, True

    def __init__(self, config: SoftmaxConfig, table: Parameter, counts: np.ndarray) -> None:
        super().__init__(config, table, counts)
        self._counts = counts
        self._columns = np.full(len(counts) + 1, -1)  # The last place takes the row -1.

    @classmethod
    def workload(cls, config: TrainConfig, counts: np.ndarray) -> Workload:
        proposal = (counts + 1.0) ** PROPOSAL_POWER
        drawn = np.minimum(config.softmax.samples * proposal / proposal.sum(), 1)
        blocks = -(-config.train.batch_size // (config.softmax.block or config.train.batch_size))
        multiplied = min(config.softmax.samples, len(counts))
        rare = (
            counts[drawn < 1].sum()
            / max(counts.sum(), 1)
            * min(config.softmax.context_words, config.model.order - 1)
        )
        return Workload(
            0, multiplied, 1 + rare, np.ones(len(counts)), counts / counts.sum(), 1 - (1 - drawn) ** blocks
        )

    @cached_property
    def proposal(self) -> Proposal:
        return Proposal(self._counts[self.order.words_of(range(self.order.size))])

    @cached_property
    def _rare_rows(self) -> np.ndarray:
        """Return the row of each word id that is rare, and -1 for the others and the start mark."""
        rows = self.order.rows_of(np.arange(self.order.size))
        return np.append(np.where(self.proposal.is_rare(rows, self.config.samples), rows, -1), -1).astype(
            np.int32
        )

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

    def columns_of(self, rows: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Return the place of each row among a block's draws, or -1."""
        self._columns[drawn], self._columns[-1] = np.arange(len(drawn)), -1
        found, self._columns[drawn] = self._columns[rows], -1
        return found

    def plan(self, targets: np.ndarray, contexts: np.ndarray, key: randomness.Key, first: int) -> Terms:
        """An example's own rows are its target, and then those of its context.

        The blocks are laid out with equal lengths, as `members`, and each example has its `place` there.
        """
        own = np.hstack([targets[:, None], self.context_rows(contexts, targets)])
        blocks = self.blocks_of(first, len(targets))
        drawn, log_weights = self.draws(key, blocks)
        members = np.full((len(blocks), max(part.stop - part.start for part in blocks.values())), -1)
        columns = np.full((*members.shape, own.shape[1]), -1)
        for at, part in enumerate(blocks.values()):
            members[at, : part.stop - part.start] = np.arange(part.start, part.stop)
            columns[at, : part.stop - part.start] = self.columns_of(own[part], drawn[at])
        return Terms([drawn, own], [log_weights, members, np.flatnonzero(members >= 0), columns])

    def losses(self, states: Tensor, tables: Sequence[Tensor], *terms: Tensor) -> Losses:
        (table,), (drawn, own, log_weights, members, places, columns) = tables, terms
        z = pad(states, (0, 1), value=1.0)  # (B, D)
        logits = self.product(gather(z, members), gather(table, drawn).mT)  # (blocks, examples, draws)
        is_own = logits.new_zeros(*members.shape, 1 + drawn.shape[1], dtype=torch.bool).scatter_(
            2, columns + 1, True
        )
        logits = (logits + log_weights.to(z.dtype)[:, None]).masked_fill(is_own[:, :, 1:], NO_LOGIT)
        of_draws = logits.logsumexp(2).flatten().index_select(0, places)

        examples = torch.arange(len(z), device=z.device)
        bags = examples.repeat_interleave(own.shape[1])
        own_logits = dot_rows(z, table, own.flatten(), bags, examples * own.shape[1]).view_as(own)
        log_sums = torch.logaddexp(of_draws, own_logits.masked_fill(own < 0, NO_LOGIT).logsumexp(1))
        return Losses(log_sums - own_logits[:, 0], log_sums)

    def log_normalisers(self, states: Tensor) -> Tensor:
        """Sum over all rows. Owners have different examples, so each sums over its rows for all of them."""
        owners = self.table.ownership.owners
        if owners.size == 1:
            return super().log_normalisers(states)
        sizes = owners.for_indices.gather(torch.tensor([len(states)]))[:, 0].tolist()
        everyone = owners.gather(pad(states, (0, 0, 0, max(sizes) - len(states))))
        found = self._log_sums(everyone.flatten(0, 1), owners)
        return found.view(everyone.shape[:2])[owners.rank, : len(states)]
