"""Calls between ranks. Rank 0 runs the user's command, and the others sleep until it gives them a
function to run. Any rank can have rank 0 run one, while its main thread does something else.
"""

from __future__ import annotations

import functools
import threading
from typing import Callable, TypeVar

import cloudpickle

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.control.deadlock import activity
from hvd_rasa.cluster.control.failure import describe, exit_is_failure
from hvd_rasa.cluster.control.messages import Tag
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch

T = TypeVar("T")


def order(work: Callable[[], object] | None) -> None:
    """Starts `work` on every other rank. None dismisses them."""
    if current_job().world.size > 1:
        with stopwatch.phase("waiting"):
            current_job().world.broadcast(cloudpickle.dumps(work))


def serve_calls() -> None:
    while True:
        with stopwatch.phase("waiting"):
            pickled = current_job().world.broadcast(None)
        work = cloudpickle.loads(pickled)
        if work is None:
            return
        with exit_is_failure("A component"):
            work()


def run_everywhere(work: Callable[[], T]) -> list[T]:
    """Runs `work` on every rank, this one too, and returns what each of them returned."""
    order(lambda: _answer(work))
    mine = work()
    with stopwatch.phase("waiting"):
        return [mine, *map(cloudpickle.loads, current_job().world.gather(None)[1:])]


def _answer(work: Callable[[], object]) -> None:
    answer = cloudpickle.dumps(work())
    with stopwatch.phase("waiting"):
        current_job().world.gather(answer)


class Rank0Server:
    def __init__(self) -> None:
        self._control, self._serving = current_job().control, threading.Lock()
        self._channel = Group(self._control.comm, Tag.CALL)
        self._control.on("call", self._start_serving)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        if self._control.rank == 0:
            return function(*arguments)
        self._control.send(0, "call", self._control.rank)
        self._channel.send((function, arguments), 0)
        return self._channel.receive(0)

    def _start_serving(self, rank: int) -> None:
        """A call may take long, and the control thread must go on listening."""
        threading.Thread(target=self._serve, args=[rank]).start()

    def _serve(self, rank: int) -> None:
        with self._serving, activity.serving():
            try:
                function, arguments = self._channel.receive(rank)
                self._channel.send(function(*arguments), rank)
            except Exception as error:
                current_job().failures.fail(describe(error))


@functools.lru_cache(maxsize=None)
def rank0_server() -> Rank0Server:
    """Rank 0 serves once it has called this."""
    return Rank0Server()
