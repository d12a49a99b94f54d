"""Finds ranks that are alive but wait for each other, and says where each one waits.

Long work on one rank is not a fault, however long the others wait for it. So the job ends only
when every rank has been stuck in a single wait for the whole timeout.

Ranks that are out of step inside Horovod are found sooner. Comparing labels before each of its
calls would take a step to the host. So a rank only counts the collectives that span the whole job,
and notes the label of the one that it is in. Rank 0 compares these turns when a rank stays in one.
"""

from __future__ import annotations

import contextlib
import enum
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from types import FrameType
from typing import Callable, Hashable, Iterator, NamedTuple, Sequence

import hvd_rasa

# A call into C has no Python frame, so a wait that has no label is known only by its line. A socket
# has `recv` too, and a rank that waits on one is slow and not deadlocked.
_UNLABELLED_WAIT = re.compile(
    r"(comm|mpi|hvd|world|_objects)[\w.]*\.(barrier|bcast|broadcast\w*|s?send|recv|sendrecv|probe"
    r"|(all)?(gather|reduce)(v|_object)?|scatterv?|alltoallv?|waitall)\(",
    re.IGNORECASE,
)
_OWN_FOLDER = os.path.dirname(hvd_rasa.__file__)
_CLUSTER_FOLDER = os.path.join(_OWN_FOLDER, "cluster")
_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "scripts"))
_LONGEST_GAP = 1.0  # A wait that has not polled for this many seconds has ended.
_IDLE_CPU = 0.2  # A process that uses less than this fraction of a core is asleep.
_ROUNDS_TO_BE_SURE = 3  # The message that a rank has moved on may arrive a round late.


class Condition(enum.Enum):
    WAITING = "waits in one of our collectives"
    BLOCKED = "stands still in what looks like the user's own MPI or Horovod call"
    ASLEEP = "stands still elsewhere, and uses no CPU"


class Stall(NamedTuple):
    state: Condition
    place: str


class Activity:
    """Tracks what this rank's main thread is doing, for the control thread to inspect."""

    def __init__(self) -> None:
        # Horovod's waits do not poll. Each function gives the number of a call in progress, or 0.
        self.unpolled: list[Callable[[], int]] = []
        self._wait = (0.0, 0.0, "")
        self._serving = False
        self._seen: Hashable = None
        self._since = self._cpu_since = 0.0
        self._stall: Stall | None = None

    def note_wait(self, since: float, doing: str) -> None:
        self._wait = (since, time.perf_counter(), doing)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Marks this rank as busy while a background thread works for another rank."""
        self._serving = True
        try:
            yield
        finally:
            self._serving = False

    def stall(self, timeout: float) -> Stall | None:
        """Returns the stall if nothing has moved for `timeout` seconds. Call it periodically."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        since, polled, doing = self._wait
        now, cpu = time.perf_counter(), _cpu_wanted()
        wait = since
        if now - polled >= _LONGEST_GAP:
            wait = max((ask() for ask in self.unpolled), default=0)
        position = (frame.f_code, frame.f_lasti, id(frame)) if frame else None
        seen = wait or (position, since)
        if seen != self._seen or self._serving:
            self._seen, self._since, self._cpu_since, self._stall = seen, now, cpu, None
        # A stall keeps its first description, or it would pass for a new one: a polling loop is
        # seen on several lines, and a share of the CPU may waver round the threshold.
        if self._stall or frame is None or now - self._since < timeout:
            return self._stall
        if wait:
            task = f"{doing}, " if doing and wait == since else ""
            self._stall = Stall(Condition.WAITING, task + _place(frame))
        elif _is_blocking_call(frame):
            self._stall = Stall(Condition.BLOCKED, _place(frame))
        elif cpu - self._cpu_since < _IDLE_CPU * (now - self._since):
            self._stall = Stall(Condition.ASLEEP, _place(frame))
        return self._stall


activity = Activity()


class Standstill:
    """Holds the latest stall of each rank, and says when they are worth reporting."""

    def __init__(self, ranks: int) -> None:
        self._stalls: list[Stall | None] = [None] * ranks
        self._rounds = 0
        self._has_new_cause = False

    def note(self, rank: int, stall: Stall | None) -> bool:
        """Returns whether this is a change."""
        if stall == self._stalls[rank]:
            return False
        self._stalls[rank], self._rounds = stall, 0
        # A wait seems to end and begin again if its rank is kept off the CPU for a moment.
        self._has_new_cause |= stall is not None and stall.state is not Condition.WAITING
        return True

    def end_round(self) -> list[Stall]:
        """Returns every rank's stall, once for each standstill of the job, and else nothing."""
        stalls = [stall for stall in self._stalls if stall]
        self._rounds = self._rounds + 1 if len(stalls) == len(self._stalls) else 0
        if self._rounds != _ROUNDS_TO_BE_SURE:
            return []
        is_news, self._has_new_cause = self._has_new_cause, False
        return stalls if is_news or is_deadlock(stalls) else []


def is_deadlock(stalls: Sequence[Stall]) -> bool:
    """One rank must be WAITING, as BLOCKED may be a busy loop, and none ASLEEP, as it may wake."""
    states = {stall.state for stall in stalls}
    return Condition.WAITING in states and Condition.ASLEEP not in states


def describe_stalls(stalls: Sequence[Stall]) -> str:
    ranks_at: dict[str, list[str]] = {}
    for rank, stall in enumerate(stalls):
        ranks_at.setdefault(stall.place, []).append(str(rank))
    return "".join(f"\n  rank {', '.join(ranks)}: {place}" for place, ranks in ranks_at.items())


def _cpu_wanted() -> float:
    """Returns the CPU seconds used, and those for which the main thread has queued for a core."""
    try:
        with open("/proc/self/schedstat") as file:
            queued = int(file.read().split()[1]) / 1e9
    except OSError:
        queued = 0
    return time.process_time() + queued


def _is_blocking_call(frame: FrameType) -> bool:
    path, line = frame.f_code.co_filename, traceback.extract_stack(frame, 1)[0].line
    return f"{os.sep}horovod{os.sep}" in path or bool(_UNLABELLED_WAIT.search(line or ""))


def _place(frame: FrameType) -> str:
    """Describes the innermost line of the user's code, or else of ours outside `cluster`."""
    stack = traceback.extract_stack(frame)
    foreign = (*_INSTALLED, _OWN_FOLDER, "<frozen")
    users = [line for line in stack if not line.filename.startswith(foreign)]
    outer = [line for line in stack if not line.filename.startswith(_CLUSTER_FOLDER)]
    ours = [line for line in outer if line.filename.startswith(_OWN_FOLDER)]
    line = (users or ours or stack)[-1]
    return f"in {line.name} ({line.filename}:{line.lineno})"


class Wait(NamedTuple):
    number: int
    doing: str
    in_horovod: bool


class Turns:
    def __init__(self) -> None:
        # Gives the number of Horovod's calls that have begun, and the label of one in progress.
        self.horovod: Callable[[], tuple[int, str | None]] = lambda: (0, None)
        self._barriers: tuple[int, str | None] = (0, None)
        self._seen: Wait | None = None

    def enter_barrier(self, doing: str) -> None:
        self._barriers = (self._barriers[0] + 1, doing)

    def leave_barrier(self) -> None:
        self._barriers = (self._barriers[0], None)

    def lasting(self) -> Wait | None:
        """Returns the current turn if the last call saw it too, so that no reading is torn."""
        (barriers, barrier), (calls, call) = self._barriers, self.horovod()
        doing = barrier or call
        turn = Wait(barriers + calls, doing, not barrier) if doing else None
        before, self._seen = self._seen, turn
        return turn if turn == before else None


turns = Turns()


def find_mismatch(by_rank: Sequence[Wait | None]) -> dict[int, str] | None:
    """Returns the labels of two ranks that differ at the same turn. Barriers compare their own."""
    known = [(rank, turn) for rank, turn in enumerate(by_rank) if turn]
    for rank, turn in known:
        for other, theirs in known if turn.in_horovod else ():
            if theirs.number == turn.number and theirs.doing != turn.doing:
                return {rank: turn.doing, other: theirs.doing}
    return None
