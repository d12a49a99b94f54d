"""A model's examples in flat arrays, and each epoch's batches as example numbers.

The batches are those of Rasa's generator, and collating one gives what its `prepare_batch` gives.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from rasa.core.policies.ted_policy import DIALOGUE, LENGTH
from rasa.shared.nlu.constants import ACTION_TEXT, ENTITIES, TEXT
from rasa.utils.tensorflow.constants import BALANCED, IDS, LABEL, SEQUENCE, SEQUENCE_LENGTH
from rasa.utils.tensorflow.data_generator import RasaBatchDataGenerator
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


class BatchSampler:
    def __init__(self, generator: RasaBatchDataGenerator, seed: int, scale: int) -> None:
        """`scale` multiplies the batch size."""
        data = generator.model_data
        self.seed, self._count, self._shuffles = seed, data.number_of_examples(), generator.shuffle
        self._first, self._last = np.ravel(generator.batch_size)[:2][[0, -1]] * scale
        self._epochs = generator._epochs
        self._drops_small = getattr(generator, "drop_small_last_batch", False)
        self._labels: np.ndarray | None = None
        if generator.batch_strategy == BALANCED and data.label_key and data.label_sub_key:
            labels = data.get(data.label_key, data.label_sub_key)[0]
            if all(each.size == 1 for each in np.asarray(labels)):
                self._labels = np.unique(
                    np.asarray(data._create_label_ids(labels)), return_inverse=True
                )[1]

    def size(self, epoch: int) -> int:
        return int(self._first + epoch * (self._last - self._first) / max(self._epochs - 1, 1))

    def batches(self, epoch: int, size: int | None = None) -> list[np.ndarray]:
        """`size` replaces the epoch's own."""
        random = np.random.RandomState(np.random.SeedSequence([self.seed, epoch]).generate_state(4))
        shuffled = random.permutation if self._shuffles else np.arange
        order, size = shuffled(self._count), size or self.size(epoch)
        if self._labels is not None:
            # The labels take turns to give their share of a batch. One that has run out starts
            # again, but sits out every other turn. The epoch ends once all have run out.
            counts = np.bincount(self._labels)
            by_label = order[np.argsort(self._labels[order], kind="stable")]
            pools, pieces = [x.tolist() for x in np.split(by_label, counts.cumsum()[:-1])], []
            shares = ((counts / self._count * size).astype(int) + 1).tolist()
            taken, unfinished = [0] * len(pools), set(range(len(pools)))
            rests: set[int] = set()
            while unfinished:
                for label in shuffled(len(pools)).tolist():
                    if label in rests:
                        rests.remove(label)
                        continue
                    pieces += pools[label][taken[label] : taken[label] + shares[label]]
                    taken[label] += shares[label]
                    if taken[label] >= len(pools[label]):
                        taken[label] = 0
                        unfinished.discard(label)
                    if label not in unfinished:
                        rests.add(label)
                    if not unfinished:
                        break
            order = np.array(pieces)
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        is_small = self._drops_small and len(batches) > 1 and 2 * len(batches[-1]) < size
        return batches[:-1] if is_small else batches


class Dataset:
    def __init__(self, examples: Examples, sampler: BatchSampler, inputs: Any) -> None:
        """`inputs` are the examples as `models/` reads them. A user's own model takes Rasa's."""
        self.examples, self.sampler, self.inputs = examples, sampler, inputs
        self.text_tokens = tokens_of(examples, TEXT)
        turns = examples.columns.get((DIALOGUE, LENGTH, 0))
        self.turns = turns.values.astype(np.int64) if isinstance(turns, PlainColumn) else None
        # Each example's sequence length: its tokens, and its turns or one for the whole sentence.
        self.lengths = (
            self.text_tokens + tokens_of(examples, ACTION_TEXT) + tokens_of(examples, LABEL)
        )
        self.lengths += 1 if self.turns is None else self.turns


def tokens_of(examples: Examples, attribute: str) -> np.ndarray:
    column = examples.columns.get((attribute, SEQUENCE, 0))
    if isinstance(column, MatrixColumn):
        return column.rows_by_example()
    return np.zeros(examples.count, np.int64)
