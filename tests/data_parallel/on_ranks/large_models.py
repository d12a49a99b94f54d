"""Embeddings that travel as rows, and gradients in several buckets, against plain Keras."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.cluster.collectives.backend import MpiBackend, world_backend
from hvd_rasa.compat.layers import tf_variable
from hvd_rasa.data_parallel.update import layout
from tests.data_parallel.on_ranks.problem import (
    EXAMPLES,
    RANKS,
    assert_same_weights,
    case,
    distributed,
    keras,
    seeded,
    several_ranks,
    shares,
    whole_batches,
)

_random = np.random.default_rng(0)
TOKENS = _random.integers(0, 12, (EXAMPLES, 3))
LABELS = [_random.integers(0, 3, (EXAMPLES, 3)) for _ in range(2)]
optimizers = keras.optimizers
FALLING = optimizers.schedules.ExponentialDecay(0.3, 1, 0.8)


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(layout, "LARGE", 1)
    monkeypatch.setattr(layout, "BUCKET", 10)


def tagger(height, outputs, optimizer, **options):
    tokens = keras.Input([3], dtype="int64")
    hidden = keras.layers.Dense(5, "tanh")(keras.layers.Embedding(height, 4, **options)(tokens))
    model = seeded(keras.Model(tokens, [keras.layers.Dense(3)(hidden) for _ in range(outputs)]), 0)
    # Each output leaves out other positions, and so has a denominator of its own.
    losses = [keras.losses.SparseCategoricalCrossentropy(True, x) for x in range(outputs)]
    model.compile(optimizer, losses)
    return model


@pytest.mark.parametrize(
    ("make", "height", "outputs", "options", "as_rows"),
    [
        case(lambda: optimizers.SGD(FALLING), 99, 1, {}, True, in_ci=True),
        case(lambda: optimizers.SGD(0.1, 0.9), 99, 2, {}, True, in_ci=True),
        case(
            lambda: optimizers.SGD(0.3), 99, 1, {"embeddings_regularizer": "l2"}, False, in_ci=True
        ),
        case(lambda: optimizers.SGD(0.3, weight_decay=0.1), 12, 2, {}, True, in_ci=False),
    ],
)
def test_the_update_is_plain_kerass(monkeypatch, make, height, outputs, options, as_rows):
    """The last batch leaves all ranks but one with nothing."""
    gathers, allgather = [], world_backend().ranks.allgather

    def note(doing, value):
        gathers.append(doing)
        return allgather(doing, value)

    monkeypatch.setattr(world_backend().ranks, "allgather", note)
    model = tagger(height, outputs, distributed(make(), 1), **options)
    model.fit(shares((TOKENS, tuple(LABELS[:outputs])), 1), epochs=2, verbose=0)
    plain = tagger(height, outputs, make(), **options)
    for batch in whole_batches():
        plain.train_on_batch(TOKENS[batch], [each[batch] for each in LABELS[:outputs]])
    assert_same_weights(model, plain)
    if RANKS > 1 and isinstance(world_backend(), MpiBackend):
        assert any("summing the gradients" in doing for doing in gathers) == as_rows


@several_ranks
def test_a_rank_with_no_batch_takes_the_others_rows():
    table, optimizer = tf.Variable(tf.zeros([9, 2]), name="embeddings"), optimizers.SGD(1.0)
    if hasattr(keras, "Variable"):
        table = keras.Variable(table, name="embeddings")
    distributed(optimizer, 1).build([table])
    if hvd_rasa.rank() == 0:
        for value in (1.0, np.nan):
            rows = tf.IndexedSlices(
                tf.fill([3, 2], value), tf.constant([4, 7, 4]), tf.constant([9, 2])
            )
            optimizer.apply_gradients([(rows, table)])
        optimizer.apply_gradients([(tf.ones([9, 2]), table)])
    optimizer.flush()
    assert table.numpy()[:, 1].tolist() == [-1, -1, -1, -1, -3, -1, -1, -2, -1]


def test_a_table_is_not_copied_to_be_read_after_an_update():
    model = tagger(99, 1, distributed(optimizers.SGD(0.3), 1))
    model.train_on_batch(TOKENS[:4], LABELS[0][:4])
    table = tf_variable(model.trainable_variables[0])
    is_apart = isinstance(world_backend(), MpiBackend)
    assert np.shares_memory(*(np.asarray(table.read_value()) for _ in range(2))) or not is_apart


@pytest.mark.skipif(RANKS > 1, reason="XLA takes no collective")
def test_xla_compiles_the_update_of_rows():
    pair = [tagger(99, 1, x) for x in (distributed(optimizers.SGD(0.3), 1), optimizers.SGD(0.3))]
    for model in pair:
        model.compile(model.optimizer, "sparse_categorical_crossentropy", jit_compile=True)
        model.fit(TOKENS, LABELS[0], shuffle=False, verbose=0)
    assert_same_weights(*pair)


def test_on_cpus_a_large_variable_has_a_bucket_of_its_own(monkeypatch):
    monkeypatch.setattr(layout, "LARGE", 5)
    lengths = [1, 1, 5, 1, 1, 4, 4, 4]
    buckets = layout.Layout([tf.Variable(tf.zeros([x])) for x in lengths]).buckets
    assert [lengths[bucket] for bucket in buckets] == [[1, 1], [5], [1, 1], [4, 4, 4]]


@several_ranks
def test_the_last_layers_are_reduced_before_the_first_has_its_gradient():
    variables, optimizer = [tf.Variable(tf.zeros([10])) for _ in range(3)], optimizers.SGD(1.0)
    distributed(optimizer, 1).build(variables)
    step = tf.function(lambda *gradients: optimizer.apply_gradients(zip(gradients, variables)))
    graph = step.get_concrete_function(*(tf.TensorSpec([10], name=f"g{x}") for x in range(3))).graph
    needs = {}
    for op in graph.get_operations():
        before = [x.op for x in op.inputs] + op.control_inputs
        needs[op] = {op.name} & {"g0", "g1", "g2"} | {
            x for each in before for x in needs.get(each, ())
        }
    calls = [sorted(needs[op]) for op in needs if op.type in ("PyFunc", "HorovodAllreduce")]
    assert [x for x in calls if x][:3] == [["g2"], ["g1", "g2"], ["g0", "g1", "g2"]]
