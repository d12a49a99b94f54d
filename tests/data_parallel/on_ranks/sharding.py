"""Sharded input is disjoint and complete, and reshuffled in every epoch."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from tests.data_parallel.on_ranks.problem import (
    BATCH,
    EXAMPLES,
    RANK,
    RANKS,
    Items,
    X,
    Y,
    assert_same_weights,
    case,
    distributed,
    from_all_ranks,
    keras,
    network,
    numbered_files,
    read_numbers,
    several_ranks,
    shares,
)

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


class Reshuffling(Items):
    def on_epoch_end(self):
        np.random.shuffle(self.order)


SOURCES["keras_sequence"] = lambda: Items({"id": np.arange(1, COUNT + 1)[:, None]}, 6)
SOURCES["reshuffling"] = lambda: Reshuffling({"id": np.arange(1, COUNT + 1)[:, None]}, 6)


@pytest.mark.parametrize("source", [*SOURCES, "files"])
def test_every_example_comes_once_an_epoch_in_a_new_order(source, tmp_path):
    def shard(**options):
        if source != "files":
            return hvd_rasa.shard(SOURCES[source](), 13, 2, seed=3, **options)
        files = numbered_files(tmp_path, [9, 0, 14, 5, 12], first=1)
        data = hvd_rasa.shard(files, 13, 2, seed=3, read=read_numbers, **options)
        return data.map(lambda numbers: {"id": numbers[:, None]})

    def epoch(data):
        return from_all_ranks([int(row[0]) for batch in data for row in batch["id"].numpy()])

    np.random.seed(RANK)
    data = shard()
    first, second = epoch(data), epoch(data)
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(range(1, COUNT + 1))
    assert first != second
    assert epoch(shard(initial_epoch=1)) == second


def test_a_sequence_trains_as_it_does_in_one_process():
    model, reference = network(), network(0)
    model.compile(distributed(keras.optimizers.Adam(0.01)), "mse")
    model.fit(shares(Items((X, Y), 5), shuffle=False), epochs=2, verbose=0)
    reference.compile(keras.optimizers.Adam(0.01), "mse")
    reference.fit(Items((X, Y), BATCH), epochs=2, shuffle=False, verbose=0)
    assert_same_weights(model, reference)


def test_a_rank_loads_only_its_own_items():
    items = Items(np.arange(12 * RANKS), 2)
    data = hvd_rasa.shard(items, 2 * RANKS)
    items.loaded.clear()
    mine = {int(batch[0]) // 2 for batch in data}
    assert len(mine) == 6 and set(items.loaded) - {0} == mine - {0}  # All compare the first.


@several_ranks
def test_a_rank_needs_only_its_own_files_and_they_may_be_uneven(tmp_path):
    counts = [EXAMPLES - 11 * (RANKS - 1), *[11] * (RANKS - 1)]
    files = numbered_files(tmp_path, counts)
    with pytest.raises(hvd_rasa.HvdRasaError, match="lost.txt, which rank 1 cannot find"):
        hvd_rasa.shard([files[0], "lost.txt", *files[2:]], 4 * RANKS, read=read_numbers)
    opened = []

    def read(path):
        noted = tf.numpy_function(lambda x: opened.append(x.decode()) or x, [path], tf.string)
        return read_numbers(tf.reshape(noted, []))

    data = hvd_rasa.shard(files, 4 * RANKS, shuffle=False, read=read)
    model, reference = network(), network(0)
    model.compile(distributed("sgd", 1), "mse")
    model.fit(data.map(lambda n: (tf.gather(X, n), tf.gather(Y, n))), epochs=2, verbose=0)
    assert set(opened) == {str(files[RANK])}

    reference.compile("sgd", "mse")
    by_rank = np.split(np.arange(EXAMPLES), np.cumsum(counts)[:-1])
    for start in [*range(0, counts[0], 4)] * 2:
        batch = np.concatenate([own[start : start + 4] for own in by_rank])
        reference.train_on_batch(X[batch], Y[batch])
    assert_same_weights(model, reference)


@several_ranks
def test_ranks_with_different_data_are_refused():
    with pytest.raises(hvd_rasa.HvdRasaError, match="`data` must be the same on all ranks"):
        hvd_rasa.shard(np.arange(COUNT) + RANK, 8)


NUMBERS = tf.data.Dataset.range(COUNT)
UNORDERED = {
    "shuffle": lambda: NUMBERS.shuffle(COUNT),
    "sample": lambda: tf.data.Dataset.sample_from_datasets([NUMBERS, NUMBERS]),
    "interleave": lambda: NUMBERS.interleave(lambda n: NUMBERS, 2, 1, 2, deterministic=False),
    "map": lambda: NUMBERS.map(lambda n: n, 2, deterministic=False).prefetch(1),
    "inner_map": lambda: NUMBERS.flat_map(lambda n: NUMBERS.map(abs, 2, deterministic=False)),
}


@several_ranks
@pytest.mark.parametrize("kind", UNORDERED)
def test_an_order_that_ranks_would_not_share_is_refused(kind):
    tf.random.set_seed(None)  # An earlier test's global seed would seed these datasets.
    with pytest.raises(hvd_rasa.HvdRasaError, match="ranks would read it in different orders"):
        hvd_rasa.shard(UNORDERED[kind](), 8)
    hvd_rasa.shard(NUMBERS.interleave(lambda n: NUMBERS, 2, 1, 2).shuffle(9, seed=1), 8)


@several_ranks
@pytest.mark.parametrize("differs", [True, case(False, in_ci=False)])
def test_a_generator_that_shuffles_by_itself_is_refused(differs):
    order = np.random.default_rng(RANK * differs).permutation(len(X))
    specs = (tf.TensorSpec([4]), tf.TensorSpec([2]), tf.TensorSpec([]))
    # Inputs that each rank augments in its own way are no fault, and equal weights no excuse.
    data = tf.data.Dataset.from_generator(
        lambda: zip(X[order] + RANK, Y[order], np.ones(len(X))), output_signature=specs
    )
    model = network()
    model.compile(distributed("sgd"), "mse")
    refusal = pytest.raises(hvd_rasa.HvdRasaError, match="Ranks read different examples")
    with refusal if differs else contextlib.nullcontext():
        model.fit(shares(data), epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == (1 if differs else 20)
