"""Progress in whole lines: launchers tag and buffer output, which garbles a bar that redraws.

On a terminal, `hvd-rasa run` gets notices instead of most lines, and draws the bar itself.
"""

from __future__ import annotations

import numbers
import time
from typing import Callable, Mapping, NamedTuple

from hvd_rasa.util.console import duration, logger, show_status
from hvd_rasa.util.notices import has_terminal

_REDRAW_SECONDS = 0.2
_FEW_SECONDS = 5  # A model that takes less says little about how good the other estimates are.


class JobPart(NamedTuple):
    """One model's part of a job that trains several, in estimated seconds."""

    before: float = 0
    own: float = 1
    after: float = 0

    def of_job(self, done: float) -> float:
        """From the fraction of the model that is done."""
        return (self.before + done * self.own) / sum(self)

    def seconds_after(self, measured: float) -> float:
        """Corrected by the `measured` time that the whole of this model takes."""
        return self.after * (measured + _FEW_SECONDS) / (self.own + _FEW_SECONDS)


class Reading(NamedTuple):
    """What a line of progress can tell."""

    epoch: int  # From 0.
    epochs: int
    step: int  # Of this epoch's steps, those that are done.
    steps: int | None
    examples: int  # In this epoch so far.
    seconds: float
    logs: Mapping[str, object] | None  # None within an epoch.
    unit: str = "examples"

    @property
    def done(self) -> float:
        """The fraction of all epochs."""
        within = self.step / self.steps if self.steps else 0
        return (self.epoch + (within if self.logs is None else 1)) / max(self.epochs, 1)

    @property
    def speed(self) -> str:
        rate = self.examples / max(self.seconds, 1e-9)
        return f"{rate:{'.2g' if rate < 10 else ',.0f'}} {self.unit}/s"


def keras_line(reading: Reading) -> str:
    title = f"epoch {reading.epoch + 1}/{reading.epochs}"
    if reading.logs is None:
        return f"{title}, batch {reading.step}/{reading.steps or '?'}: about {reading.speed}"
    figures = (f"{k} {v:.4g}" for k, v in reading.logs.items() if isinstance(v, numbers.Real))
    work = f"{reading.examples:,} {reading.unit} in {reading.seconds:.1f} s"
    return f"{title}: {', '.join([work, reading.speed, *figures])}"


class ProgressPrinter:
    def __init__(
        self,
        line: Callable[[Reading], str] = keras_line,
        within_epochs: float = 8,
        between_epochs: float = 0,
        *,
        name: str = "",
        share: JobPart = JobPart(),  # noqa: B008
    ) -> None:
        """The two numbers are the least seconds since the last line. The last epoch has one."""
        self._line, self._within, self._between = line, within_epochs, between_epochs
        self._name, self._has_bar, self._is_hurried = name, has_terminal(), False
        self._share, self._last = share, time.perf_counter()
        self._first: tuple[float, float] | None = None  # A reading's time, and how much was done.

    def hurry(self) -> None:
        """Has the next reading logged, however soon it comes."""
        self._is_hurried = True

    def is_due(self) -> bool:
        """Within an epoch."""
        interval = _REDRAW_SECONDS if self._has_bar else self._within
        return not self._first or time.perf_counter() - self._last >= interval

    def show(self, reading: Reading) -> None:
        now, ends_epoch = time.perf_counter(), reading.logs is not None
        redraws = self._has_bar and (ends_epoch or self.is_due())
        # The time left is reckoned from the first reading, since tracing comes before it.
        since, before = self._first = self._first or (now, reading.done)
        gained, left = reading.done - before, 1 - reading.done
        whole = (now - since) / gained if gained > 0 else 0
        seconds_left = whole * left
        for_job = seconds_left + self._share.seconds_after(whole) if whole else 0
        pause = self._between if ends_epoch else self._within
        is_due = not pause if self._has_bar else now - self._last >= pause
        if is_due or self._is_hurried or (ends_epoch and left <= 0):
            texts = [self._line(reading)]
            if seconds_left:
                texts.append(f"{duration(seconds_left)} left")
            if for_job >= seconds_left + 1:
                texts.append(f"about {duration(for_job)} until all models are trained")
            logger.info(", ".join(texts))
            self._last, self._is_hurried = now, False
        if redraws:
            text = f"{self._name} epoch {reading.epoch + 1}/{reading.epochs}".strip()
            done = self._share.of_job(reading.done)
            show_status(text, self._name or "model", done, for_job or None)
            self._last = now

    def end(self) -> None:
        """Training may stop before its last epoch."""
        if self._has_bar:
            show_status("", self._name or "model", self._share.of_job(1))
