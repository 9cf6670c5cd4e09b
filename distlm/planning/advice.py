"""This module advises on a run: which settings do nothing or do harm, and which would be much faster."""

from dataclasses import asdict

import numpy as np

from distlm.config.schema import TrainConfig, as_typed, dotted, with_values
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Job, Speeds

_WORTH_SAYING = 3.0
_SAMPLED_BATCH = 1024
_TOO_FEW_STEPS = 1000


def ignored_settings(config: TrainConfig) -> list[str]:
    """Describe each setting that has been changed from its default, but that the others leave unused.

    These are not refused, because a sweep or a recipe may give one setting to runs of several kinds. An
    encoder or an output layer that the user has added may read any of them.
    """
    model, values, defaults = config.model, dotted(asdict(config)), dotted(asdict(TrainConfig()))
    needs: dict[str, str] = {}
    if model.encoder in (None, "tanh", "highway"):
        needs |= dict.fromkeys(("model.window", "model.averages"), "model.encoder=long")
    if not model.subwords:
        needs["model.buckets"] = "model.subwords=true"
    if config.softmax.name in ("exact", "tree"):
        needs |= dict.fromkeys(("softmax.samples", "softmax.context_words"), "softmax=sampled")
    if config.optimizer.schedule != "inverse":
        needs["optimizer.slowdown"] = "optimizer.schedule=inverse"
    return [
        f"{key}={as_typed(values[key])} has no effect without {needed}"
        for key, needed in needs.items()
        if values[key] != defaults[key]
    ]


def oversized_batch(batch_size: int, steps: int) -> str | None:
    """Warn of a large batch that leaves a run too few steps, as `recipe=large` does on a small corpus."""
    if batch_size <= _SAMPLED_BATCH or steps >= _TOO_FEW_STEPS:
        return None
    return (
        f"train.batch_size={batch_size} leaves only {steps:,} step{'s' * (steps > 1)}, too few to "
        "learn well; in a new --run, use the batch and rate that distlm plan recommends, or recipe=auto"
    )


def faster_settings(
    config: TrainConfig, counts: np.ndarray, layout: Layout, hardware: Hardware
) -> str | None:
    """Compare the run with the same model under the sampled softmax, by the cost model."""
    if config.softmax.name != "exact" or config.device != "cpu":
        return None
    changes: dict[str, object] = {"softmax.name": "sampled"}
    if config.optimizer.name == "adamw" and config.train.batch_size < _SAMPLED_BATCH:
        changes["train.batch_size"] = _SAMPLED_BATCH

    def token_seconds(each: TrainConfig) -> float:
        return Job(each, counts).estimate(layout, hardware, Speeds()).seconds / each.train.batch_size

    if (gain := token_seconds(config) / token_seconds(with_values(config, changes))) < _WORTH_SAYING:
        return None
    words = " ".join(f"{key.removesuffix('.name')}={value}" for key, value in changes.items())
    return (
        f"in a new --run, `{words}` would train this model about {float(f'{gain:.2g}'):g} times as fast, "
        "and `recipe=auto train.budget=10m` would choose a model for ten minutes"
    )
