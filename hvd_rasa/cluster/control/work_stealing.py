"""Lets a rank that would otherwise wait take work that no other rank has begun.

Rank 0 knows what is taken. Who does a piece thus varies between runs, so its result must not.
"""

from __future__ import annotations

import time
import uuid
from dataclasses import dataclass, field
from typing import Callable, Generic, Hashable, Iterator, Optional, Sequence, TypeVar

from hvd_rasa.cluster.collectives.group import pause, wait_for
from hvd_rasa.cluster.control.messages import Tag
from hvd_rasa.cluster.control.remote_calls import order, rank0_server
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")
# Runs on another rank, and returns the function for one item, or None if that rank cannot help.
Helper = Callable[[], Optional[Callable[[Item], Result]]]


@dataclass
class _Map(Generic[Item, Result]):
    helper: Helper[Item, Result]
    items: Sequence[Item]
    results: dict[int, Result] = field(default_factory=dict)


# These are globals because other ranks reach them on rank 0, through its server.
_takers: dict[Hashable, object] = {}
_maps: dict[str, _Map] = {}


def start() -> None:
    """Rank 0 must call this before another rank can claim anything."""
    rank0_server()


def claims(queue: str, keys: Sequence[Key]) -> Iterator[Key]:
    """Yields those of `keys` that no rank has yet claimed in `queue`, each only when asked."""
    while (key := rank0_server().call(_claim_first, queue, keys)) is not None:
        yield key


def map_with_help(
    function: Callable[[Item], Result], helper: Helper[Item, Result], items: Sequence[Item]
) -> list[Result]:
    """For rank 0. Ranks that are in `help_until_all_wait`, or come to it, take some `items`."""
    queue, control = uuid.uuid4().hex, current_job().control
    work = _maps[queue] = _Map(helper, items)
    sent = [control.comm.isend(queue, rank, Tag.HELP) for rank in control.peers]
    for index in claims(queue, range(len(items))):
        work.results[index] = function(items[index])
    with stopwatch.phase("waiting"):
        since = time.perf_counter()
        while len(work.results) < len(items):
            pause(since)
        wait_for(sent)
    del _maps[queue]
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
    return next((key for key in keys if _takers.setdefault((queue, key), me) is me), None)


def _unfinished(queue: str) -> _Map | None:
    work = _maps.get(queue)
    return work and _Map(work.helper, work.items)


def _deliver(queue: str, index: int, result: object) -> None:
    _maps[queue].results[index] = result
