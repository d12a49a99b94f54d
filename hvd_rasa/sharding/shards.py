"""The traffic of an update: weights out to all ranks, and gradients back to their keepers."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from hvd_rasa.cluster.group import Group
from hvd_rasa.report import stopwatch
from hvd_rasa.sharding.block import Block
from hvd_rasa.sharding.transport import Transport


class Shards:
    def __init__(
        self, blocks: Sequence[Block], group: Group, transport: Transport, compress: bool
    ) -> None:
        self._blocks, self._group, self._transport = blocks, group, transport
        self._compress = compress and group.size > 1
        self._incoming: list[list[np.ndarray]] = []

    def share_weights(self) -> None:
        """Gives every rank the active rows' values, and a gradient of zero."""
        for block in self._blocks:
            block.publish()
        with stopwatch.phase("communication"):
            for block in self._blocks:
                self._transport.fill_in(block.values[: len(block.active)], block.active_bounds)
                sent = block.values[block.own_active].nbytes * (self._group.size - 1)
                stopwatch.account.bytes_sent += sent
            self._transport.all_started()
            self._transport.wait()

    def start_reduction(self) -> None:
        with stopwatch.phase("communication"):
            for block in self._blocks:
                gradient = block.gradient[: len(block.active)]
                if self._compress:
                    gradient = to_bfloat16(gradient)
                self._incoming.append(self._transport.collect(gradient, block.active_bounds))
                stopwatch.account.bytes_sent += gradient.nbytes - gradient[block.own_active].nbytes
            self._transport.all_started()

    def finish_reduction(self) -> None:
        """Leaves the sum over all ranks in each rank's own rows. The order of adding is fixed."""
        with stopwatch.phase("communication"):
            self._transport.wait()
            for block, parts in zip(self._blocks, self._incoming):
                total = block.gradient[block.own_active]
                for part in parts:
                    total += from_bfloat16(part) if self._compress else part
            self._incoming = []

    def scatter(self, block: Block, state: str, whole: np.ndarray | None, root: int) -> None:
        parts = [] if whole is None else np.split(whole, block.bounds[1:-1])
        block.load(state, self._group.scatter(parts, root))

    def gather(self, block: Block, state: str, root: int) -> np.ndarray | None:
        parts = self._group.gather(getattr(block, state), root)
        return np.concatenate(parts) if parts else None


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)  # Ties go to even.


def from_bfloat16(halves: np.ndarray) -> np.ndarray:
    return (halves.astype(np.uint32) << 16).view(np.float32)
