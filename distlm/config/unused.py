"""Say when a setting that the user has typed has no effect.

It is not refused, because a sweep or a script may give one setting to runs of several kinds.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

from distlm.config import schema
from distlm.tables import dotted

Reasons = Mapping[str, str]
"""Each key holds settings, or patterns such as `tracking.*`, with spaces between them. Its value completes
"... has no effect"."""

log = logging.getLogger(__name__)


def warn_of_unused(config: Any, typed: frozenset[str], others: Reasons | None = None) -> None:
    """`others` has the reasons that lie outside the settings, in the command's options or its inputs."""
    values, said = dotted(asdict(config)), set[str]()
    for patterns, reason in (*(others or {}).items(), *_reasons(config)):
        for key in sorted(typed & values.keys() - said):
            if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
                log.warning("%s=%s has no effect %s", key, schema.as_typed(values[key]), reason)
                said.add(key)


def _reasons(config: Any) -> Iterator[tuple[str, str]]:
    if isinstance(config, schema.ReadingConfig):
        if config.format not in ("auto", "csv", "tsv"):
            yield "quoting", f"with format={config.format}"
        if config.format in ("text", "conllu", "kaldi", "warc"):
            yield "text_field", f"with format={config.format}"
    if isinstance(config, schema.PrepareConfig):
        if config.vocab.source:
            yield "vocab.min_count vocab.max_size vocab.count_on", "with vocab.source, which gives every word"
        else:
            yield "word_field", "without vocab.source"
    if isinstance(config, schema.RescoreConfig) and config.list_size:
        yield "id_field", "with list_size"
    if isinstance(config, schema.NgramConfig):
        if config.smoothing != "classes":
            yield "classes", "without smoothing=classes"
        if config.smoothing != "additive":
            yield "delta", "without smoothing=additive"
    if isinstance(config, schema.BenchConfig):
        yield "run validation.* checkpoint.* recovery.* train.patience train.max_*", "on a benchmark"
        if config.bench.batch_sizes:
            yield "train.batch_size", "with bench.batch_sizes"
        if config.bench.layouts:
            yield "parallel.vocab parallel.data", "with bench.layouts"
    if isinstance(config, schema.TrainConfig):
        yield from _in_training(config)


def _in_training(config: schema.TrainConfig) -> Iterator[tuple[str, str]]:
    """An encoder or an output layer that the user has added may read any of its group's settings."""
    timed = config.bench.softmaxes if isinstance(config, schema.BenchConfig) else []
    softmaxes = set(timed or [config.softmax.name])
    if config.model.encoder in (None, "tanh", "highway"):
        yield "model.window model.averages model.induction", "without model.encoder=long or deep"
    if not config.model.subwords:
        yield "model.buckets", "without model.subwords=true"
    if softmaxes <= {"exact", "tree"}:
        yield "softmax.samples softmax.block softmax.context_words", "without softmax=sampled"
    if softmaxes <= {"sampled", "tree"}:
        yield "softmax.scratch_mib", "without softmax=exact"
    if config.optimizer.schedule != "inverse":
        yield "optimizer.slowdown", "without optimizer.schedule=inverse"
    if config.train.budget or config.train.tokens:
        length = "budget" if config.train.budget else "tokens"
        yield "train.epochs", f"with train.{length}, which ends the run"
    if not config.tracking.enabled:
        yield "tracking.uri tracking.experiment tracking.run_* tracking.tags.*", "with tracking.enabled=false"
