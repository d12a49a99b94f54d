"""A `RasaModelData` in flat arrays. Collating it gives what Rasa's `prepare_batch` gives."""

from __future__ import annotations

import numpy as np
from rasa.shared.nlu.constants import ENTITIES, TEXT
from rasa.utils.tensorflow.constants import IDS, LABEL, SEQUENCE, SEQUENCE_LENGTH
from rasa.utils.tensorflow.model_data import FeatureArray, RasaModelData
from scipy.sparse import spmatrix

from hvd_rasa.batching.ragged import DenseMatrices, Spans, SparseMatrices


class PlainColumn:
    """A number or a vector for each example."""

    def __init__(self, features: np.ndarray) -> None:
        self.values = np.asarray(features).astype(np.float32)

    def collate(self, examples: np.ndarray) -> list[np.ndarray]:
        return [self.values[examples]]


class MatrixColumn:
    """A matrix for each example, or for each turn of a dialogue that has the attribute."""

    def __init__(self, features: FeatureArray, max_rows: int | None) -> None:
        by_example = [
            [turn for turn in example if turn.shape[0]]
            if features.number_of_dimensions == 4
            else [example]
            for example in np.asarray(features)
        ]
        # Dialogues repeat the same few states, which are then stored once.
        distinct = {id(matrix): matrix for example in by_example for matrix in example}
        number = {key: index for index, key in enumerate(distinct)}
        self._spans = Spans.of(map(len, by_example))
        self._numbers = np.array([number[id(m)] for example in by_example for m in example], int)
        matrices = list(distinct.values())
        if max_rows:
            matrices = [_first_rows(matrix, max_rows) for matrix in matrices]
        kind = SparseMatrices if features.is_sparse else DenseMatrices
        self.matrices: SparseMatrices | DenseMatrices = kind(matrices, features.units)

    def matrices_of(self, examples: np.ndarray) -> np.ndarray:
        return self._numbers[self._spans.elements(examples)]

    def collate(self, examples: np.ndarray) -> list[np.ndarray]:
        return self.matrices.collate(self.matrices_of(examples))

    def rows_by_example(self) -> np.ndarray:
        totals = np.concatenate([[0], np.cumsum(self.matrices.heights[self._numbers])])
        return totals[self._spans.starts + self._spans.sizes] - totals[self._spans.starts]


def _first_rows(matrix: np.ndarray | spmatrix, count: int) -> np.ndarray | spmatrix:
    if matrix.shape[0] <= count:
        return matrix
    return (matrix if isinstance(matrix, np.ndarray) else matrix.tocsr())[:count]


class Examples:
    def __init__(self, model_data: RasaModelData, max_tokens: int | None = None) -> None:
        """`max_tokens` truncates messages. The attributes, in order, feed snapshots' digests."""
        self.count: int = model_data.number_of_examples()
        self.columns: dict[tuple[str, str, int], PlainColumn | MatrixColumn] = {}
        column: PlainColumn | MatrixColumn
        for key, attribute in model_data.items():
            for sub_key, arrays in attribute.items():
                by_token = (key, sub_key) == (TEXT, SEQUENCE) or key == ENTITIES
                for index, features in enumerate(arrays):
                    if max_tokens and (key, sub_key) == (TEXT, SEQUENCE_LENGTH):
                        column = PlainColumn(np.minimum(np.asarray(features), max_tokens))
                    elif features.number_of_dimensions > 2 or features[0].ndim == 2:
                        column = MatrixColumn(features, max_tokens if by_token else None)
                    else:
                        column = PlainColumn(features)
                    self.columns[key, sub_key, index] = column

    def collate(self, examples: np.ndarray, batch: np.ndarray) -> list[np.ndarray]:
        """The tensors of `examples`, a micro-batch of the global `batch`. The labels of whole
        dialogues are padded as in `batch`, because Rasa draws negatives from the padding too."""
        tensors = []
        for key, column in self.columns.items():
            collated = column.collate(examples)
            if key[:2] == (LABEL, IDS) and isinstance(column, MatrixColumn):
                longest = column.matrices.heights[column.matrices_of(batch)].max()
                padding = [(0, 0), (0, longest - collated[0].shape[1]), (0, 0)]
                collated = [np.pad(collated[0], padding)]
            tensors += collated
        return tensors
