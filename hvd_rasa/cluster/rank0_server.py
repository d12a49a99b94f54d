"""Lets any rank have rank 0 run a function, while rank 0's main thread does something else."""

from __future__ import annotations

import functools
import threading
from typing import Callable, TypeVar

from hvd_rasa.cluster.control import Tag
from hvd_rasa.cluster.deadlock import activity
from hvd_rasa.cluster.failure import describe
from hvd_rasa.cluster.group import Group
from hvd_rasa.cluster.job import current_job

T = TypeVar("T")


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
