"""Lays a packed micro-batch end to end in one buffer, and takes that apart again on the device.

The buffer is a step's only upload. It is float32, in which indices are exact below 16 million.
A micro-batch's *shape* gives the room for each of its arrays, and each of its `Size`s.
"""

from __future__ import annotations

import math
from typing import Any, Iterable, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.frameworks.rasa.engines.device_ops import Entries
from hvd_rasa.frameworks.rasa.models.inputs import Size, leaves
from hvd_rasa.frameworks.rasa.models.ops import Lookup

# Each size costs its own compilations. Fewer would mean more filler in a step.
_MOST_SIZES = 3
_LEAST_GROWTH = 1.5


class Feed:
    def __init__(self, common: object, own: object) -> None:
        """Both are nested tuples. What is `common` has the same shape in every micro-batch."""
        self.parts = _mapped((common, own), lambda x: _entries(x) if type(x) is Lookup else x)
        self._sized = [x for x in leaves(self.parts) if isinstance(x, (np.ndarray, Size))]
        self.common = sum(isinstance(x, (np.ndarray, Size)) for x in leaves(self.parts[0]))
        # No tensor is left empty, since many operations cannot take that.
        self.shape = np.maximum([x if type(x) is Size else len(x) for x in self._sized], 1)  # type: ignore[arg-type]

    def buffer(self, shape: np.ndarray) -> np.ndarray:
        lengths = self._lengths(shape.tolist())
        buffer, start = np.empty(sum(lengths), np.float32), 0
        for array, length in zip((x for x in self._sized if isinstance(x, np.ndarray)), lengths):
            buffer[start : start + array.size] = array.ravel()
            buffer[start + array.size : start + length] = -(array.dtype.kind == "i")
            start += length
        return buffer

    def unpack(self, buffer: tf.Tensor, shape: Sequence[Any]) -> Any:
        """Returns `parts` with tensors in it. `shape` has numbers, or else int32 scalars."""
        pieces, sizes = iter(tf.split(buffer, self._lengths(shape))), iter(shape)

        def restore(leaf: object) -> object:
            if not isinstance(leaf, np.ndarray):
                return next(sizes) if type(leaf) is Size else leaf
            rows = next(sizes)
            tensor = tf.reshape(
                next(pieces), [rows if isinstance(rows, int) else -1, *leaf.shape[1:]]
            )
            return tf.cast(tensor, tf.int64) if leaf.dtype.kind == "i" else tensor

        return _mapped(self.parts, restore)

    def with_sizes(self, shape: Sequence[int]) -> Any:
        """Returns `parts` with the room for each in its place."""
        sizes = iter(shape)
        return _mapped(
            self.parts, lambda x: next(sizes) if isinstance(x, (np.ndarray, Size)) else x
        )

    def _lengths(self, shape: Sequence[Any]) -> list[Any]:
        pairs = zip(self._sized, shape)
        return [rows * math.prod(x.shape[1:]) for x, rows in pairs if isinstance(x, np.ndarray)]


def _mapped(parts: Any, change: Any) -> Any:
    if not isinstance(parts, (tuple, list)):
        return change(parts)
    members = [_mapped(member, change) for member in parts]
    return parts._make(members) if hasattr(parts, "_make") else members


def _entries(lookup: Lookup) -> Entries:
    matrix, ids = lookup.matrix, lookup.picks.chosen
    sizes = matrix.starts[ids + 1] - matrix.starts[ids]
    entries, rows = matrix.entries(ids), np.arange(len(ids)).repeat(sizes)
    return Entries(
        lookup.table, lookup.picks.own, rows, matrix.columns[entries], matrix.values[entries]
    )


def ladder_sizes(first: int, last: int) -> np.ndarray:
    """The sizes that a batch which grows from `first` to `last` examples is compiled for."""
    low, high = sorted((first, last))
    count = min(_MOST_SIZES, max(1, math.ceil(math.log(high / low, _LEAST_GROWTH))))
    return np.geomspace(low, high, count + 1)[1:].round()


def room_for(shapes: Iterable[np.ndarray]) -> np.ndarray:
    """A shape that holds this sample of micro-batches, and so nearly all others like them."""
    largest = np.max(list(shapes), axis=0)
    return largest + largest // 32
