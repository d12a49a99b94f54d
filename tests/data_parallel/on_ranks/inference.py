"""`evaluate` and `predict` on sharded input give what plain Keras gives on the whole data."""

import functools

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
    case,
    from_all_ranks,
    keras,
    network,
    numbered_files,
    read_numbers,
    seeded,
    several_ranks,
    shares,
)


def from_files(folder, counts, **options):
    data = shares(numbered_files(folder, counts), read=read_numbers, **options)
    return data.map(lambda n: (tf.gather(X, n), tf.gather(Y, n)))


SOURCES = {
    "arrays": lambda _: shares().prefetch(1),
    "even": lambda _: shares(even=True),
    "dataset": lambda _: shares(tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda *_: True)),
    "sequence": lambda _: shares(Items((X, Y), 5)),
    "files": lambda folder: from_files(folder, [30, 7, 50, 0, EXAMPLES - 87]),
    "one_file": lambda folder: from_files(folder, [EXAMPLES]),
}


@functools.cache
def shared_model():
    """Its optimizer is a plain one, as after Keras's own `load_model`."""
    model = network(0)
    model.compile("sgd", "mse", metrics=[keras.metrics.RootMeanSquaredError()])
    return model, model.evaluate(X, Y, verbose=0), model(X).numpy()


@pytest.mark.parametrize(
    "source",
    [
        name if name == "arrays" else pytest.param(name, marks=pytest.mark.one_stack)
        for name in SOURCES
    ],
)
def test_every_rank_gets_the_whole_result_in_order(source, tmp_path):
    model, scores, outputs = shared_model()
    data, seen = SOURCES[source](tmp_path), []
    counter = keras.callbacks.Callback()
    counter.on_predict_batch_end = lambda _, logs: seen.append(len(logs["outputs"]))
    assert model.evaluate(data, verbose=0) == pytest.approx(scores, 1e-5)
    found = model.predict(data, callbacks=[counter], verbose=0)
    np.testing.assert_allclose(found, outputs, atol=1e-6)
    assert sum(from_all_ranks(sum(seen))) == EXAMPLES


@pytest.mark.one_stack
def test_predicting_takes_steps_and_uses_up_no_epoch():
    model, _, outputs = shared_model()
    data = shares()
    np.testing.assert_allclose(
        model.predict(data, steps=4, verbose=0), outputs[: 2 * BATCH], atol=1e-6
    )
    np.testing.assert_array_equal(next(iter(data))[0], next(iter(shares()))[0])


@pytest.mark.one_stack
def test_inputs_and_targets_that_were_sharded_apart_stay_in_pairs():
    model, scores, _ = shared_model()
    data = tf.data.Dataset.zip((shares(X), shares(Y)))
    assert model.evaluate(data, verbose=0) == pytest.approx(scores, 1e-5)


@pytest.mark.parametrize("batch_size", [8, case(16, in_ci=False)])
def test_several_outputs_for_examples_of_different_lengths(batch_size):
    texts = [np.arange(1, 2 + number * 5 % 11) for number in range(16)]
    tokens = keras.Input([None], dtype="int64")
    vectors = keras.layers.Embedding(12, 2, mask_zero=True)(tokens)
    outputs = {"each": vectors, "mean": keras.layers.GlobalAveragePooling1D()(vectors)}
    model = seeded(keras.Model(tokens, outputs), 0)
    texts[0] = np.ones(13, int)
    found = model.predict(hvd_rasa.shard(texts, batch_size), verbose=0)
    for number, text in enumerate(texts):
        alone = model(text[None])
        np.testing.assert_allclose(found["mean"][number], alone["mean"][0], atol=1e-6)
        each = np.array(found["each"][number].numpy() if batch_size < 16 else found["each"][number])
        np.testing.assert_allclose(np.stack(each)[: len(text)], alone["each"][0], atol=1e-6)


@pytest.mark.one_stack
@pytest.mark.parametrize(
    ("change", "steps", "message"),
    [
        (lambda data: data.shuffle(3), None, "Shuffle stage"),
        (lambda data: data.cache(), None, "Cache stage"),
        (lambda data: data.map(lambda *x: x, 2, deterministic=False), None, "ParallelMap stage"),
        (lambda data: data.map(lambda x, y: tf.concat([x, x], 0)), None, "one row of every"),
        (lambda data: data, 3, "steps=3"),
    ],
)
def test_an_order_that_cannot_be_restored_is_refused(change, steps, message):
    with pytest.raises(hvd_rasa.HvdRasaError, match=message):
        shared_model()[0].predict(change(shares()), steps=steps, verbose=0)


@pytest.mark.one_stack
def test_outputs_that_depend_on_the_batch_are_refused():
    model = network(0, middle=keras.layers.Lambda(lambda x: x / tf.reduce_max(x)))
    with pytest.raises(hvd_rasa.HvdRasaError, match="depends on the other examples"):
        model.predict(shares(), verbose=0)


class Switchable(keras.layers.Layer):
    mixes, calls = False, 0

    def call(self, x):
        self.calls += 1
        return x / tf.reduce_max(x) if self.mixes else x


def test_predicting_again_traces_nothing():
    model = network(0, middle=(layer := Switchable()))
    first, calls = model.predict(shares(), verbose=0), layer.calls
    np.testing.assert_array_equal(model.predict(shares(), verbose=0), first)
    assert layer.calls == calls


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_model_that_comes_to_depend_on_the_batch_is_refused(run_eagerly):
    model = network(0, middle=(layer := Switchable()))
    model.compile(run_eagerly=run_eagerly)
    model.predict(shares(), verbose=0)
    layer.mixes = True
    if not run_eagerly:
        model.make_predict_function(force=True)
    for _ in range(2):
        with pytest.raises(hvd_rasa.HvdRasaError, match="depends on the other examples"):
            model.predict(shares(), verbose=0)


@several_ranks
@pytest.mark.one_stack
def test_ranks_with_different_weights_are_refused():
    with pytest.raises(hvd_rasa.HvdRasaError, match="hvd_rasa.broadcast"):
        network().predict(shares(), verbose=0)


@several_ranks
@pytest.mark.one_stack
def test_one_rank_may_use_whole_data_by_itself():
    model, scores, outputs = shared_model()
    shares()
    if RANK == RANKS - 1:
        assert model.evaluate(X, Y, verbose=0) == scores
        np.testing.assert_allclose(model.predict(X, verbose=0), outputs, atol=1e-6)
