"""Removes the job's own temporary files, since a failure exits without running `with` blocks."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from typing import IO, Any, Callable

from hvd_rasa.cluster.failure import FailureWatch
from hvd_rasa.util.patching import Patch, install

# `TemporaryDirectory` and Rasa mean to remove their folders. A component may mean to keep its own.
_REMOVE_THEIR_FOLDERS = ("tempfile", "rasa")


def use_scratch_folder(failures: FailureWatch) -> None:
    """Call it on the main thread."""
    folders: list[str] = []
    files: list[str] = []

    def make_folder(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        folder, caller = stock(*args, **kwargs), sys._getframe(2).f_globals.get("__name__", "")
        if caller.partition(".")[0] in _REMOVE_THEIR_FOLDERS:
            folders.append(os.path.abspath(folder))
        return folder

    def make_file(stock: Callable[..., IO[Any]], *args: Any, **kwargs: Any) -> IO[Any]:
        file = stock(*args, **kwargs)
        if kwargs.get("delete", True):
            files.append(file.name)
        return file

    def remove() -> None:
        if threading.current_thread() is not threading.main_thread():
            # Halt the main thread first, or its next write could make a folder again.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
            time.sleep(0.05)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        for file in files:
            with contextlib.suppress(OSError):
                os.remove(file)

    signal.signal(signal.SIGVTALRM, lambda *_: threading.Event().wait())
    install(
        [Patch(tempfile, "mkdtemp", make_folder), Patch(tempfile, "NamedTemporaryFile", make_file)]
    )
    failures.before_exit.append(remove)
