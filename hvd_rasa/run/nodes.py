"""Reads a list of nodes, finds how many ranks suit each, and divides a job's ranks among them.

Run as a module, it prints this node's capacity for a launcher on another.
"""

from __future__ import annotations

import re
import socket
from pathlib import Path
from typing import Dict, Iterable, Optional

from hvd_rasa.cluster.devices.allotment import allowed_cores, available_memory, container_cores
from hvd_rasa.cluster.devices.gpus import visible_gpus
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import counted, readable_size

Slots = Dict[str, Optional[int]]  # By node. None if the user has not said.
_LEAST_MEMORY = 3 << 29  # TensorFlow and a small model take about this much in every rank.
_NUMBER = "([1-9][0-9]*)"
# Open MPI writes `node1 slots=4`, and MPICH `node1:4`.
_ENTRY = re.compile(rf"(\w[\w.@-]*)(?::{_NUMBER}|\s+slots\s*=\s*{_NUMBER})?(?:\s+max.slots=\d+)?")


def parse_hosts(text: str) -> Slots:
    return _collect(("-H", entry.strip()) for entry in text.split(","))


def read_hostfile(path: str) -> Slots:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise HvdRasaError(f"The hostfile {path} cannot be read as UTF-8 text: {error}") from None
    entries = ((f"{path}, line {n}", x.partition("#")[0].strip()) for n, x in enumerate(lines, 1))
    if not (slots := _collect(entry for entry in entries if entry[1])):
        raise HvdRasaError(f"The hostfile {path} names no node.")
    return slots


def _collect(entries: Iterable[tuple[str, str]]) -> Slots:
    slots: Slots = {}
    for place, entry in entries:
        if not (match := _ENTRY.fullmatch(entry)):
            raise HvdRasaError(
                f"{place}: {entry!r} is not valid: expected NODE, NODE:SLOTS or NODE slots=SLOTS."
            )
        node, given = match[1], match[2] or match[3]
        count = int(given) if given else None
        # As in MPI, a node that is listed again gets more slots.
        slots[node] = (slots[node] or 1) + (count or 1) if node in slots else count
    return slots


def is_here(node: str) -> bool:
    return node in ("localhost", "127.0.0.1", socket.gethostname())


def fill(slots: dict[str, int], ranks: int) -> dict[str, int]:
    """Returns each node's ranks. One is filled before the next, which keeps traffic local."""
    if ranks > sum(slots.values()):
        have = counted(sum(slots.values()), "slot")
        raise HvdRasaError(f"-np {ranks} is too many, since the nodes have {have} in all.")
    taken: dict[str, int] = {}
    for node, count in slots.items():
        if left := ranks - sum(taken.values()):
            taken[node] = min(count, left)
    return taken


def capacity() -> tuple[int, str]:
    """Returns the number of ranks that suits this node, and the reason for it."""
    if gpus := visible_gpus():
        return len(gpus), "one for each GPU"
    cores = max(1, int(min(len(allowed_cores()), container_cores())))
    memory = available_memory()
    if (fitting := max(1, memory // _LEAST_MEMORY)) < cores:
        return fitting, f"as many as fit in {readable_size(memory)} of memory"
    return cores, "one for each core that the job can use, since there is no GPU"


if __name__ == "__main__":
    print("capacity:", *capacity())
