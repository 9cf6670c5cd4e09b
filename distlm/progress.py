"""Show progress on stderr, as a bar on a terminal and as plain lines anywhere else."""

import logging
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from distlm.config.values import as_time

_LINE_SECONDS = 10.0
SMOOTHED_UPDATES = 10
_SETTLING_SECONDS = 15.0  # Until about then, MLflow's start can halve the speed.
_SETTLING_SHARE = 0.2  # A short run's forecast waits only for this share of the time left.

log = logging.getLogger(__name__)


class Meter:
    """A meter shows how far some work has got. Without a total, it only shows that work goes on."""

    def __init__(self, total: int | None = None) -> None:
        self._shown_at = time.monotonic()
        self._bar: Progress | None = None
        on_main = threading.current_thread() is threading.main_thread()  # A sweep's threads get no bar.
        if on_main and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            columns = (
                BarColumn(bar_width=None),
                TaskProgressColumn(),
                TextColumn("{task.description}", markup=False),
            )
            console = Console(stderr=True)
            self._bar = Progress(*columns, console=console, transient=True, expand=True, refresh_per_second=2)
            self._task = self._bar.add_task("", total=total)
            self._bar.start()

    def show(self, done: int, text: str, now: bool = False) -> None:
        if self._bar:
            self._bar.update(self._task, completed=done, description=text)
        elif now or time.monotonic() - self._shown_at >= _LINE_SECONDS:
            self._shown_at = time.monotonic()
            log.info("%s", text)

    def close(self) -> None:
        if self._bar:
            with suppress(OSError):  # The terminal may have been closed.
                self._bar.stop()


class TrainingMeter(Meter):
    """This meter shows the loss, the speed and the time left, averaged over the last few seconds."""

    def __init__(self, total_steps: int, last_step: int, overhead: float, forecasts: bool = True) -> None:
        """Validation takes `overhead` times as long as training.

        With `forecasts`, the meter announces the run's duration once the speed has settled.
        """
        super().__init__(total_steps)
        self._overhead, self._forecasts = overhead, forecasts
        self._total_steps, self._last_step, self._announced = total_steps, last_step, False
        self._updates, self._seconds = 0, 0.0
        self._recent: deque[tuple[int, float, int, float]] = deque(maxlen=SMOOTHED_UPDATES)

    def trained(self, steps: range, loss: float, tokens: int, seconds: float) -> dict[str, float]:
        """Take in some steps, and return the figures that are shown."""
        self._updates += 1
        self._seconds += seconds
        if self._updates == 2:
            self._recent.clear()  # The first step loads code and data, so it would distort the speed.
        self._recent.append((len(steps), loss, tokens, seconds))
        count, loss, tokens, seconds = map(sum, zip(*self._recent, strict=True))
        step = steps[-1]
        left = (self._last_step - step) * seconds / count * (1 + self._overhead)
        text = f"step {step:,}/{self._total_steps:,}  loss {loss / tokens:.3f}"
        text += f"  {tokens / seconds:,.0f} tokens/s  {duration(left)} left"
        first = not self._announced and ((seconds > 2 and self._updates > 1) or step == self._last_step)
        self._announced |= first
        is_settled = self._announced and self._seconds >= min(_SETTLING_SECONDS, _SETTLING_SHARE * left)
        if self._forecasts and is_settled and step < self._last_step:
            self._forecasts = False
            log.info("expect this run to take about %s more", as_time(left))
        self.show(step, text, now=first)
        return {"loss": loss / tokens, "tokens_per_second": tokens / seconds, "seconds_left": left}


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
