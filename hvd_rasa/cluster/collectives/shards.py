"""Reduce-scatters and allgathers matrices in the host's memory, whose rows the ranks divide."""

from __future__ import annotations

from typing import TYPE_CHECKING, Hashable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.group import wait_for
from hvd_rasa.cluster.collectives.lockstep import Lockstep
from hvd_rasa.cluster.report import stopwatch

if TYPE_CHECKING:
    from mpi4py import MPI

_SHARD_TAG = 1  # The tag of point-to-point messages.
_BFLOAT16 = tf.bfloat16.as_numpy_dtype


class Sharded(NamedTuple):
    """A matrix whose rows are divided: rank r owns rows `bounds[r]` to `bounds[r + 1]`."""

    rows: np.ndarray
    bounds: np.ndarray

    def shards(self) -> list[np.ndarray]:
        bounds = self.bounds.tolist()
        return [self.rows[start:stop] for start, stop in zip(bounds, bounds[1:])]


class Hop(NamedTuple):
    sender: int
    receiver: int
    shard: int  # The rank that owns it.


def hops_of(rank: int, nodes: Sequence[Hashable]) -> list[list[Hop]]:
    """The hops of `rank` within its node, and then those between nodes. `nodes` is by rank.

    In a reduce-scatter, a node's ranks first add up a shard on one of them, its relay, so that each
    node sends it only once. An allgather takes the same hops backwards.
    """
    members: dict[Hashable, list[int]] = {}
    for each, node in enumerate(nodes):
        members.setdefault(node, []).append(each)

    def relay(node: Hashable, shard: int) -> int:
        return members[node][members[nodes[shard]].index(shard) % len(members[node])]

    shards, here = range(len(nodes)), nodes[rank]
    within = [Hop(each, relay(here, shard), shard) for each in members[here] for shard in shards]
    between = [Hop(relay(node, shard), shard, shard) for node in members for shard in shards]
    return [
        [hop for hop in stage if hop.sender != hop.receiver and rank in hop[:2]]
        for stage in (within, between)
    ]


class ShardExchange:
    def __init__(self, ranks: Lockstep, nodes: Sequence[Hashable], in_bfloat16: bool) -> None:
        """`nodes` names each rank's node. Only gradients are ever sent `in_bfloat16`."""
        self._ranks, self._in_bfloat16 = ranks, in_bfloat16
        self._within, self._between = hops_of(ranks.rank, nodes)

    def reduce_scatter(self, doing: str, matrices: Sequence[Sharded]) -> None:
        """Leaves the sum over ranks in this rank's own rows. Other rows may change too.

        The order of addition is fixed, so that a run can be repeated.
        """
        rank, by_matrix = self._ranks.rank, [matrix.shards() for matrix in matrices]
        # MPI has no bfloat16, so its bits travel as integers.
        kind, bits = (_BFLOAT16, np.uint16) if self._in_bfloat16 else (np.float32, np.float32)
        self._ranks.barrier(doing)
        for hops in (self._within, self._between):
            pieces = [(hop, shards[hop.shard]) for shards in by_matrix for hop in hops]
            totals = [(x.sender, rows) for x, rows in pieces if x.receiver == rank]
            rooms = [(sender, np.empty(rows.shape, bits)) for sender, rows in totals]
            sent = [
                (x.receiver, rows.astype(kind, copy=False).view(bits))
                for x, rows in pieces
                if x.sender == rank
            ]
            wait_for(self._start_messages(sent, rooms), doing)
            for (_, total), (_, room) in zip(totals, rooms):
                total += room.view(kind).astype(np.float32, copy=False)

    def allgather(self, doing: str, matrices: Sequence[Sharded]) -> None:
        """Fills in each matrix, in place, with the rows that the other ranks own."""
        rank, by_matrix = self._ranks.rank, [matrix.shards() for matrix in matrices]
        self._ranks.barrier(doing)
        for hops in (self._between, self._within):
            pieces = [(hop, shards[hop.shard]) for shards in by_matrix for hop in hops]
            sent = [(x.sender, rows) for x, rows in pieces if x.receiver == rank]
            rooms = [(x.receiver, rows) for x, rows in pieces if x.sender == rank]
            wait_for(self._start_messages(sent, rooms), doing)

    def _start_messages(
        self, sent: Sequence[tuple[int, np.ndarray]], rooms: Sequence[tuple[int, np.ndarray]]
    ) -> list[MPI.Request]:
        """Each is the other rank and an array. Messages between two ranks keep their order."""
        comm = self._ranks.comm
        stopwatch.account.bytes_sent += sum(rows.nbytes for _, rows in sent)
        requests = [comm.Irecv(room, other, _SHARD_TAG) for other, room in rooms if room.size]
        return requests + [comm.Isend(rows, other, _SHARD_TAG) for other, rows in sent if rows.size]
