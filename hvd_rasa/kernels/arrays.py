"""Allocates the arrays that kernels and collectives work on, and checksums any array."""

from __future__ import annotations

import ctypes
import math

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import ArrayLike, DTypeLike

_address_of, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer


def empty(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Allocates on a cache line, so that vectors load faster and TensorFlow needs no copy."""
    spare = np.empty(math.prod(shape) + 64, dtype)
    # `spare.ctypes.data` is several times slower, and a step allocates a hundred arrays.
    return np.ndarray(shape, dtype, spare, -_address_of(_first_byte(spare.data)) % 64)


def zeros(*shape: int) -> np.ndarray:
    array = empty(*shape)
    array.fill(0)
    return array


def checksum(values: ArrayLike) -> int:
    """zlib's CRC-32, which snapshots have stored, at the speed of memory and with no copy."""
    array = np.asarray(values)
    if array.dtype == object:
        return crc32(repr(array.tolist()).encode())
    return crc32(array.ravel().view(np.uint8).data)
