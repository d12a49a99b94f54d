"""Arranges the ranks as replicas of a chain of stages."""

from __future__ import annotations

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.collectives.lockstep import Lockstep
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import counted


class Grid:
    """Consecutive ranks form a replica, so that activations tend to stay on a node."""

    def __init__(self, stages: int) -> None:
        """A collective."""
        ranks = world()
        ranks.require_same("making a pipeline", stages=stages)
        if ranks.size % stages:
            raise HvdRasaError(
                f"{counted(ranks.size, 'rank')} cannot be divided into {stages} stages. "
                f"Launch {stages} ranks, or a multiple of that."
            )
        self.stages, self.replicas = stages, ranks.size // stages
        self.replica, self.stage = divmod(ranks.rank, stages)
        self.is_first, self.is_last = self.stage == 0, self.stage == stages - 1
        self.everyone = split(0)
        self.chain = split(self.replica)
        self.peers = Lockstep(split(self.stage))


def split(colour: int) -> Group:
    """A collective. Returns the group of ranks that give the same `colour` (MPI_Comm_split)."""
    everyone = current_job().world
    return Group(everyone.comm.Split(colour, everyone.rank)) if everyone.size > 1 else Group()
