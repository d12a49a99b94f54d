"""What the user sees of Rasa's output from many ranks.

Each warning is shown once: ranks other than 0 are silent, except in work that only they do.
Progress comes in whole lines, since launchers tag and buffer output, which garbles a bar.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import warnings
from types import SimpleNamespace
from typing import Any, ContextManager, Iterator

from tqdm import tqdm

from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.loop.progress import JobPart, ProgressPrinter, Reading
from hvd_rasa.util.console import bar, logger, show_status, silence
from hvd_rasa.util.notices import has_terminal
from hvd_rasa.util.patching import replaced

_show_warning = warnings.showwarning
_SECONDS_BETWEEN_LINES = 5
_runs = SimpleNamespace(others=(0, 0))  # See `one_of_several`.


def _show_nothing(*args: object, **kwargs: object) -> None:
    pass


def _silence(is_on: bool) -> None:
    warnings.showwarning = _show_nothing if is_on else _show_warning
    logging.disable(logging.WARNING if is_on else logging.NOTSET)


@contextlib.contextmanager
def silenced(is_on: bool = True) -> Iterator[None]:
    """With False, it lifts the silence of an outer block."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    _silence(is_on)
    try:
        yield
    finally:
        _silence(not is_on)


def importing() -> ContextManager[None]:
    """Hides the notices of deprecation that Rasa's dependencies give each other as they load."""
    return replaced(warnings, "showwarning", _show_nothing)


@functools.lru_cache(maxsize=None)
def follow_level(log_level: int) -> None:
    """Sets logging up as Rasa's `main` has on rank 0."""
    from rasa.utils.common import configure_logging_and_warnings
    from rasa.utils.io import configure_colored_logging

    configure_logging_and_warnings(log_level, None, warn_only_once=True, filter_repeated_logs=True)
    configure_colored_logging(log_level)
    with contextlib.suppress(ModuleNotFoundError):  # It came with Rasa 3.6.
        from rasa.utils.log_utils import configure_structlog

        configure_structlog(log_level)
    logger.setLevel(log_level)


@contextlib.contextmanager
def one_of_several(run: str, earlier: int, later: int) -> Iterator[None]:
    """Around a fold or the like, with the numbers of this rank's other runs."""
    with replaced(stopwatch, "heading", f"{run}: "), replaced(_runs, "others", (earlier, later)):
        yield


def training_progress(name: str, share: JobPart) -> ProgressPrinter:
    name, (earlier, later), run = stopwatch.heading + name, _runs.others, sum(share)
    share = JobPart(share.before + earlier * run, share.own, share.after + later * run)

    def line(reading: Reading) -> str:
        fraction = 1 if reading.logs is not None else round(reading.step / (reading.steps or 1), 1)
        done = reading.epoch + fraction
        figures = [f"{key}={value:.3g}" for key, value in (reading.logs or {}).items()]
        position = f"{bar(done / reading.epochs)} epoch {done}/{reading.epochs}"
        return f"{name} {position}, {', '.join([reading.speed, *figures])}"

    return ProgressPrinter(line, between_epochs=_SECONDS_BETWEEN_LINES, name=name, share=share)


class _Lines:
    def write(self, text: str) -> None:
        if text.strip() and has_terminal():
            show_status(text.strip())
        elif text.strip():
            sys.stderr.write(text.strip() + "\n")
            silence.end()

    def flush(self) -> None:
        sys.stderr.flush()


def bar_as_lines(stock: Stock, bar: tqdm, *args: object, **options: object) -> None:
    """Wraps `tqdm.__init__`. A bar that ends quickly is never shown."""
    pace = dict.fromkeys(("delay", "mininterval"), _SECONDS_BETWEEN_LINES)
    stock(bar, *args, **{"file": _Lines(), "position": 0, "miniters": 1, **options, **pace})


def postfix_without_redraw(stock: Stock, bar: tqdm, values: object = None, **options: Any) -> None:
    """Wraps `tqdm.set_postfix`, which Rasa calls for every example of every story."""
    stock(bar, values, **{**options, "refresh": False})
