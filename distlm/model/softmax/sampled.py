"""Under the sampled softmax, a step reads and updates only its targets' rows and K sampled ones.

The normaliser is estimated as exp(the target's logit), plus exp(logit) / (K q) for each draw other than the
target. The whole batch shares the draws. Evaluation uses the exact softmax.

A rare word is seldom drawn, so nothing stops a network from expecting it again whenever it has just been
seen. With `softmax.context_words`, the words of an example's own context therefore get exact terms, as the
target does, and are left out of that example's draws.
"""

from collections.abc import Sequence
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
        """Say whether each row is drawn less than once a step."""
        return np.asarray(samples * (self._edges[rows + 1] - self._edges[rows]) < 1)

    def draw(self, key: randomness.Key, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct rows drawn, in order, and their weights: each one's draws divided by K q."""
        points = (np.arange(samples) + randomness.uniform((*key, "samples"), range(1), samples)[0]) / samples
        rows, draws = np.unique(np.searchsorted(self._edges[1:-1], points, side="right"), return_counts=True)
        return rows, draws / (samples * (self._edges[rows + 1] - self._edges[rows]))


@OUTPUT_LAYERS.register("sampled")
class SampledSoftmax(ExactSoftmax):
    growth, is_sparse = 0, True

    def __init__(self, config: SoftmaxConfig, table: Parameter, counts: np.ndarray) -> None:
        super().__init__(config, table, counts)
        self._counts = counts

    @classmethod
    def workload(cls, config: TrainConfig, counts: np.ndarray) -> Workload:
        proposal = (counts + 1.0) ** PROPOSAL_POWER
        drawn = np.minimum(config.softmax.samples * proposal / proposal.sum(), 1)
        multiplied = min(config.softmax.samples, len(counts))
        rare = (
            counts[drawn < 1].sum()
            / max(counts.sum(), 1)
            * min(config.softmax.context_words, config.model.order - 1)
        )
        return Workload(0, multiplied, 1 + rare, np.ones(len(counts)), counts / counts.sum(), drawn)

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

    def draws(self, key: randomness.Key) -> tuple[np.ndarray, np.ndarray]:
        """Return a step's distinct draws and the logs of their weights, padded to one length with no row."""
        rows, weights = self.proposal.draw(key, self.config.samples)
        missing = min(self.config.samples, self.order.size) - len(rows)
        return np.append(rows, np.full(missing, -1)), np.append(np.log(weights), np.full(missing, NO_LOGIT))

    def plan(self, targets: np.ndarray, contexts: np.ndarray, key: randomness.Key) -> Terms:
        """An example's own rows are its target, and then those of its context."""
        drawn, log_weights = self.draws(key)
        return Terms(
            [drawn, np.hstack([targets[:, None], self.context_rows(contexts, targets)])], [log_weights]
        )

    def losses(self, states: Tensor, tables: Sequence[Tensor], *terms: Tensor) -> Losses:
        (table,), (drawn, own, log_weights) = tables, terms
        z, spare = pad(states, (0, 1), value=1.0), len(drawn)
        logits = self.product(z, gather(table, drawn).T) + log_weights.to(z.dtype)  # (B, draws)
        # The draws have the first slots. An own row that is not among them marks a spare column.
        columns = torch.where((own >= 0) & (own < spare), own, spare)
        is_own = logits.new_zeros(len(z), spare + 1, dtype=torch.bool).scatter_(1, columns, True)[:, :-1]

        examples = torch.arange(len(z), device=z.device)
        bags = examples.repeat_interleave(own.shape[1])
        own_logits = dot_rows(z, table, own.flatten(), bags, examples * own.shape[1]).view_as(own)
        kept = logits.masked_fill(is_own, -torch.inf), own_logits.masked_fill(own < 0, -torch.inf)
        log_sums = torch.cat(kept, 1).logsumexp(1)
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
