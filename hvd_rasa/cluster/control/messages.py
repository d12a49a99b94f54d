"""One thread on each rank that hears from the others, while the main thread is deep in its work.

Failures, stops, stalls and calls to rank 0 all go through it, on one communicator.
"""

from __future__ import annotations

import atexit
import enum
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from mpi4py import MPI

POLL_SECONDS = 0.05


class Tag(enum.IntEnum):
    MESSAGE = 0  # For this thread.
    HEARTBEAT = 1
    CALL = 2  # The arguments and the result of a call to rank 0, which may be large.
    HELP = 3  # For a main thread that waits, and could work.


@dataclass
class _Check:
    function: Callable[[], object]
    interval: float
    last: float


class Control:
    """Handlers and checks run on its thread, so they must return quickly or end the process."""

    def __init__(self, comm: MPI.Comm | None = None) -> None:
        """`comm` is a communicator of all ranks that nothing else uses, or None for one rank."""
        self.comm: MPI.Comm = comm
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        # Rank 0 talks with all, and the others only with rank 0.
        self.peers = [0] if self.rank else list(range(1, self.size))
        self._handlers: dict[str, Callable[..., object]] = {}
        self._checks: list[_Check] = []
        self._sending: list[MPI.Request] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def on(self, subject: str, handler: Callable[..., object]) -> None:
        self._handlers[subject] = handler

    def every(self, seconds: float, check: Callable[[], object]) -> None:
        self._checks.append(_Check(check, seconds, time.monotonic()))

    def send(self, to: int, subject: str, *arguments: object) -> None:
        """Has rank `to` call its handler. It does not wait, since that rank may be gone."""
        self._sending.append(self.comm.isend((subject, arguments), to, Tag.MESSAGE))

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
            atexit.register(self._stop)  # Before MPI is finalised.

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        mail: list[tuple[str, Any]] = []
        while not self._stopped.wait(POLL_SECONDS):
            while self._sending and self._sending[0].Test():
                self._sending.pop(0)
            while self.comm and (message := self.comm.improbe(tag=Tag.MESSAGE)):
                mail.append(message.recv())
            # The sender may be ahead of this rank, so a message waits until it has a handler.
            for subject, arguments in [x for x in mail if x[0] in self._handlers]:
                mail.remove((subject, arguments))
                self._handlers[subject](*arguments)
            for check in self._checks:
                if time.monotonic() - check.last >= check.interval:
                    check.last = time.monotonic()
                    check.function()
