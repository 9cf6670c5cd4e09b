"""`recipe=auto` has one dial, the width. It takes the largest for which the run still holds enough tokens.

Every other setting follows from that width and those tokens. `docs/performance.md` has the evidence.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from distlm.config.schema import ParallelConfig, TrainConfig, as_typed, with_values
from distlm.config.values import as_time, check
from distlm.data.synthetic import counts_like
from distlm.data.vocabulary import END
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Job, Speeds, roughly
from distlm.planning.layouts import LayoutChooser, candidates
from distlm.planning.learning import FEWEST_STEPS, Pace, extra_tokens, soonest
from distlm.step.schedule import epochs_of

_WIDTHS = 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024
# A width needs so many tokens to beat a narrower one in the same time.
_TOKENS_AT_96, _TOKENS_POWER = 12e6, 3
_EPOCHS_AT_128 = 4.5  # On a small corpus it needs only this many passes, times (width / 128)^2.
_TINY_CORPUS, _MOST_EPOCHS = 100_000, 30
_SHORTEST_LONG_RECORDS, _FEWEST_SAMPLED_WORDS = 8, 2048
_TOKENS_AN_NGRAM_ROW, _NGRAM_SHARE_OF_MEMORY, _MOST_NGRAM_BYTES = 12, 1 / 16, 2**33
_EXAMPLES_A_STREAM, _MOST_STREAMS = 2048, 64
_STARTING_SECONDS, _TRAINING_SHARE = 6.0, 0.88
_USEFUL_REPEATS = 15  # Any number of repeats teach no more than so many new texts (Muennighoff et al., 2023).
MOST_REPEATS_WITH_ROWS = 1.2
"""The n-gram rows begin anew in each epoch, so they suffer only from text that one epoch repeats."""

Slowness = Callable[[TrainConfig, np.ndarray, Layout], float]
"""This times a network on one worker of a layout, and returns the ratio to what typical cores would need."""


class Choice(NamedTuple):
    key: str
    value: Any
    reason: str


def explained(choices: Sequence[Choice]) -> str:
    words = [f"{choice.key}={as_typed(choice.value)}" for choice in choices]
    width = max(map(len, words), default=0)
    lines = (f"  {word:{width}}  {choice.reason}" for word, choice in zip(words, choices, strict=True))
    return "\n".join(["the recipe has chosen these settings, any of which you can give yourself:", *lines])


class _Draft:
    """A draft collects choices, and leaves every setting that the user has given as it is."""

    def __init__(self, config: TrainConfig, given: AbstractSet[str]) -> None:
        self.config, self.given, self.choices = config, given, list[Choice]()

    def choose(self, key: str, value: Any, reason: str) -> None:
        if key not in self.given:
            self.config = with_values(self.config, {key: value})
            self.choices.append(Choice(key, value, reason))


def choose(
    config: TrainConfig,
    given: AbstractSet[str],
    counts: np.ndarray,
    hardware: Hardware,
    has_trees: bool,
    slowness: Slowness | Speeds | None = None,
    repeats: float = 1,
) -> list[Choice]:
    """Without `slowness`, a budget is taken to be spent on typical cores or GPUs. Speeds may be given."""
    hardware = replace(hardware, nodes=1) if config.parallel.scheme == "hogwild" else hardware
    dial = _Dial(config, given, counts, hardware, has_trees, repeats)
    is_known = isinstance(slowness, Speeds) and config.train.budget
    draft = dial.widest(cast(Speeds, slowness) if is_known else Speeds.typical(config.device))
    if callable(slowness) and config.train.budget:
        ratio = slowness(draft.config, counts, LayoutChooser(draft.config, counts).default_layout(hardware))
        draft = dial.widest(Speeds.typical(config.device, ratio))
    return draft.choices


@cache
def chosen_keys() -> set[str]:
    """Return the settings that the recipe chooses for ordinary text, unless they are given."""
    choices = choose(TrainConfig(), set(), counts_like(10**7, 10**4), Hardware(1, 1), False)
    return {choice.key for choice in choices}


def tokens_seen(config: TrainConfig, corpus: int, tokens_per_second: float) -> float:
    """Predict a run's length. A budget ends it, unless `train.tokens` does so first."""
    if not (budget := config.train.budget):
        return epochs_of(config, corpus) * corpus
    return min(config.train.tokens or math.inf, tokens_per_second * _training_seconds(budget))


def tokens_worth(config: TrainConfig, corpus: int, tokens: float) -> float:
    """Return how many new tokens, in the batches that suit one core, would teach as much as a run's."""
    repeated = max(tokens / corpus - 1, 0)
    fresh = min(tokens, corpus) * (1 - _USEFUL_REPEATS * math.expm1(-repeated / _USEFUL_REPEATS))
    least = extra_tokens(_small_batch(tokens), False, tokens)
    return fresh * least / extra_tokens(config.train.batch_size, config.train.late_rows, tokens)


def speed_up(config: TrainConfig, counts: np.ndarray, tokens_per_second: float, speeds: Speeds) -> float:
    """Say how many times sooner a run reaches its perplexity than one core would, with its best batch."""
    train, tokens = config.train, tokens_seen(config, int(counts.sum()), tokens_per_second)
    alone = with_values(config, {"train.batch_size": _small_batch(tokens), "train.late_rows": False})
    alone = replace(alone, parallel=ParallelConfig())
    one_core = soonest(alone, counts, tokens, Hardware(1, 1), speeds, {"train.batch_size"}).seconds
    return one_core * tokens_per_second / (tokens * extra_tokens(train.batch_size, train.late_rows, tokens))


def _training_seconds(budget: float) -> float:
    return max(budget - _STARTING_SECONDS, budget / 4) * _TRAINING_SHARE


def _small_batch(tokens: float) -> int:
    """Return a batch that learns as much from each token as any does. Rounding may enlarge it by 1.4."""
    return _power_of_two(max(min(4096 * (tokens / 4e6) ** 0.4, tokens / FEWEST_STEPS / 1.4), 64))


def _power_of_two(number: float) -> int:
    return int(2 ** round(math.log2(number)))


@dataclass
class _Dial:
    config: TrainConfig
    given: AbstractSet[str]
    counts: np.ndarray
    hardware: Hardware
    has_trees: bool
    repeats: float

    def __post_init__(self) -> None:
        self._corpus, self._budget = int(self.counts.sum()), self.config.train.budget or 0
        self._cores = self.hardware.nodes * self.hardware.cores
        if self._budget:  # Only then may the layout change the choices, by what the budget holds.
            layouts = candidates(Job(TrainConfig(parallel=self.config.parallel), self.counts), self.hardware)
            self._cores = max(layout.cores for layout in layouts)
        on_gpus = self.config.device == "cuda"
        self._has_several_workers = (
            min(self.hardware.gpus, self._cores) > 1 if on_gpus else self._cores > self.hardware.numa_threads
        )

    def widest(self, speeds: Speeds) -> _Draft:
        tokens_at = cache(partial(self._tokens, speeds=speeds))

        def is_too_wide(width: int) -> bool:
            needed = min(
                _TOKENS_AT_96 * (width / 96) ** _TOKENS_POWER,
                _EPOCHS_AT_128 * max(self._corpus, _TINY_CORPUS) * (width / 128) ** 2,
            )
            lacks_words = self.config.train.init_features == "lsi" and width > len(self.counts)
            return lacks_words or min(tokens_at(width), _MOST_EPOCHS * self._corpus) < needed

        widths = [self.config.model.features] if "model.features" in self.given else _WIDTHS
        width = widths[bisect_left(widths, True, lo=1, key=is_too_wide) - 1]
        best = self._pace(width, tokens := tokens_at(width), speeds)
        draft = self._draft(width, tokens, best.batch_size)
        if best.late_rows:
            draft.choose("train.late_rows", True, "on all this hardware, workers then need not wait for rows")
        if self._has_several_workers and best.batch_size >= 2 * _EXAMPLES_A_STREAM:
            streams = min(best.batch_size // _EXAMPLES_A_STREAM, _MOST_STREAMS)
            draft.choose("train.streams", streams, "each worker then reads only its own share of the text")
        return draft

    def _tokens(self, width: int, speeds: Speeds) -> float:
        """Return the run's length. By default it is whole epochs, and fewer on a larger corpus."""
        train, corpus = self.config.train, self._corpus
        tokens: float = corpus * min(max(round(8 * math.sqrt(1e6 / corpus)), 1), 12)
        if train.tokens or "train.epochs" in self.given:
            tokens = epochs_of(self.config, corpus) * corpus
        for _ in range(2 if self._budget else 0):  # The batch and the speed depend on one another.
            affordable = _training_seconds(self._budget) / self._pace(width, tokens, speeds).token_seconds
            tokens = min(affordable, train.tokens or _MOST_EPOCHS * corpus)
        return max(tokens, 1)

    def _pace(self, width: int, tokens: float, speeds: Speeds) -> Pace:
        check(config := self._draft(width, tokens, _small_batch(tokens)).config)
        free = {"train.batch_size"} if config.optimizer.name == "muon" else set()
        if config.parallel.scheme == "mesh" and self._has_several_workers:
            free.add("train.late_rows")
        if not self._budget:
            config = replace(config, parallel=ParallelConfig())
        return soonest(config, self.counts, tokens, self.hardware, speeds, free - self.given)

    def _draft(self, width: int, tokens: float, batch_size: int) -> _Draft:
        draft = _Draft(self.config, self.given)
        self._choose_network(draft, width, tokens)
        self._choose_softmax(draft)
        self._choose_optimizer(draft, tokens, batch_size)
        self._choose_loop(draft, tokens / self._corpus)
        return draft

    def _choose_network(self, draft: _Draft, width: int, tokens: float) -> None:
        model, length = draft.config.model, self._corpus / max(self.counts[END], 1)
        window = model.window if "model.window" in self.given else 2
        is_short = "model.order" in self.given and model.order <= window + 2
        has_use = (length >= _SHORTEST_LONG_RECORDS or model.cross_records) and not self.has_trees
        if has_use and model.hidden and not (model.direct or is_short):
            draft.choose(
                "model.encoder", "deep", f"records of {length:,.0f} tokens hold more than a window does"
            )
        if draft.config.model.sees_far:
            order = 129 if length >= 100 or model.cross_records else 65 if length >= 40 else 33
            draft.choose(
                "model.order", max(order, window + 3), "a longer context would cost more than it brings"
            )
            draft.choose("model.window", window, "the averages and the n-gram rows know the earlier words")
            draft.choose("model.induction", 2, "it completes names and phrases that the context holds")
        else:
            draft.choose("model.order", 5, "further words cost more in a plain window than they bring")

        where = f"{as_time(self._budget)} on {self._cores} core{'s' * (self._cores > 1)}"
        where = where if self._budget and self.config.device == "cpu" else "the run"
        reason = f"the widest that about {roughly(tokens):,.0f} tokens can train, which {where} should hold"
        draft.choose("model.features", width, reason)
        draft.choose("model.hidden", width, "as many as the features")
        if not model.hidden:
            draft.choose("model.direct", True, "without a hidden layer, nothing else reaches the output")
        elif model.encoder != "tanh":
            draft.choose(
                "model.layers", max(round(math.sqrt(width / 10)), 2), "the depth grows with the width"
            )
        if not draft.config.train.freeze_features:
            draft.choose("model.tied", True, "one table learns each word from both its uses")

        model = draft.config.model
        if self.repeats > MOST_REPEATS_WITH_ROWS:
            draft.choose("model.ngram_rows", 0, "they would learn by heart what train.weights repeats")
        elif model.hidden and model.order >= 4 and model.encoder in (None, "tanh", "highway", "long", "deep"):
            room = min(_NGRAM_SHARE_OF_MEMORY * self.hardware.node_bytes, _MOST_NGRAM_BYTES)
            wanted = _power_of_two(max(min(tokens, self._corpus) / _TOKENS_AN_NGRAM_ROW, 1))
            rows = max(min(wanted, int(room / (4 * model.hidden))), 1024)
            draft.choose(
                "model.ngram_rows", rows, "they grow with the text of one pass, as far as memory allows"
            )

    def _choose_softmax(self, draft: _Draft) -> None:
        words, model = len(self.counts), draft.config.model
        if words <= _FEWEST_SAMPLED_WORDS:
            draft.choose("softmax.name", "exact", f"{words:,} words are too few to gain from sampling")
        else:
            draft.choose(
                "softmax.name", "sampled", f"the exact softmax would multiply by all {words:,} words"
            )
        if draft.config.softmax.name == "sampled":
            samples = _power_of_two(max(6 * model.features, 512))
            draft.choose(
                "softmax.samples", samples, "fewer leave rare words too likely, and more take too long"
            )
            draft.choose("softmax.block", 1024, "a larger batch needs fresh samples for each part of it")
            draft.choose(
                "softmax.context_words",
                min(model.order - 1, samples // 16),
                "this keeps the network from repeating rare words",
            )
        draft.choose("softmax.normalizer_penalty", 0.3, "this allows fast scoring, and costs almost nothing")

    def _choose_optimizer(self, draft: _Draft, tokens: float, size: int) -> None:
        reason = f"it learns soonest on this hardware, in about {roughly(tokens / size):,.0f} steps"
        draft.choose("train.batch_size", size, reason)
        draft.choose("optimizer.name", "muon", "it learns more from each token than AdamW does")
        config, size = draft.config, draft.config.train.batch_size
        if config.optimizer.name == "adamw":
            rate = 0.008 * min(80 / config.model.features, 1) ** 0.7 * (size / 1024) ** 0.25
            draft.choose("optimizer.lr", roughly(rate), "it falls with the width, and rises with the batch")
        elif config.optimizer.name == "muon":
            rate = 0.02 * (size / 4096) ** 0.25 * min(4e6 / tokens, 1) ** 0.15
            draft.choose("optimizer.lr", roughly(rate), "it rises with the batch, and falls in a longer run")
            fading = 1.7 * math.sqrt(max(tokens / self._corpus, 1)) / max(tokens / size, 100)
            decay = roughly(fading / (draft.config.optimizer.lr or rate))
            draft.choose(
                "optimizer.weight_decay", decay, "a weight fades over the run, or sooner if the text repeats"
            )

    def _choose_loop(self, draft: _Draft, epochs: float) -> None:
        train = draft.config.train
        overfitting = math.log2(max(epochs, 1)) * min(draft.config.model.features / 128, 1)
        if draft.config.model.sees_far:
            span = min(max(train.batch_size // 64, 8), 64)
            draft.choose("train.span", span, "consecutive examples share the sums over their context")
        reason = f"it rises with the width and the passes over the text, here about {epochs:.2g}"
        draft.choose("model.dropout", min(round(0.04 * overfitting, 2), 0.3), reason)
        draft.choose("train.word_dropout", min(round(0.1 * overfitting, 2), 0.5), "it rises with them too")
        if not self.has_trees:
            draft.choose(
                "train.join_records", 0.03, "the network then also knows records that are longer than these"
            )
        if train.budget:
            reason = f"the budget ends the run, unless {_MOST_EPOCHS} passes do"
            draft.choose("train.tokens", _MOST_EPOCHS * self._corpus, reason)
        elif not train.tokens:
            reason = f"this suits {self._corpus:,} tokens; train.budget sets a time instead"
            draft.choose("train.epochs", round(epochs), reason)
        draft.choose("train.patience", None, "most of the gain comes late, as the rate falls")
