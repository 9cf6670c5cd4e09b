"""Under the sampled softmax, a step reads and updates only its targets' rows and K sampled ones.

The normaliser is estimated as exp(the target's logit), plus exp(logit) / (K q) for each draw other than the
target. The whole batch shares the draws. Evaluation uses the exact softmax.
"""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm import randomness
from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.network.devices import fixed_size
from distlm.network.fetching import Lookup, fetch
from distlm.network.parameter import Gradients, Parameter
from distlm.network.softmax import OUTPUT_LAYERS
from distlm.network.softmax.exact import ExactSoftmax
from distlm.network.softmax.layer import Targets, Train, Workload

PROPOSAL_POWER = 0.6


class Proposal:
    """The proposal distribution q over the rows is proportional to (count + 1) ^ 0.6.

    One draw falls in each of K equal parts of q, which has less variance than independent draws.
    """

    def __init__(self, counts_by_row: np.ndarray) -> None:
        mass = (counts_by_row + 1.0) ** PROPOSAL_POWER
        self._edges = np.concatenate([[0], np.cumsum(mass / mass.sum())])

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
        return Workload(0, multiplied, 1, np.ones(len(counts)), counts / counts.sum(), drawn)

    @cached_property
    def proposal(self) -> Proposal:
        return Proposal(self._counts[self.order.words_of(range(self.order.size))])

    def prepare(self, targets: Targets) -> Train:
        drawn, weights = self.proposal.draw(targets.key, self.config.samples)
        most = min(self.config.samples, self.order.size)
        wanted = np.concatenate([fixed_size(drawn, most), targets.rows])
        rows, places = np.unique(wanted, return_inverse=True)
        log_weights = self._index(fixed_size(np.log(weights), most, -np.inf))
        lookup = fetch(self.table, fixed_size(rows, len(wanted)))
        return partial(self._train_on_draws, lookup, self._index(places), log_weights, targets.weight)

    def _train_on_draws(
        self,
        rows: Lookup,
        places: Tensor,
        log_weights: Tensor,
        weight: float,
        states: Tensor,
        gradients: Gradients,
    ) -> tuple[Tensor, Tensor]:
        table = rows.read()  # (touched, D)
        drawn_at, targets_at = places.split([len(log_weights), len(states)])
        candidates, target_rows = table.index_select(0, drawn_at), table.index_select(0, targets_at)
        z = pad(states, (0, 1), value=1.0)  # (B, D)

        logits = self.product(z, candidates.T).add_(log_weights.to(z.dtype))  # (B, k)
        logits.masked_fill_(targets_at[:, None] == drawn_at, -torch.inf)
        target = (z * target_rows).sum(1)
        log_sum = torch.logaddexp(logits.logsumexp(1), target)

        grad_log_sum = self._grad_log_sum(log_sum) * weight
        grad_logits = logits.sub_(log_sum[:, None]).exp_().mul_(grad_log_sum[:, None])
        grad_target = ((target - log_sum).exp_() * grad_log_sum - weight)[:, None]
        grad_states = self.product(grad_logits, candidates[:, :-1], onto=target_rows[:, :-1] * grad_target)
        grad_each = torch.cat([self.product(grad_logits.T, z), z * grad_target])
        rows.backward(torch.zeros_like(table).index_add_(0, places, grad_each), gradients)
        return log_sum - target, grad_states

    def log_normalisers(self, states: Tensor) -> Tensor:
        """Sum over all rows. Owners have different examples, so each sums over its rows for all of them."""
        owners = self.table.ownership.owners
        if owners.size == 1:
            return super().log_normalisers(states)
        sizes = owners.for_indices.gather(torch.tensor([len(states)]))[:, 0].tolist()
        everyone = owners.gather(pad(states, (0, 0, 0, max(sizes) - len(states))))
        found = self._log_sums(everyone.flatten(0, 1), owners)
        return found.view(everyone.shape[:2])[owners.rank, : len(states)]
