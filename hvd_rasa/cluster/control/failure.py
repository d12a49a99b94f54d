"""Ends every rank, with one cause shown: at once after a failure, and after saving on a signal.

A failing rank tells rank 0. Rank 0 shows the first error that it hears of, and tells all to exit.
On SIGTERM or SIGUSR1, or when the launcher has gone, it first waits until all ranks have saved.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from typing import IO, Any, Callable, Iterator, NoReturn, Sequence

import psutil

from hvd_rasa.cluster.control.messages import POLL_SECONDS, Control
from hvd_rasa.cluster.launcher import has_ended
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util import notices
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch, install

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)  # mpirun forwards SIGUSR1 without killing the ranks.
_SECONDS_FOR_RANK_0, _SECONDS_TO_SAVE, _LAUNCHER_POLL_SECONDS = 10, 25, 0.5
# `TemporaryDirectory` and Rasa mean to remove their folders. A component may mean to keep its own.
_REMOVE_THEIR_FOLDERS = ("tempfile", "rasa")


def describe(error: BaseException) -> str:
    if isinstance(error, HvdRasaError):
        return str(error)
    cause: BaseException | None = error
    while cause:
        if os.strerror(errno.ENOSPC) in str(cause):  # TensorFlow has its own type for it.
            return f"the disk is full: {str(cause).splitlines()[0]}"
        cause = cause.__cause__
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    return "\n" + "".join(lines).rstrip()


class FailureWatch:
    def __init__(self, control: Control) -> None:
        self.before_exit: list[Callable[[], object]] = []
        self._control, self._exiting = control, threading.Lock()
        control.on("exit", self._exit)

    def fail(self, message: str | None, status: int = 1, kind: str = notices.ERROR) -> NoReturn:
        """Ends the job. `message` is None if the cause has been shown already."""
        if rank := self._control.rank:
            message = message and f"on rank {rank}: {message}"
            self._control.send(0, "exit", message, status, kind)
            time.sleep(_SECONDS_FOR_RANK_0)  # It answers long before this, unless it is stuck.
        self._exit(message, status, kind)

    def fail_alone(self, message: str, delay: float) -> NoReturn:
        """Exits without waiting for rank 0, which may be gone. The launcher ends the others."""
        self._exit(message, 1, notices.LOST, delay)

    def _exit(self, message: str | None, status: int, kind: str, delay: float = 0) -> NoReturn:
        self._exiting.acquire()  # Never released: a second failure waits here for the end.
        with contextlib.suppress(OSError):  # Whatever read this rank's output may have gone.
            # `hvd-rasa run` tells of a lost rank or a stop itself, with what it does about that.
            is_heard = notices.send(notices.Notice(kind, message or ""))
            if message and (kind == notices.ERROR or not is_heard):
                logger.error(message)
        for step in (sys.stdout.flush, *self.before_exit):
            with contextlib.suppress(Exception):
                step()
        time.sleep(delay)
        if self._control.rank == 0 and self._control.peers:
            for rank in self._control.peers:
                self._control.send(rank, "exit", None, status, kind)
            # The launcher kills all ranks at the first exit, so let the others tidy up.
            time.sleep(6 * POLL_SECONDS)
        os._exit(status)


class Stopper:
    def __init__(
        self, control: Control, failures: FailureWatch, launchers: Sequence[psutil.Process]
    ) -> None:
        self.signal = 0
        self._control, self._failures, self._launchers = control, failures, launchers
        self._cause = self._advice = ""
        self._unsaved, self._deadline = False, 0.0
        self._saved_ranks: set[int] = set()
        control.on("stop", self._note)
        control.on("saved", self._saved_ranks.add)
        control.every(_LAUNCHER_POLL_SECONDS, self._look_for_launchers)
        control.every(0, self._end_once_saved)
        os.register_at_fork(after_in_child=self._forget_signals)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Enter this on all ranks. Off the main thread, Python cannot catch the signals."""
        self.advise("the same command again")
        self._control.start()
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._catch) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def advise(self, command: str) -> None:
        """Sets what a stop's message tells the user to run."""
        self._advice = f" Run {command} to go on from the last snapshot."

    @contextlib.contextmanager
    def with_unsaved_work(self) -> Iterator[None]:
        """Within this block, a stop waits for this rank to notice `signal` and call `saved`."""
        self._unsaved = True
        try:
            yield
        finally:
            self._unsaved = False

    def saved(self) -> NoReturn:
        self._unsaved = False
        while True:
            time.sleep(1)

    def _note(self, cause: str, number: int) -> None:
        if not self.signal:
            self._cause, self.signal = cause, number

    def _catch(self, number: int, frame: object) -> None:
        self._note(f"stopped by {signal.Signals(number).name}", number)

    def _forget_signals(self) -> None:
        """Restores the defaults in a forked child, since a pool ends its workers with SIGTERM."""
        for number in _SIGNALS:
            if signal.getsignal(number) == self._catch:
                signal.signal(number, signal.SIG_DFL)

    def _look_for_launchers(self) -> None:
        if any(map(has_ended, self._launchers)):
            self._note("stopped, since the launcher has gone", signal.SIGTERM)

    def _end_once_saved(self) -> None:
        control, now = self._control, time.monotonic()
        if not self.signal:
            return
        if not self._deadline:
            self._deadline = now + _SECONDS_TO_SAVE
            for rank in control.peers:
                control.send(rank, "stop", self._cause, self.signal)
        if control.rank:
            if not (self._unsaved or self._saved_ranks):
                self._saved_ranks.add(control.rank)
                control.send(0, "saved", control.rank)
        elif now > self._deadline or not (self._unsaved or set(control.peers) - self._saved_ranks):
            self._failures.fail(f"{self._cause}.{self._advice}", 128 + self.signal, notices.STOPPED)


@contextlib.contextmanager
def exit_is_failure(culprit: str) -> Iterator[None]:
    """Makes `sys.exit` in a user's code an error, since the other ranks would be left waiting."""
    try:
        yield
    except SystemExit as stop:
        argument = repr(stop.args[0]) if stop.args and stop.args[0] is not None else ""
        raise HvdRasaError(f"{culprit} called sys.exit({argument}).") from None


@contextlib.contextmanager
def ending_job_on_failure(
    watch: FailureWatch, readable: Callable[[BaseException], str] = describe
) -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.code, int) and stop.code:
            watch.fail(None, stop.code)
        elif stop.code:
            watch.fail(str(stop.code))
    except KeyboardInterrupt:
        watch.fail("interrupted", 130)
    except BaseException as error:
        watch.fail(readable(error), kind=kind_of(error))


def kind_of(error: BaseException) -> str:
    """MPI raises an error when it has lost its link to another rank."""
    return notices.LOST if type(error).__module__.startswith("mpi4py") else notices.ERROR


def use_scratch_folder(failures: FailureWatch) -> None:
    """Has the job's own temporary files removed, since a failure exits without running `with`
    blocks. Call it on the main thread."""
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
