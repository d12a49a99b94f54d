"""Calls between ranks, and the work stealing that is made of them.

Rank 0 runs the user's command, and the others sleep until it gives them a function to run. Any rank
can have rank 0 run one, while its main thread does something else. So a rank that would otherwise
wait can claim work that no other has begun. Who does a piece varies, and its result must not.
"""

from __future__ import annotations

import functools
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Callable, Generic, Hashable, Iterator, Optional, Sequence, TypeVar

import cloudpickle

from hvd_rasa.cluster.collectives.group import Group, pause, wait_for
from hvd_rasa.cluster.control.deadlock import activity
from hvd_rasa.cluster.control.failure import describe, exit_is_failure
from hvd_rasa.cluster.control.messages import Tag
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")
# Runs on another rank, and returns the function for one item, or None if that rank cannot help.
Helper = Callable[[], Optional[Callable[[Item], Result]]]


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
        self.takers: dict[Hashable, object] = {}  # Of each piece of work that has been claimed.
        self.maps: dict[str, _Map] = {}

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


@dataclass
class _Map(Generic[Item, Result]):
    helper: Helper[Item, Result]
    items: Sequence[Item]
    results: dict[int, Result] = field(default_factory=dict)


def claims(queue: str, keys: Sequence[Key]) -> Iterator[Key]:
    """Yields those of `keys` that no rank has yet claimed in `queue`, each only when asked."""
    while (key := rank0_server().call(_claim_first, queue, keys)) is not None:
        yield key


def map_with_help(
    function: Callable[[Item], Result], helper: Helper[Item, Result], items: Sequence[Item]
) -> list[Result]:
    """For rank 0. Ranks that are in `help_until_all_wait`, or come to it, take some `items`."""
    queue, control = uuid.uuid4().hex, current_job().control
    work = rank0_server().maps[queue] = _Map(helper, items)
    sent = [control.comm.isend(queue, rank, Tag.HELP) for rank in control.peers]
    for index in claims(queue, range(len(items))):
        work.results[index] = function(items[index])
    with stopwatch.phase("waiting"):
        since = time.perf_counter()
        while len(work.results) < len(items):
            pause(since)
        wait_for(sent)
    del rank0_server().maps[queue]
    return [work.results[index] for index in range(len(items))]


def map_on_free_cores(
    function: Callable[[Item], Result], helper: Helper[Item, Result], items: Sequence[Item]
) -> list[Result]:
    """`map_with_help`, while the other ranks wait for an order."""
    order(lambda: help_until_all_wait(has_a_core()))
    results = map_with_help(function, helper, items)
    with stopwatch.phase("waiting"):
        help_until_all_wait()
    return results


def has_a_core() -> bool:
    """A node may have more ranks than cores."""
    return current_job().node.rank < current_job().device.node_cores


def help_until_all_wait(helps: bool = True) -> None:
    """A barrier of the whole job, in which ranks work for `map_with_help`."""
    comm = current_job().control.comm
    barrier, since = comm.Ibarrier(), time.perf_counter()
    while (asked := comm.Iprobe(0, Tag.HELP)) or not barrier.Test():
        if asked and (queue := comm.recv(source=0, tag=Tag.HELP)) and helps:
            with stopwatch.phase("preparation"):
                _help(queue)
            since = time.perf_counter()
        pause(since)


def _help(queue: str) -> None:
    work = rank0_server().call(_unfinished, queue)
    if work and (function := work.helper()):
        for index in claims(queue, range(len(work.items))):
            rank0_server().call(_deliver, queue, index, function(work.items[index]))


def _claim_first(queue: str, keys: Sequence[Key]) -> Key | None:
    me = object()  # Rank 0 claims from two threads, and `setdefault` is atomic.
    takers = rank0_server().takers
    return next((key for key in keys if takers.setdefault((queue, key), me) is me), None)


def _unfinished(queue: str) -> _Map | None:
    work = rank0_server().maps.get(queue)
    return work and _Map(work.helper, work.items)


def _deliver(queue: str, index: int, result: object) -> None:
    rank0_server().maps[queue].results[index] = result
