"""`recipe=auto` chooses a run's settings from its corpus, its cores and its budget.

The size comes first: it is the largest for which the budget still holds enough tokens. The rest follows from
the size and those tokens. Speeds are typical and not measured, so the same command makes the same choices.
`docs/results.md` has the measurements behind the rules.
"""

import math
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

import numpy as np

from distlm.config.schema import TrainConfig, as_typed, with_values
from distlm.config.values import as_time
from distlm.data.vocabulary import END
from distlm.parallel.layout import Hardware
from distlm.planning.costs import Job, Speeds
from distlm.planning.layouts import candidates
from distlm.step.schedule import epochs_of

_WIDTHS = 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512
_TOKENS_A_SQUARED_WIDTH = 800  # A model needs so many tokens to beat a narrower one in the same time.
_EPOCHS_AT_128 = 4.5  # On a small corpus it needs only this many passes, times (width / 128)^2.
_MOST_EPOCHS = 30
_SHORTEST_LONG_RECORDS = 8
_SAMPLES = 1024
_FEWEST_STEPS, _EXAMPLES_A_CORE, _LARGEST_BATCH = 3000, 512, 16384
_STARTING_SECONDS, _TRAINING_SHARE = 6.0, 0.88
_CORES_A_GPU = 16  # This is a guess. The length is measured in any case.


class Choice(NamedTuple):
    key: str
    value: Any
    reason: str


def explained(choices: Sequence[Choice]) -> str:
    words = [f"{choice.key}={as_typed(choice.value)}" for choice in choices]
    width = max(map(len, words), default=0)
    lines = (f"  {word:{width}}  {choice.reason}" for word, choice in zip(words, choices, strict=True))
    return "\n".join(["recipe=auto has chosen these settings, any of which you can give yourself:", *lines])


class _Draft:
    """A draft collects choices, and leaves every setting that the user has given as it is."""

    def __init__(self, config: TrainConfig, given: AbstractSet[str]) -> None:
        self.config, self.given, self.choices = config, given, list[Choice]()

    def choose(self, key: str, value: Any, reason: str) -> None:
        if key not in self.given:
            self.config = with_values(self.config, {key: value})
            self.choices.append(Choice(key, value, reason))


def choose(
    config: TrainConfig, given: AbstractSet[str], counts: np.ndarray, hardware: Hardware, has_trees: bool
) -> list[Choice]:
    corpus = int(counts.sum())
    if config.device == "cuda":
        hardware = Hardware(1, _CORES_A_GPU)
    # Only a budget lets the layout change the choices, because it changes how much the budget holds.
    layouts = candidates(Job(TrainConfig(parallel=config.parallel), counts), hardware)
    budget = config.train.budget
    cores = max(layout.cores for layout in layouts) if budget else hardware.nodes * hardware.cores

    def drafted(width: int) -> tuple[_Draft, float]:
        draft = _Draft(config, given)
        _choose_network(draft, width, counts, has_trees)
        tokens = _usual_tokens(draft, corpus)
        if budget:
            most = config.train.tokens or _MOST_EPOCHS * corpus
            for _ in range(2):  # The batch and the speed depend on one another.
                _choose_batch(trial := _Draft(draft.config, given), tokens, cores)
                tokens = min(_tokens_in_budget(trial.config, counts, hardware), most)
        return draft, tokens

    narrowest, *widths = [config.model.features] if "model.features" in given else _WIDTHS
    draft, tokens = drafted(narrowest)
    for width in widths:
        if config.train.init_features == "lsi" and width > len(counts):  # It finds a feature a word at most.
            break
        wider, fewer = drafted(width)
        if fewer < width**2 * min(_TOKENS_A_SQUARED_WIDTH, _EPOCHS_AT_128 * corpus / 128**2):
            break
        draft, tokens = wider, fewer

    _choose_batch(draft, tokens, cores)
    _choose_training(draft, tokens, corpus)
    where = "the run"
    if budget and config.device == "cpu":
        where = f"{as_time(budget)} on {cores} core{'s' * (cores > 1)}"
    reason = f"the widest that about {_roughly(tokens)} tokens can train, which {where} should hold"
    return [choice._replace(reason=choice.reason or reason) for choice in draft.choices]


def _roughly(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.0f}"


def _choose_network(draft: _Draft, width: int, counts: np.ndarray, has_trees: bool) -> None:
    model, length = draft.config.model, counts.sum() / max(counts[END], 1)
    is_short = "model.order" in draft.given and model.order <= model.window + 2
    has_use = (length >= _SHORTEST_LONG_RECORDS or model.cross_records) and not has_trees
    if has_use and model.hidden and not (model.direct or is_short):
        draft.choose("model.encoder", "long", f"records of {length:,.0f} tokens hold more than a window does")
    if draft.config.model.encoder == "long":
        if (length >= 40 or model.cross_records) and width >= 128:
            order, reason = 65, "a wide model can afford to look far"
        else:
            order, reason = 33, "a longer context would cost more than it brings"
        draft.choose("model.order", max(order, model.window + 3), reason)
    else:
        draft.choose("model.order", 5, "further words cost more in a plain window than they bring")
    draft.choose("model.features", width, "")  # The reason is known only once the length is.
    draft.choose("model.hidden", -(-width * 3 // 32) * 16, "half as many again as the features")
    if not model.hidden:
        draft.choose("model.direct", True, "without a hidden layer, nothing else reaches the output")
    elif model.encoder != "tanh":
        draft.choose("model.layers", 3, "two more layers repay their cost")
    if not draft.config.train.freeze_features:
        draft.choose("model.tied", True, "one table learns each word from both its uses")

    if len(counts) <= 2 * _SAMPLES:
        draft.choose("softmax.name", "exact", f"{len(counts):,} words are too few to gain from sampling")
    else:
        draft.choose(
            "softmax.name", "sampled", f"the exact softmax would multiply by all {len(counts):,} words"
        )
    if draft.config.softmax.name == "sampled":
        draft.choose("softmax.samples", _SAMPLES, "fewer leave rare words too likely, and more take too long")
        words = draft.config.model.order - 1
        draft.choose("softmax.context_words", words, "this keeps the network from repeating rare words")


def _usual_tokens(draft: _Draft, corpus: int) -> float:
    """Return the length that the user gave, or else whole epochs, of which a larger corpus gets fewer."""
    if draft.config.train.tokens or "train.epochs" in draft.given:
        return epochs_of(draft.config, corpus) * corpus
    return corpus * min(max(round(8 * math.sqrt(1e6 / corpus)), 1), 12)


def _tokens_in_budget(config: TrainConfig, counts: np.ndarray, hardware: Hardware) -> float:
    job, budget = Job(config, counts), config.train.budget or 0
    step = min(job.estimate(layout, hardware, Speeds()).seconds for layout in candidates(job, hardware))
    return max(budget - _STARTING_SECONDS, budget / 4) * _TRAINING_SHARE * config.train.batch_size / step


def _choose_batch(draft: _Draft, tokens: float, cores: int) -> None:
    wanted = max(1024 * math.sqrt(tokens / 5e6), _EXAMPLES_A_CORE * cores)
    size = 2 ** round(math.log2(max(min(wanted, tokens / _FEWEST_STEPS / 1.4, _LARGEST_BATCH), 64)))
    draft.choose("train.batch_size", size, f"this leaves about {_roughly(tokens / size)} steps")
    if draft.config.model.encoder == "long":
        span = min(max(draft.config.train.batch_size // 64, 8), 64)
        draft.choose("train.span", span, "consecutive examples share the sums over their context")


def _choose_training(draft: _Draft, tokens: float, corpus: int) -> None:
    config, epochs = draft.config, tokens / corpus
    if config.optimizer.name == "adamw":
        rate = 0.008 * min(80 / config.model.features, 1) ** 0.7 * (config.train.batch_size / 1024) ** 0.25
        draft.choose(
            "optimizer.lr", float(f"{rate:.2g}"), "it falls with the width, and rises with the batch"
        )
    dropout = min(round(0.08 * math.log2(max(epochs, 1)) * 20) / 20, 0.4)
    draft.choose("model.dropout", dropout, f"it rises with the passes over the text, here about {epochs:.2g}")
    if config.train.budget:
        draft.choose(
            "train.tokens", _MOST_EPOCHS * corpus, f"the budget ends the run, unless {_MOST_EPOCHS} passes do"
        )
    elif not config.train.tokens:
        draft.choose(
            "train.epochs", round(epochs), f"this suits {corpus:,} tokens; train.budget sets a time instead"
        )
    draft.choose("train.patience", None, "most of the gain comes late, as the rate falls")
