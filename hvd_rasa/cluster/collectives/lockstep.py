"""Collectives that first compare the ranks' labels, so that a mismatch is an error, not a hang."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.control.deadlock import turns
from hvd_rasa.errors import HvdRasaError

OUT_OF_STEP_REMEDY = (
    "Every rank must make the same collective calls. If ranks have different numbers of batches, "
    "end each epoch with optimizer.flush(); with synchronised batch norm, use "
    "hvd_rasa.shard(..., even=True)."
)
_ASKING = "asking who else is "
_LABEL = np.dtype("S96")


def out_of_step(labels: list[str] | dict[int, str]) -> HvdRasaError:
    """`labels` are by rank."""
    (first, doing), *rest = (
        sorted(labels.items()) if isinstance(labels, dict) else enumerate(labels)
    )
    other = next(rank for rank, label in rest if label != doing)
    return HvdRasaError(
        f"Ranks are out of step: rank {first} is {doing}, but rank {other} is {labels[other]}. "
        + OUT_OF_STEP_REMEDY
    )


class Lockstep:
    def __init__(self, group: Group) -> None:
        """All ranks of `group` must construct this together."""
        self.rank, self.size = group.rank, group.size
        self._group = group.twin
        self.comm = self._group.comm
        self._takes_turns = group.size > 1 and group.spans_job()

    def barrier(self, doing: str) -> None:
        """Waits for all ranks. `doing` completes the phrase "rank 0 is ..."."""
        if len(set(by_rank := self.labels(doing))) > 1:
            raise out_of_step(by_rank)

    def labels(self, doing: str) -> list[str]:
        """Waits for all ranks, and says what each is doing."""
        if self._takes_turns:
            turns.enter_barrier(doing)
        by_rank = self._group.allgather_array(np.array([doing], _LABEL).view(np.uint8), doing)
        labels = [label.decode() for label in by_rank.view(_LABEL).ravel().tolist()]
        turns.leave_barrier()
        if not doing.startswith(_ASKING) and any(x.startswith(_ASKING) for x in labels):
            return self.labels(doing)
        return labels

    def all_are(self, doing: str) -> bool:
        """Waits for all ranks. Those in any other collective go on waiting there, undisturbed."""
        return len(set(self.labels(_ASKING + doing))) == 1

    def allgather(self, doing: str, value: Any) -> list[Any]:
        self.barrier(doing)
        return self.comm.allgather(value) if self.size > 1 else [value]

    def broadcast(self, doing: str, value: Any, root: int = 0) -> Any:
        self.barrier(doing)
        return self._group.broadcast(value, root)

    def require_same(self, doing: str, **values: object) -> None:
        """Raises on all ranks if one of `values`, which must be small, differs between them."""
        by_rank = self.allgather(doing, values)
        for rank, theirs in enumerate(by_rank):
            for name, first in by_rank[0].items():
                if theirs[name] != first:
                    raise HvdRasaError(
                        f"While {doing}, `{name}` must be the same on all ranks, but it is "
                        f"{first} on rank 0 and {theirs[name]} on rank {rank}."
                    )
