"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_LINE_SECONDS = 10.0
_SMOOTHED_STRETCHES = 10

log = logging.getLogger(__name__)


class Meter:
    """How far some work has got. Without a total, the bar only shows that it is alive."""

    def __init__(self, total: int | None = None) -> None:
        self._shown_at = time.monotonic()
        self._bar: Progress | None = None
        alone = threading.current_thread() is threading.main_thread()  # a sweep's runs share the terminal
        if alone and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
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
            with suppress(OSError):  # the terminal may have gone
                self._bar.stop()


class TrainingMeter(Meter):
    """Loss, speed and time left, over the last few seconds."""

    def __init__(self, total_steps: int, last_step: int) -> None:
        super().__init__(total_steps)
        self._total_steps, self._last_step, self._announced = total_steps, last_step, False
        self._stretches = 0
        self._recent: deque[tuple[int, float, int, float]] = deque(maxlen=_SMOOTHED_STRETCHES)

    def trained(self, steps: range, loss: float, tokens: int, seconds: float) -> None:
        self._stretches += 1
        if self._stretches == 2:
            self._recent.clear()  # the first step loads code and data, and says nothing of the speed
        self._recent.append((len(steps), loss, tokens, seconds))
        count, loss, tokens, seconds = map(sum, zip(*self._recent, strict=True))
        step = steps[-1]
        left = duration((self._last_step - step) * seconds / count)
        text = f"step {step:,}/{self._total_steps:,}  loss {loss / tokens:.3f}"
        text += f"  {tokens / seconds:,.0f} tokens/s  {left} left"
        first = not self._announced and ((seconds > 2 and self._stretches > 1) or step == self._last_step)
        self._announced |= first
        self.show(step, text, now=first)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
