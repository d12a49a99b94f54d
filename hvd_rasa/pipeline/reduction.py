"""Adds up the gradients of variables that several ranks hold: replicas, and tied weights."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.group import Group
from hvd_rasa.cluster.ranks import world
from hvd_rasa.pipeline.grid import split


class Holders:
    """Variables are known by names, which are the same on all ranks."""

    def __init__(self, names: Sequence[str]) -> None:
        """A collective."""
        rank, ranks_of = world().rank, {}  # type: ignore[var-annotated]
        for other, theirs in enumerate(world().allgather("comparing stages", list(names))):
            for name in theirs:
                ranks_of[name] = (*ranks_of.get(name, ()), other)
        self.first_holder: dict[str, int] = {name: ranks[0] for name, ranks in ranks_of.items()}
        self.owned = [self.first_holder[name] == rank for name in names]
        groups = {ranks: split(int(rank in ranks)) for ranks in sorted(set(ranks_of.values()))}
        places = {name: place for place, name in enumerate(names)}
        # In one order on all ranks, so that none waits for another that waits elsewhere.
        self._shared: list[tuple[int, Group]] = [
            (places[name], groups[ranks])
            for name, ranks in ranks_of.items()
            if len(ranks) > 1 and rank in ranks
        ]

    def align(self, variables: Sequence[tf.Variable]) -> None:
        """Gives each variable the value that its first holder has."""
        for place, group in self._shared:
            variables[place].assign(group.broadcast(variables[place].numpy()))

    def add_up(self, sums: Sequence[tf.Variable], used: list[bool]) -> None:
        """A variable counts as `used` if any holder has a gradient for it."""
        for place, group in self._shared:
            mine = np.append(sums[place].numpy(), np.array(used[place], sums[place].dtype.name))
            total = np.empty_like(mine)
            group.comm.Allreduce(mine, total)
            sums[place].assign(total[:-1].reshape(sums[place].shape))
            used[place] = bool(total[-1])

    def norm(self, squares: Sequence[float]) -> float:
        """Over all stages, from the sum of squares of each of this rank's tensors."""
        mine = sum(float(square) for square, owned in zip(squares, self.owned) if owned)
        return math.sqrt(sum(world().allgather("adding up a norm", mine)))
