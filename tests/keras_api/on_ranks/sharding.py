"""Sharded input is disjoint and complete, and reshuffled in every epoch."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from tests.keras_api.on_ranks.problem import RANK, from_all_ranks, several_ranks

COUNT = 40
SEQUENCES = [np.full(1 + number % 7, number + 1) for number in range(COUNT)]
SOURCES = {
    "arrays": lambda: {"id": np.arange(1, COUNT + 1)[:, None], "text": ["é"] * COUNT},
    "sequences": lambda: {"id": SEQUENCES},
    "dataset": lambda: tf.data.Dataset.range(1, COUNT + 1).map(lambda n: {"id": [n]}),
    "generator": lambda: tf.data.Dataset.from_generator(
        lambda: ({"id": sequence} for sequence in SEQUENCES),
        output_signature={"id": tf.TensorSpec([None], tf.int64)},
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_example_comes_once_an_epoch_in_a_new_order(source):
    def epoch(data):
        return from_all_ranks([int(row[0]) for batch in data for row in batch["id"].numpy()])

    data = hvd_rasa.shard(SOURCES[source](), 13, 2, seed=3)
    first, second = epoch(data), epoch(data)
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(range(1, COUNT + 1))
    assert first != second
    assert epoch(hvd_rasa.shard(SOURCES[source](), 13, 2, seed=3, initial_epoch=1)) == second


@several_ranks
def test_ranks_with_different_data_are_refused():
    with pytest.raises(hvd_rasa.HvdRasaError, match="`data` must be the same on all ranks"):
        hvd_rasa.shard(np.arange(COUNT) + RANK, 8)


@several_ranks
def test_a_shuffle_that_ranks_would_not_share_is_refused():
    with pytest.raises(hvd_rasa.HvdRasaError, match="shuffled without a seed"):
        hvd_rasa.shard(tf.data.Dataset.range(COUNT).shuffle(COUNT), 8)
