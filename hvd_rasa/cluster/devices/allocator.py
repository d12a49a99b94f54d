"""Tunes what glibc's allocator does with freed memory. Other C libraries are left as they are."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Iterator

_LIBC = ctypes.CDLL(None)
_LARGEST_IN_HEAP = 32 << 20


def keep_freed_memory() -> None:
    """Stops glibc from unmapping large freed blocks, which every step would page-fault in again.

    Mapping each afresh would save a pipeline a tenth of its memory, but add a quarter to its time.
    """
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(mmap_threshold, _LARGEST_IN_HEAP)
        _LIBC.mallopt(trim_threshold, 256 << 20)
        _LIBC.mallopt(arena_max, 2)


@contextlib.contextmanager
def mapping_large_blocks() -> Iterator[None]:
    """Within the block, large tensors are mapped singly, and so leave no gaps in the heap."""
    mmap_threshold = -3
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(mmap_threshold, 1 << 20)
    try:
        yield
    finally:
        if hasattr(_LIBC, "mallopt"):
            _LIBC.mallopt(mmap_threshold, _LARGEST_IN_HEAP)


def keep_huge_blocks() -> None:
    """Does so for blocks of any size. XLA takes all of a program's scratch memory as one block."""
    trim_threshold, mmap_max = -1, -4
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(mmap_max, 0)
        _LIBC.mallopt(trim_threshold, 1 << 30)


def pool_tensors(memory: int) -> None:
    """Has TensorFlow keep its CPU tensors in a pool, as it does a GPU's. It must not have started.

    With glibc, a batch of a new shape page-faults much of its memory in again.
    """
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(memory >> 20))


def return_freed_memory() -> None:
    """Releases the free gaps between live blocks, which would stay resident and add up."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
