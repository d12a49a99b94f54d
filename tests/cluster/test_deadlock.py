import io
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from hvd_rasa.cluster.control import deadlock
from hvd_rasa.cluster.control.deadlock import (
    Activity,
    Condition,
    Stall,
    Standstill,
    _is_blocking_call,
)

TIMEOUT = 10
WAITING, BLOCKED, ASLEEP = (Stall(state, state.name) for state in Condition)


class Receiver:
    def recv(self):
        return _is_blocking_call(sys._getframe(1))


def test_a_wait_on_a_socket_is_not_taken_for_an_mpi_call():
    comm = connection = Receiver()
    on_a_communicator = comm.recv()
    on_a_socket = connection.recv()
    assert on_a_communicator and not on_a_socket


class Watched:
    """A rank whose clocks and main thread move only when the test moves them."""

    def __init__(self, monkeypatch):
        self.activity, self.now, self.cpu, self.lines = Activity(), 100.0, 0.0, self._main()
        next(self.lines)
        frames = {threading.main_thread().ident: self.lines.gi_frame}
        monkeypatch.setattr(deadlock, "sys", SimpleNamespace(_current_frames=lambda: frames))
        monkeypatch.setattr(deadlock, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(deadlock, "_cpu_wanted", lambda: self.cpu)

    def _main(self):
        while True:
            yield
            yield

    def second(self, cpu=0.0, moves=False, waiting_since=None):
        self.now, self.cpu = self.now + 1, self.cpu + cpu
        if moves:
            next(self.lines)
        if waiting_since:
            self.activity.note_wait(waiting_since, "exiting")
        return self.activity.stall(TIMEOUT)


@pytest.fixture
def rank(monkeypatch):
    return Watched(monkeypatch)


def test_a_wait_that_is_seen_on_several_lines_is_one_stall(rank):
    seen = [rank.second(moves=True, waiting_since=100) for _ in range(3 * TIMEOUT)]
    (stall,) = set(seen[TIMEOUT:])
    assert not any(seen[:TIMEOUT]) and stall.state is Condition.WAITING
    assert rank.second(waiting_since=rank.now) is None


def test_a_share_of_the_cpu_that_wavers_round_the_threshold_is_one_stall(rank):
    shares = [0.19] * (TIMEOUT + 1) + [0.4, 0.0] * TIMEOUT
    (stall,) = set([rank.second(cpu=share) for share in shares][TIMEOUT:])
    assert stall.state is Condition.ASLEEP
    assert rank.second(moves=True) is None


@pytest.mark.parametrize("work", [{"cpu": 0.25}, {"moves": True}], ids=str)
def test_a_rank_that_computes_or_moves_has_no_stall(rank, work):
    assert not any(rank.second(**work) for _ in range(3 * TIMEOUT))


def test_queueing_for_a_core_counts_as_work(monkeypatch):
    monkeypatch.setattr(deadlock, "open", lambda _: io.StringIO(f"1 {10**15} 2"), raising=False)
    assert deadlock._cpu_wanted() - time.process_time() == pytest.approx(1e6, abs=1)


def reports(*stages):
    """Each stage gives every rank's stall, and lasts many rounds."""
    standstill, found = Standstill(len(stages[0])), []
    for stalls in stages:
        for _ in range(10):
            for number, stall in enumerate(stalls):
                standstill.note(number, stall)
            found.append(tuple(standstill.end_round()))
    return list(filter(None, found))


def test_a_sleeper_is_reported_once_however_often_the_others_begin_to_wait():
    still = (WAITING, ASLEEP)
    assert reports((None, ASLEEP), (WAITING, None)) == []
    assert reports(still, (None, ASLEEP), still) == [still]
    assert reports(still, (WAITING, None), still) == [still, still]


def test_a_deadlock_is_reported_after_a_warning_too():
    stages = [(BLOCKED, ASLEEP), (BLOCKED, WAITING), (WAITING, WAITING)]
    assert reports(*stages) == stages
