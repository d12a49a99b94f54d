"""A model's examples, and each epoch's batches: those of Rasa's generator, as example numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from rasa.core.policies.ted_policy import DIALOGUE, LENGTH
from rasa.shared.nlu.constants import ACTION_TEXT, TEXT
from rasa.utils.tensorflow.constants import BALANCED, LABEL, SEQUENCE
from rasa.utils.tensorflow.data_generator import RasaBatchDataGenerator

from hvd_rasa.frameworks.rasa.data.examples import Examples, MatrixColumn, PlainColumn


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
