"""This predicts speed and memory for a data set, a model and a cluster, and recommends settings from that."""

import math
from dataclasses import dataclass, replace

import numpy as np

from distlm.config.schema import PlanConfig
from distlm.data.batches import steps_per_epoch
from distlm.errors import UserError
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Job, Speeds
from distlm.planning.layouts import candidates, fastest
from distlm.step.schedule import adamw_rate, epochs_of
from distlm.tables import Column, Row

# With fewer updates, a larger batch learns less from the same tokens. The largest size and the fewest steps
# are about those of recipe=large on the corpus that it was tuned on, where twice the batch lost 4% more.
_BATCH_SIZES = (256, 512, 1024, 2048, 4096, 8192, 16384)
_FEWEST_EPOCH_STEPS, _FEWEST_STEPS = 500, 3000
_MOST_EXAMPLES_A_SAMPLE = 16
_LARGER_BATCH_GAIN, _SAMPLING_GAIN = 1.15, 2.0
_CHECKED_CORES = 2
_SHOWN_LAYOUTS = 5

COLUMNS = [
    Column("softmax", "softmax"),
    Column("batch_size", "batch", ",d"),
    Column("layout", "layout"),
    Column("tokens_per_second", "tokens/s", ",.0f"),
    Column("hours", "hours", ",.3g"),
    Column("waiting_share", "exchange", ".0%"),
    Column("sent_bytes", "bytes/step", ",.0f"),
    Column("worker_mib", "MiB/worker", ",.0f"),
    Column("note", "note"),
]


@dataclass
class Planner:
    config: PlanConfig
    counts: np.ndarray
    hardware: Hardware
    speeds: Speeds

    def plan(self, only_layout: bool = False) -> tuple[list[Row], Row]:
        """Return predictions for the given settings on their best layouts, and the recommended settings."""
        given = Job(self.config, self.counts)
        layouts = candidates(given, self.hardware)
        if layouts[0].workers > self.hardware.slots(layouts[0].threads):
            raise UserError(
                f"parallel.* needs {layouts[0].cores} cores; raise cluster.nodes or cluster.cores"
            )
        rows = sorted(
            (self._row(given, layout) for layout in layouts),
            key=lambda row: (not row["fits"], -row["tokens_per_second"]),
        )
        alone = [row for row in rows if row["workers"] == 1][:1]
        shown = rows[:_SHOWN_LAYOUTS]
        shown += [row for row in alone if row not in shown]

        if only_layout:
            normalised, sampled = (
                self._best_layout(self.config.softmax.name, self.config.train.batch_size),
                None,
            )
        elif self.config.softmax.name == "tree":  # a different model, so no other softmax can replace it
            normalised, sampled = self._best_batch("tree"), None
        else:
            normalised, sampled = self._best_batch("exact"), self._best_batch("sampled")
        if not (normalised or sampled):
            raise UserError(
                "the model fits no layout of this cluster; raise cluster.nodes or cluster.memory_gib"
            )
        if (
            normalised
            and sampled
            and sampled["tokens_per_second"] < _SAMPLING_GAIN * normalised["tokens_per_second"]
        ):
            return shown, normalised
        return shown, sampled or normalised or {}

    def _best_batch(self, softmax: str) -> Row | None:
        """Choose a batch size, and take a larger one only if it is clearly faster."""
        tokens, best = int(self.counts.sum()), None
        for size in _BATCH_SIZES:
            steps = steps_per_epoch(tokens, size)
            if best and (
                steps < _FEWEST_EPOCH_STEPS or steps * epochs_of(self.config, tokens) < _FEWEST_STEPS
            ):
                break
            row = self._best_layout(softmax, size)
            to_beat = _LARGER_BATCH_GAIN * best["tokens_per_second"] if best else 0
            if row and row["tokens_per_second"] > to_beat:
                best = row
        return best

    def _best_layout(self, softmax: str, batch_size: int) -> Row | None:
        """Choose the fastest layout that fits in memory, and shard the features only if memory needs it."""
        config = self._suited(softmax, batch_size)
        for sharded in (config.parallel.shard_features, True):
            job = Job(replace(config, parallel=replace(config.parallel, shard_features=sharded)), self.counts)
            layouts = candidates(job, self.hardware)
            if fitting := [layout for layout in layouts if self._row(job, layout)["fits"]]:
                return self._row(job, fastest(job, fitting, self.hardware, self.speeds))
        return None

    def _suited(self, softmax: str, batch_size: int) -> PlanConfig:
        """Return the settings for a batch size, with a rate, a span and a number of samples that suit it."""
        config, given = self.config, self.config.train.batch_size
        lr, span, samples = config.optimizer.lr, config.train.span, config.softmax.samples
        if batch_size < given:
            span = max(span * batch_size // given, 1)
            if lr and config.optimizer.name == "adamw":
                lr = float(f"{lr * adamw_rate(batch_size) / adamw_rate(given):.3g}")
        elif batch_size > given and softmax == "sampled":
            samples = max(samples, batch_size // _MOST_EXAMPLES_A_SAMPLE)
        return replace(
            config,
            train=replace(config.train, batch_size=batch_size, span=span),
            optimizer=replace(config.optimizer, lr=lr),
            softmax=replace(config.softmax, name=softmax, samples=samples),
        )

    def _row(self, job: Job, layout: Layout) -> Row:
        config, estimate = job.config, job.estimate(layout, self.hardware, self.speeds)
        rate = config.train.batch_size / estimate.seconds
        tokens, budget = int(self.counts.sum()), config.train.budget
        needed = math.inf if budget and not config.train.tokens else epochs_of(config, tokens) * tokens / rate
        hours = min(needed, budget or math.inf) / 3600
        fits = job.node_bytes(layout, self.hardware) <= self.hardware.node_bytes
        is_extrapolated = layout.cores > min(_CHECKED_CORES, self.hardware.cores)
        notes = {
            "out of memory": not fits,
            "one process": layout.workers == 1,
            "extrapolated": is_extrapolated,
        }
        suited = {
            "train.span": (config.train.span, self.config.train.span),
            "optimizer.lr": (config.optimizer.lr, self.config.optimizer.lr),
            "softmax.samples": (config.softmax.samples, self.config.softmax.samples),
        }
        overrides = {
            "softmax": config.softmax.name,
            "train.batch_size": config.train.batch_size,
            **{key: value for key, (value, given) in suited.items() if value != given},
            **{f"parallel.{name}": getattr(layout, name) for name in ("vocab", "data", "threads")},
            **({"parallel.shard_features": "true"} if config.parallel.shard_features else {}),
        }
        return {
            "softmax": config.softmax.name,
            "batch_size": config.train.batch_size,
            "layout": layout.shape,
            "workers": layout.workers,
            "tokens_per_second": rate,
            "hours": hours,
            "waiting_share": estimate.exchange_seconds / estimate.seconds,
            "cpu_seconds": estimate.cpu_seconds,
            "sent_bytes": estimate.sent_bytes,
            "worker_mib": estimate.memory_bytes / 2**20,
            "fits": fits,
            "note": ", ".join(note for note, applies in notes.items() if applies),
            "overrides": [f"{key}={value}" for key, value in overrides.items()],
        }
