"""Under the sampled softmax, a step reads and updates only its targets' rows and K sampled ones.

The normaliser is estimated as exp(the target's logit), plus exp(logit) / (K q) for each draw other than the
target. The whole batch shares the draws. Evaluation uses the exact softmax.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm import randomness
from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.network.parameter import Gradients, Parameter
from distlm.network.softmax import OUTPUT_LAYERS
from distlm.network.softmax.exact import ExactSoftmax
from distlm.network.softmax.layer import LOG2_E, PASS_COST, Targets, Workload
from distlm.parallel.mesh import Axis

PROPOSAL_POWER = 0.6
_MASKED = -1e30  # This logit has no weight. Unlike -inf, it may be subtracted from itself.


class Proposal:
    """The proposal distribution q over the rows is proportional to (count + 1) ^ 0.6.

    One draw falls in each of K equal parts of q. That has less variance than independent draws, and gives
    every shard its exact share.
    """

    def __init__(self, counts_by_row: np.ndarray) -> None:
        mass = (counts_by_row + 1.0) ** PROPOSAL_POWER
        self._edges = np.concatenate([[0], np.cumsum(mass / mass.sum())])

    def draw(self, key: randomness.Key, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct rows drawn, in order, and their weights: each one's draws divided by K q."""
        points = (np.arange(samples) + randomness.uniform((*key, "samples"), range(1), samples)[0]) / samples
        rows, draws = np.unique(np.searchsorted(self._edges[1:-1], points, side="right"), return_counts=True)
        return rows, draws / (samples * (self._edges[rows + 1] - self._edges[rows]))


class _Touched(NamedTuple):
    """These indices locate the k draws and the targets of a step that this shard owns."""

    rows: np.ndarray  # (touched,)  These are the distinct rows of the table that the global batch touches.
    drawn: Tensor  # (k,)        These are the draws' positions in `rows`.
    log2_weights: Tensor  # (k,)
    examples: Tensor  # (own,)      These examples of the data shard have their targets here.
    targets: Tensor  # (own,)      These are those targets' positions in `rows`.
    accidental_hits: Tensor  # At these positions in the flattened (B, k) logits, a draw is the target.


@OUTPUT_LAYERS.register("sampled")
class SampledSoftmax(ExactSoftmax):
    growth = 0

    def __init__(self, config: SoftmaxConfig, table: Parameter, axis: Axis, counts: np.ndarray) -> None:
        super().__init__(config, table.update_by_row(), axis, counts)
        self._counts = counts

    @classmethod
    def workload(cls, config: TrainConfig, counts: np.ndarray) -> Workload:
        proposal = (counts + 1.0) ** PROPOSAL_POWER
        drawn = np.minimum(config.softmax.samples * proposal / proposal.sum(), 1)
        touched = 1 - np.exp(-counts / counts.sum() * config.train.batch_size) * (1 - drawn)
        return Workload(0, len(counts), float(touched.sum()), float(drawn.sum()), 2 * PASS_COST, (2, 1))

    @cached_property
    def proposal(self) -> Proposal:
        return Proposal(self._counts[self.order.words_of(range(self.order.size))])

    def train(self, states: Tensor, targets: Targets, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """Train with two collectives: two numbers an example for the normaliser, then `grad_states`."""
        at = self._touched(targets)
        table = self.table.read(self._index(at.rows))  # (touched, D)
        drawn, target_rows = table.index_select(0, at.drawn), table.index_select(0, at.targets)
        z = pad(states, (0, 1), value=1.0)  # (B, D)
        own_z = z.index_select(0, at.examples)

        weighted = drawn * LOG2_E  # (k, D)
        weighted[:, -1] += at.log2_weights
        p = self.product(z, weighted.T.contiguous())  # (B, k)
        p.view(-1).index_fill_(0, at.accidental_hits, _MASKED)
        shift = p.amax(1) if len(drawn) else z.new_full([len(z)], _MASKED)
        p.sub_(shift[:, None]).exp2_()
        local = z.new_zeros(2, len(z))  # It holds log2 of this shard's sum over draws, and the target logit.
        local[0] = p.sum(1).log2_().add_(shift)
        local[1].index_copy_(0, at.examples, (own_z * target_rows).sum(1).mul_(LOG2_E))

        parts = self.axis.gather(local)  # (shards, 2, B)
        target = parts[:, 1].sum(0)
        terms = torch.cat([parts[:, 0], target[None]])
        highest = terms.amax(0)
        log2_sum = terms.sub_(highest).exp2_().sum(0).log2_().add_(highest)

        grad_log_s = self._grad_log_sum(log2_sum)
        grad_drawn = p.mul_(torch.exp2(shift - log2_sum).mul_(grad_log_s).mul_(targets.weight)[:, None])
        grad_target = torch.exp2(target - log2_sum).mul_(grad_log_s).sub_(1).mul_(targets.weight)
        grad_target = grad_target[at.examples, None]

        grad_states = self.product(grad_drawn, drawn[:, :-1].contiguous())
        grad_states.index_add_(0, at.examples, target_rows[:, :-1] * grad_target)
        finish_sum = self.axis.start_sum(grad_states)
        grad_table = torch.zeros_like(table).index_copy_(0, at.drawn, self.product(z.T, grad_drawn).T)
        gradients.add_rows(self.table, at.rows, grad_table.index_add_(0, at.targets, own_z.mul_(grad_target)))
        finish_sum()
        return (log2_sum - target) / LOG2_E, grad_states

    def _touched(self, targets: Targets) -> _Touched:
        drawn, weights = self.proposal.draw(targets.key, self.config.samples)
        own, examples = self.table.held(drawn), self.table.held(targets.rows)
        k, first, stop = len(own), targets.mine.start, targets.mine.stop
        rows, places = np.unique(np.concatenate([drawn[own], targets.rows[examples]]), return_inverse=True)
        mine = (examples >= first) & (examples < stop)
        examples, target_places = examples[mine] - first, places[k:][mine]
        column = np.full(len(rows), -1)  # A touched row that was drawn gets its position among the k draws.
        column[places[:k]] = np.arange(k)
        accidental_hits = (examples * k + column[target_places])[column[target_places] >= 0]
        arrays = (places[:k], np.log2(weights[own]), examples, target_places, accidental_hits)
        return _Touched(rows - self.table.rows.start, *map(self._index, arrays))
