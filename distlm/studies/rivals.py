"""The rivals are an LSTM and a small transformer in plain PyTorch, which train for a given time.

They have what distlm's own network has around its encoder: a tied table, the sampled softmax, updates of only
the rows that a step uses, and a rate that falls to zero. Their contexts cross records. Each has whichever of
Adam and Muon suits its matrices better. `docs/performance.md` says how their settings were tuned.
"""

import itertools
import math
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from distlm.data.batches import Batches
from distlm.data.dataset import Dataset
from distlm.data.examples import Examples, Reach, concatenate
from distlm.data.vocabulary import END, log_unigram
from distlm.model.softmax.sampled import Proposal
from distlm.step.rules import Adam, Muon, RowWise, Rule

_LENGTH, _SEGMENTS = 64, 8  # A row has so many words, and goes on in the same text for so many steps.
_SAMPLES, _WARM_UP_SHARE, _HEAD_WIDTH = 512, 0.03, 32
_LAST_WORD = Reach(2, crosses=True)
_TUNED_WIDTH, _TUNED_OPERATIONS = 64, 9e12  # The rates below suit this width, and the width this compute.


class Lstm(nn.Module):
    """One layer, whose state is carried from step to step. A projection maps it to the table's width."""

    rule, rate, table_rate = Adam(), 0.008, 0.03
    rows, context = 16, 2 * _LENGTH

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer, self.projection = nn.LSTM(width, 2 * width, batch_first=True), nn.Linear(2 * width, width)
        self._state: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        states, (hidden, cell) = self.layer(x, self._state if self.training else None)
        self._state = hidden.detach(), cell.detach()
        return self.projection(states)


class Transformer(nn.Module):
    """Two pre-norm layers. Attention falls off with distance (Press et al., 2022), in place of positions."""

    rule, rate, table_rate = Muon(), 0.01, 0.02
    rows, context = 16, _LENGTH

    def __init__(self, width: int) -> None:
        super().__init__()
        heads, ages = max(width // _HEAD_WIDTH, 1), torch.arange(_LENGTH)[:, None] - torch.arange(_LENGTH)
        heads = next(count for count in range(heads, 0, -1) if width % count == 0)
        self._biases = (-ages / 4.0 ** torch.arange(heads)[:, None, None]).masked_fill(ages < 0, -torch.inf)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 2 * width, 0.0, batch_first=True, norm_first=True, bias=False
            )
            for _ in range(2)
        )
        self.projection = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, self._biases.repeat(len(x), 1, 1))
        return self.projection(x)


RIVALS: dict[str, type[Lstm | Transformer]] = {"LSTM": Lstm, "transformer": Transformer}


class Rival:
    """The table has a row of features and a bias for each word. More compute widens it, at lower rates."""

    def __init__(self, name: str, data: Dataset, operations: float, seed: int) -> None:
        """`operations` is what the cores could do within the budget, at their matrix-product limit."""
        torch.manual_seed(seed)
        kind, counts = RIVALS[name], data.counts()
        self.width = 16 * max(round(_TUNED_WIDTH * (operations / _TUNED_OPERATIONS) ** (1 / 3) / 16), 1)
        self._network, self._data, self._seed, self._proposal = kind(self.width), data, seed, Proposal(counts)
        biases = torch.tensor(log_unigram(counts), dtype=torch.float32)
        self._table = torch.column_stack([0.06 * torch.randn(len(counts), self.width), biases])
        (self._squares,) = RowWise().new_moments(self._table).values()
        rules = {weight: kind.rule if weight.ndim == 2 else Adam() for weight in self._network.parameters()}
        self._weights = [(weight, rule, rule.new_moments(weight.data)) for weight, rule in rules.items()]

    def train(self, seconds: float) -> int:
        """Train for so long, and return the number of tokens."""
        started, network = time.monotonic(), self._network
        for step, (words, targets) in enumerate(self._segments(), 1):
            if (done := (time.monotonic() - started) / seconds) >= 1:
                break
            drawn, weights = self._proposal.draw((self._seed, step), _SAMPLES)
            used, slots = torch.cat([words.flatten(), targets.flatten(), torch.from_numpy(drawn)]).unique(
                return_inverse=True
            )
            rows, squares = self._table.index_select(0, used).requires_grad_(), self._squares[used]
            x, own, candidates = rows.index_select(0, slots).split([words.numel(), words.numel(), len(drawn)])
            z = functional.pad(network(x[:, :-1].view(*words.shape, -1)).flatten(0, 1), (0, 1), value=1.0)
            logits = functional.linear(z, candidates, torch.from_numpy(weights).log().float())
            logits.masked_fill_(targets.reshape(-1, 1) == torch.from_numpy(drawn), -torch.inf)
            logits = torch.column_stack([(z * own).sum(1), logits])
            loss = functional.cross_entropy(logits, targets.new_zeros(len(z)))

            of_rows, *gradients = torch.autograd.grad(loss, [rows, *network.parameters()])
            share = min(done / _WARM_UP_SHARE, 1 - done) * min(_TUNED_WIDTH / self.width, 1) ** 0.65
            _descend(RowWise(), step, network.table_rate * share, rows.data, of_rows, squares)
            self._table[used], self._squares[used] = rows.data, squares
            for (weight, rule, moments), gradient in zip(self._weights, gradients, strict=True):
                _descend(rule, step, network.rate * share, weight.data, gradient.clone(), *moments.values())
        return (step - 1) * network.rows * _LENGTH

    def _segments(self) -> Iterator[tuple[Tensor, Tensor]]:
        rows, span = self._network.rows, _LENGTH * _SEGMENTS
        batches = Batches(self._data.split("train", _LAST_WORD), rows * span, self._seed, span=span)
        for number in itertools.count(1):
            words, targets = (
                torch.from_numpy(np.resize(ids, (rows, span))) for ids in self._ids(batches[number])
            )
            yield from zip(words.split(_LENGTH, 1), targets.split(_LENGTH, 1), strict=True)

    def _ids(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        words = examples.contexts[:, 0]
        return np.where(words == self._data.vocab_size, END, words), examples.targets

    @torch.no_grad()
    def perplexity(self) -> float:
        """Return the exact validation perplexity. Windows overlap, and only their second halves count."""
        words, targets = map(
            torch.from_numpy, self._ids(concatenate(list(self._data.split("valid", _LAST_WORD))))
        )
        half, total = self._network.eval().context // 2, 0.0
        windows = functional.pad(words, (half, -len(words) % half), value=END).unfold(0, 2 * half, half)
        for ids, wanted in zip(windows.split(16), targets.split(16 * half), strict=True):
            states = self._network(self._table[ids, :-1])[:, half:].flatten(0, 1)[: len(wanted)]
            logits = functional.linear(states, self._table[:, :-1], self._table[:, -1])
            total += functional.cross_entropy(logits, wanted, reduction="sum").item()
        return math.exp(total / len(targets))


def _descend(rule: Rule, step: int, rate: float, value: Tensor, gradient: Tensor, *moments: Tensor) -> None:
    on_rate, correction = rule.corrections(step)
    rule.direct(gradient, torch.tensor(correction), *moments)
    value.sub_(gradient, alpha=rate * on_rate)
