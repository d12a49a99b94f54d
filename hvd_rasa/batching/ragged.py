"""Packs many small matrices into a few flat arrays, which ranks can share and collate quickly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Sequence

import numpy as np
from scipy.sparse import csr_matrix, spmatrix


@dataclass(frozen=True)
class Spans:
    """Consecutive stretches of a flat array."""

    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, sizes: Iterable[int]) -> Spans:
        counted = sizes if isinstance(sizes, np.ndarray) else np.fromiter(sizes, np.int64)
        return cls(counted.cumsum() - counted, counted)

    def elements(self, chosen: np.ndarray) -> np.ndarray:
        """Returns the indices into the flat array of the `chosen` stretches, concatenated."""
        sizes = self.sizes[chosen]
        shifts = (self.starts[chosen] - sizes.cumsum() + sizes).repeat(sizes)
        return np.arange(len(shifts)) + shifts


@dataclass(frozen=True, eq=False)
class Sparse:
    """A matrix in the CSR format, with the types that the kernels take."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    width: int

    @classmethod
    def of(cls, matrix: csr_matrix) -> Sparse:
        columns, values = matrix.indices.astype(np.int32, copy=False), matrix.data
        return cls(matrix.indptr.astype(np.int64), columns, values, matrix.shape[1])

    def entries(self, rows: np.ndarray) -> np.ndarray:
        starts = self.starts[rows]
        return Spans(starts, self.starts[rows + 1] - starts).elements(np.arange(len(rows)))


class DenseMatrices:
    def __init__(self, matrices: Sequence[np.ndarray], width: int) -> None:
        self.width = width
        self._spans = Spans.of(map(len, matrices))
        self.heights = self._spans.sizes
        self._rows = _joined(matrices, np.float32).reshape(-1, width)

    def collate(self, chosen: np.ndarray) -> list[np.ndarray]:
        """Returns one array of matrices x rows x width, padded with zeros."""
        heights = self.heights[chosen]
        real = np.arange(heights.max(initial=0)) < heights[:, None]
        padded = np.zeros((*real.shape, self.width), np.float32)
        padded[real] = self._rows[self._spans.elements(chosen)]
        return [padded]

    def stacked(self) -> np.ndarray:
        return self._rows


class SparseMatrices:
    def __init__(self, matrices: Sequence[spmatrix], width: int) -> None:
        matrices = [matrix.tocoo() for matrix in matrices]
        self.width = width
        self.heights = np.array([matrix.shape[0] for matrix in matrices], np.int64)
        self.entries = Spans.of(len(matrix.data) for matrix in matrices)
        self._rows = _joined([matrix.row for matrix in matrices], np.int32)
        self._columns = _joined([matrix.col for matrix in matrices], np.int32)
        self._values = _joined([matrix.data for matrix in matrices], np.float32)

    def collate(self, chosen: np.ndarray) -> list[np.ndarray]:
        """Returns the indices, values and shape of one sparse tensor of matrices x rows x width."""
        entries = self.entries.elements(chosen)
        indices = np.empty((len(entries), 3), np.int64)
        indices[:, 0] = np.repeat(np.arange(len(chosen)), self.entries.sizes[chosen])
        indices[:, 1], indices[:, 2] = self._rows[entries], self._columns[entries]
        shape = np.array([len(chosen), self.heights[chosen].max(initial=0), self.width], np.int64)
        return [indices, self._values[entries], shape]

    def stacked(self) -> csr_matrix:
        rows = (self.heights.cumsum() - self.heights).astype(np.int32).repeat(self.entries.sizes)
        shape = self.heights.sum(), self.width
        return csr_matrix((self._values, (rows + self._rows, self._columns)), shape)


def _joined(arrays: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate(arrays).astype(dtype, copy=False) if arrays else np.empty(0, dtype)
