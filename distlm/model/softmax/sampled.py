"""Under the sampled softmax, a step reads and updates only its targets' rows and K sampled ones.

The normaliser is estimated as exp(the target's logit), plus exp(logit) / (K q) for each draw other than the
target. The whole batch shares the draws. Evaluation uses the exact softmax.

A rare word is seldom drawn, so nothing stops a network from expecting it again whenever it has just been
seen. With `softmax.context_words`, the words of an example's own context therefore get exact terms, as the
target does, and are left out of that example's draws.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm import randomness
from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.model.devices import fixed_size
from distlm.model.fetching import Lookup, fetch
from distlm.model.parameter import Gradients, Parameter
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.model.softmax.exact import ExactSoftmax
from distlm.model.softmax.layer import Targets, Train, Workload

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


class _Terms(NamedTuple):
    """These are the terms of a step's normalisers. An example's own rows are its target and its context."""

    places: Tensor
    """Each draw, and then each example's own rows, are here among the rows that were fetched."""
    log_weights: Tensor
    is_missing: Tensor
    among_draws: Tensor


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

    def prepare(self, targets: Targets) -> Train:
        drawn, weights = self.proposal.draw(targets.key, self.config.samples)
        most, own = min(self.config.samples, self.order.size), targets.rows[:, None]
        if targets.contexts is not None:
            own = np.hstack([own, self.context_rows(targets.contexts, targets.rows)])
        present = np.where(own >= 0, own, own[:, :1])  # A missing row becomes the target's, with no weight.
        wanted = np.concatenate([fixed_size(drawn, most), present.ravel()])
        rows, places = np.unique(wanted, return_inverse=True)
        lookup = fetch(self.table, fixed_size(rows, min(len(wanted), max(self.order.size, most))))
        # A row that was not drawn is taken out of a spare column, after the draws.
        among, spare = drawn.searchsorted(present).clip(max=len(drawn) - 1), len(wanted) - own.size
        arrays = (
            places,
            fixed_size(np.log(weights), most, -np.inf),
            own < 0,
            np.where(drawn[among] == present, among, spare),
        )
        return partial(self._train_on_draws, lookup, _Terms(*map(self._index, arrays)), targets.weight)

    def _train_on_draws(
        self, rows: Lookup, terms: _Terms, weight: float, states: Tensor, gradients: Gradients
    ) -> tuple[Tensor, Tensor]:
        table, draws = rows.read(), len(terms.log_weights)  # (touched, D)
        candidates = table.index_select(0, terms.places[:draws])
        own_rows = table.index_select(0, terms.places[draws:]).view(*terms.is_missing.shape, table.shape[1])
        z = pad(states, (0, 1), value=1.0)  # (B, D)

        logits = self.product(z, candidates.T).add_(terms.log_weights.to(z.dtype))  # (B, k)
        is_own = logits.new_zeros(len(z), draws + 1, dtype=torch.bool).scatter_(1, terms.among_draws, True)
        logits.masked_fill_(is_own[:, :-1], -torch.inf)
        own = (
            (z[:, None] * own_rows).sum(2).masked_fill_(terms.is_missing, -torch.inf)
        )  # The target is first.
        log_sum = torch.logaddexp(logits.logsumexp(1), own.logsumexp(1))

        grad_log_sum = self._grad_log_sum(log_sum) * weight
        grad_logits = logits.sub_(log_sum[:, None]).exp_().mul_(grad_log_sum[:, None])
        grad_own = ((own - log_sum[:, None]).exp_() * grad_log_sum[:, None])[:, :, None]
        grad_own[:, 0] -= weight
        grad_states = self.product(
            grad_logits, candidates[:, :-1], onto=(own_rows[:, :, :-1] * grad_own).sum(1)
        )
        grad_each = torch.cat([self.product(grad_logits.T, z), (z[:, None] * grad_own).flatten(0, 1)])
        rows.backward(torch.zeros_like(table).index_add_(0, terms.places, grad_each), gradients)
        return log_sum - own[:, 0], grad_states

    def log_normalisers(self, states: Tensor) -> Tensor:
        """Sum over all rows. Owners have different examples, so each sums over its rows for all of them."""
        owners = self.table.ownership.owners
        if owners.size == 1:
            return super().log_normalisers(states)
        sizes = owners.for_indices.gather(torch.tensor([len(states)]))[:, 0].tolist()
        everyone = owners.gather(pad(states, (0, 0, 0, max(sizes) - len(states))))
        found = self._log_sums(everyone.flatten(0, 1), owners)
        return found.view(everyone.shape[:2])[owners.rank, : len(states)]
