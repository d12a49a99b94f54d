"""Each warning once: a rank other than 0 is silent, except in work that only it does."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from typing import Iterator


def silence() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.showwarning = lambda *args, **kwargs: None
    logging.disable(logging.WARNING)


_show_warning = warnings.showwarning


def configure_as_rasa(level: int) -> None:
    from rasa.utils.common import configure_logging_and_warnings
    from rasa.utils.io import configure_colored_logging
    from rasa.utils.log_utils import configure_structlog

    configure_logging_and_warnings(level, None, warn_only_once=True, filter_repeated_logs=True)
    configure_colored_logging(level)
    configure_structlog(level)


@contextlib.contextmanager
def worker_logging() -> Iterator[None]:
    warnings.showwarning = _show_warning
    logging.disable(logging.NOTSET)
    try:
        yield
    finally:
        silence()
