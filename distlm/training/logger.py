"""Pass the training loop's events to the metrics file, the status, the terminal and the mirror."""

import logging
from typing import Any

from distlm.progress import TrainingMeter
from distlm.store.run_folder import read_metrics
from distlm.tracking.mirror import Mirror
from distlm.training.lease import Lease
from distlm.training.metrics_writer import MetricsWriter

log = logging.getLogger(__name__)


class RunLogger:
    def __init__(self, lease: Lease, mirror: Mirror | None) -> None:
        self.lease, self._mirror = lease, mirror
        self._meter: TrainingMeter | None = None
        self._metrics = MetricsWriter(lease)

    def begin(self, step: int, validated_step: int, total_steps: int) -> None:
        """Start from a checkpoint's position, and drop later rows, because their steps will be rerun."""
        rows, _ = read_metrics(self.lease.run)
        kept = [row for row in rows if row["step"] <= (step if "loss" in row else validated_step)]
        self._metrics.start_with(kept)
        scores = [(row["valid_perplexity"], row["step"]) for row in kept if "valid_perplexity" in row]
        self.lease.report(step=step, total_steps=total_steps, best=_best(*min(scores)) if scores else None)
        if self._mirror:
            self._mirror.follow()

    def show_progress(self, meter: TrainingMeter) -> None:
        self._meter = meter

    def add(self, rows: list[dict[str, Any]]) -> None:
        self._metrics.add(rows)

    def flush(self) -> None:
        """Return once every row so far is stored."""
        self._metrics.flush()

    def trained(self, steps: range, loss: float, tokens: int, seconds: float) -> None:
        self.lease.report(step=steps[-1])
        if self._meter:
            self._meter.trained(steps, loss, tokens, seconds)

    def validated(self, step: int, epoch: float, perplexity: float, best: bool) -> None:
        self.add([{"step": step, "valid_perplexity": perplexity}])
        if best:
            self.lease.report(best=_best(perplexity, step))
        note = " (best so far)" if best else ""
        log.info("epoch %.4g, step %s: validation perplexity %.2f%s", epoch, f"{step:,}", perplexity, note)

    def close(self) -> None:
        if self._meter:
            self._meter.close()
        self._metrics.close()


def _best(perplexity: float, step: int) -> dict[str, Any]:
    return {"step": step, "valid_perplexity": perplexity}
