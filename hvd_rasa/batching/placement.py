"""Decides how many ranks train each of several independent models, and which."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Hashable, Mapping, NamedTuple, Sequence

# Estimates are rough, so more ranks must clearly help a model. And a split never leaves a rank
# idle, so training side by side must clearly win too.
_WORTHWHILE = 0.9


@dataclass(frozen=True)
class Model:
    # Estimated, for each number of ranks that it may have. They come from sizes and never from a
    # clock, so that runs repeat.
    seconds: Mapping[int, float]
    owner: int
    movable: bool  # If not, its owner must be among its ranks.
    seats: Sequence[int]  # The ranks that may train it.

    @property
    def widths(self) -> list[int]:
        """The numbers of ranks that make it faster than any fewer do, in ascending order."""
        best = min(self.seconds.values())
        widest = min(width for width, x in self.seconds.items() if x * _WORTHWHILE <= best)
        widths: list[int] = []
        for width in sorted(x for x in self.seconds if x <= widest):
            if not widths or self.seconds[width] < self.seconds[widths[-1]]:
                widths.append(width)
        return widths


class Turn(NamedTuple):
    model: int
    team: tuple[int, ...]


def seats_of(hardware: Sequence[Hashable], room: Sequence[int]) -> list[int]:
    """The first ranks on each piece of `hardware`, as many as it has `room` for. Both are by
    rank."""
    taken: Counter[Hashable] = Counter()
    seats = []
    for rank, piece in enumerate(hardware):
        taken[piece] += 1
        seats += [rank] * (taken[piece] <= room[rank])
    return seats


def place(models: Sequence[Model]) -> list[Turn]:
    """Each rank takes its turns in this order, so no two teams can wait for each other.

    Starting from one rank each, the slowest model is widened until none can be, and the widths with
    the shortest schedule are kept.
    """
    choices = [model.widths for model in models]
    best = _schedule(models, [widths[-1] for widths in choices])
    shortest = seconds_of(models, best) * _WORTHWHILE
    while len(models) > 1:
        turns = _schedule(models, [widths[0] for widths in choices])
        if (seconds := seconds_of(models, turns)) < shortest:
            shortest, best = seconds, turns
        narrow = [index for index, widths in enumerate(choices) if widths[1:]]
        if not narrow:
            break
        choices[max(narrow, key=lambda index: models[index].seconds[choices[index][0]])].pop(0)
    return best


def seconds_of(models: Sequence[Model], turns: Sequence[Turn]) -> float:
    """Returns the estimated time until the last rank is done."""
    return max(free_at(models, turns).values())


def free_at(models: Sequence[Model], turns: Sequence[Turn]) -> dict[int, float]:
    """Returns the estimated time at which each rank is done."""
    ends: dict[int, float] = {}
    for model, team in turns:
        end = max(ends.get(rank, 0) for rank in team) + models[model].seconds[len(team)]
        ends.update(dict.fromkeys(team, end))
    return ends


def _schedule(models: Sequence[Model], widths: Sequence[int]) -> list[Turn]:
    """List scheduling. Models that any one rank can train come last, to fill the gaps."""
    turns: list[Turn] = []
    for index in sorted(
        range(len(models)),
        key=lambda x: (-widths[x], models[x].movable, -models[x].seconds[widths[x]]),
    ):
        model, ends = models[index], free_at(models, turns)
        # On its owner, a model's weights need not travel.
        ranked = sorted(model.seats, key=lambda x: (ends.get(x, 0), x != model.owner))
        team = ranked[: widths[index]]
        if model.owner not in team and not model.movable:
            team[-1] = model.owner
        turns.append(Turn(index, tuple(sorted(team))))
    return turns
