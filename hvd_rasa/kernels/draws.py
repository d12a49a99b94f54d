"""Random bits as a hash of where they are used, so that no draw depends on who makes it.

Element `f` of the row in `slot` draws `mixed(mixed(slot * GOLDEN + key) + f * GOLDEN)`.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np

# The golden ratio in 32 bits, and the multipliers of MurmurHash3's finaliser.
GOLDEN, FIRST, SECOND = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35
MOST_HEADS = 1 << 10  # In attention, an element is its key's position times this, plus its head.
Bits = TypeVar("Bits", int, np.ndarray)


def mixed(bits: Bits) -> Bits:
    """Of the lowest 32 bits of a number, of an unsigned array or of a kernel's vector."""
    bits = bits & 0xFFFFFFFF
    bits = (bits ^ (bits >> 16)) * FIRST & 0xFFFFFFFF
    bits = (bits ^ (bits >> 13)) * SECOND & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def threshold_of(rate: float) -> int:
    """This share of all draws lies below it."""
    return min(int(rate * 2**32), 2**32 - 1)


def uniform(key: int, slots: np.ndarray, width: int) -> np.ndarray:
    """For each of the rows, `width` numbers from 0 up to 1."""
    rows = mixed(slots.astype(np.uint32) * np.uint32(GOLDEN) + np.uint32(key))
    return mixed(rows[:, None] + np.arange(width, dtype=np.uint32) * np.uint32(GOLDEN)) * 2.0**-32
