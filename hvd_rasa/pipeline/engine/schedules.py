"""How a pipeline cuts a batch, and in which order a stage takes its micro-batches."""

from __future__ import annotations

import itertools
from typing import Callable, NamedTuple, Sequence

FORWARD, BACKWARD = "forward", "backward"
# A schedule with turns of this kind leaves the weights' gradients out of its backward passes.
WEIGHTS = "weights"


class Pass(NamedTuple):
    kind: str
    part: int


def gpipe(stage: int, stages: int, parts: int) -> list[Pass]:
    """GPipe's schedule: all forward passes, and then all backward passes."""
    return _staggered(parts, {FORWARD: 0, BACKWARD: parts})


def one_forward_one_backward(stage: int, stages: int, parts: int) -> list[Pass]:
    """1F1B: as quick as GPipe, but a stage holds no more micro-batches than stages are left."""
    return _staggered(parts, {FORWARD: 0, BACKWARD: stages - stage - 1})


def zero_bubble(stage: int, stages: int, parts: int) -> list[Pass]:
    """Fills 1F1B's idle time with forward passes at the start, and weights' gradients at the end.

    No stage waits for the first one's backward pass, so that stays whole.
    """
    lags = {FORWARD: 0, BACKWARD: 2 * (stages - stage - 1)}
    return _staggered(parts, {**lags, WEIGHTS: 2 * (stages - 1)} if stage else lags)


def _staggered(parts: int, lags: dict[str, int]) -> list[Pass]:
    """The kinds take turns, and each is so many micro-batches behind."""
    rounds = range(parts + max(lags.values()))
    turns = (Pass(kind, number - lag) for number in rounds for kind, lag in lags.items())
    return [turn for turn in turns if 0 <= turn.part < parts]


Schedule = Callable[[int, int, int], Sequence[Pass]]
SCHEDULES: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "zero-bubble": zero_bubble,
}


def most_held(turns: Sequence[Pass], since: str = FORWARD) -> int:
    """How many micro-batches are at once between their turn of this kind and their last."""
    last = turns[-1].kind
    held = itertools.accumulate((turn.kind == since) - (turn.kind == last) for turn in turns)
    return max(1, *held)


def micro_batches(rows: int, replica: int, replicas: int, most: int) -> list[slice]:
    """The rows of a replica's micro-batches. Their sizes differ by one at most, and none is 0."""
    first, last = (rows * number // replicas for number in (replica, replica + 1))
    count = min(most, last - first)
    cuts = [first + (last - first) * number // max(count, 1) for number in range(count + 1)]
    return list(map(slice, cuts, cuts[1:]))
