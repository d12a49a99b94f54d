"""Gives every rank a value whose arrays exist only once on each node."""

from __future__ import annotations

import contextlib
import mmap
import pickle
import tempfile
from typing import IO, Any

from hvd_rasa.cluster.collectives.group import Group

_ALIGNMENT = 64


def share(value: Any, root: int, world: Group, node: Group) -> Any:
    """Broadcasts `root`'s value. On other ranks its arrays are read-only views of a mapped file."""
    if world.size == 1:
        return value
    on_node = node.allgather(world.rank)
    writer = root if root in on_node else on_node[0]
    writers = set(world.allgather(writer))
    if world.rank == root:
        for other in sorted(writers - {root}):
            world.send(value, other)
    elif world.rank == writer:
        value = world.receive(root)

    # A file and not MPI's shared windows: containers often limit /dev/shm to 64 MiB.
    with contextlib.ExitStack() as cleanup:
        layout = None
        if world.rank == writer:
            layout = _write(value, cleanup.enter_context(tempfile.NamedTemporaryFile()))
        layout = node.broadcast(layout, on_node.index(writer))
        shared = value if world.rank == root else _read(*layout)
        node.barrier()
    return shared


def _write(value: object, file: IO[bytes]) -> tuple[str, bytes, list[slice]]:
    spans = []

    def write_array(buffer: pickle.PickleBuffer) -> None:
        file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        start = file.tell()
        spans.append(slice(start, start + file.write(buffer.raw())))

    file.write(b"\0")  # An empty file cannot be mapped.
    outline = pickle.dumps(value, protocol=5, buffer_callback=write_array)
    file.flush()
    return file.name, outline, spans


def _read(path: str, outline: bytes, spans: list[slice]) -> object:
    with open(path, "rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return pickle.loads(outline, buffers=[memory[span] for span in spans])
