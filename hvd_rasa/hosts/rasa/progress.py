"""Progress as whole lines: launchers tag and buffer output, which garbles a bar that redraws."""

from __future__ import annotations

import sys
import time
from typing import Any

from rasa.shared.utils.io import is_logging_disabled
from tqdm import tqdm

from hvd_rasa.console import say

_SECONDS_BETWEEN_LINES = 5
_BAR_WIDTH = 20


class TrainingProgress:
    def __init__(self, name: str, epochs: int, shown: bool) -> None:
        self._name, self._epochs = name, epochs
        self._shown = shown and not is_logging_disabled()
        self._last_line = time.perf_counter()
        self._examples = 0

    def end_step(self, epochs_done: float, examples: int) -> None:
        self._examples += examples
        if epochs_done % 1 and self._silent_for(3 * _SECONDS_BETWEEN_LINES):
            self._show(epochs_done, {})

    def end_epoch(self, epoch: int, logs: dict[str, float]) -> None:
        if epoch + 1 == self._epochs or self._silent_for(_SECONDS_BETWEEN_LINES):
            self._show(epoch + 1, logs)

    def _silent_for(self, seconds: float) -> bool:
        return time.perf_counter() - self._last_line > seconds

    def _show(self, epochs_done: float, logs: dict[str, float]) -> None:
        now = time.perf_counter()
        bar = ("#" * int(_BAR_WIDTH * epochs_done / self._epochs)).ljust(_BAR_WIDTH, ".")
        speed = f"{self._examples / (now - self._last_line):,.0f} examples/s"
        figures = ", ".join(
            [speed, *(f"{name}={float(value):.3g}" for name, value in logs.items())]
        )
        if self._shown:
            say(f"{self._name} [{bar}] epoch {round(epochs_done, 1)}/{self._epochs}, {figures}")
        self._last_line, self._examples = now, 0


class _Lines:
    def write(self, text: str) -> None:
        if text.strip():
            sys.stderr.write(text.strip() + "\n")

    def flush(self) -> None:
        sys.stderr.flush()


def bar_as_lines(stock: Any, bar: tqdm, *args: Any, **options: Any) -> None:
    """Wraps `tqdm.__init__`. A bar that ends quickly is never shown."""
    pace = dict.fromkeys(("delay", "mininterval"), _SECONDS_BETWEEN_LINES)
    stock(bar, *args, **{"file": _Lines(), "position": 0, "miniters": 1, **options, **pace})


def postfix_without_redraw(stock: Any, bar: tqdm, values: Any = None, **options: Any) -> None:
    """Wraps `tqdm.set_postfix`, which Rasa calls for every example of every story."""
    stock(bar, values, **{**options, "refresh": False})
