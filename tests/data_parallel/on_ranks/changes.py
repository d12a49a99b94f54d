"""What a user's code changes on one rank reaches all, and ranks never train apart in silence."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.compat import KERAS_3
from tests.data_parallel.on_ranks.problem import (
    BATCH,
    RANK,
    RANKS,
    X,
    Y,
    assert_same_weights,
    distributed,
    from_all_ranks,
    gradients_of,
    keras,
    network,
    several_ranks,
    shares,
)

pytestmark = several_ranks
LAST = RANKS - 1


def sgd():
    return keras.optimizers.SGD(0.05, momentum=0.9)


class Meddler(keras.callbacks.Callback):
    """Changes a variable in the loss's closure, the rate and the weights, in every kind of hook."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def on_train_begin(self, logs=None):
        self.factor.assign(0.5)

    def on_epoch_begin(self, epoch, logs=None):
        self.factor.assign_add(0.25)

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.02 + 0.005 * batch

    def on_train_batch_end(self, batch, logs=None):
        self.clip()

    @tf.function
    def clip(self):
        kernel = self.model.trainable_variables[0]
        kernel.assign(tf.clip_by_value(kernel, -0.4, 0.4))

    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([0.9 * weight for weight in self.model.get_weights()])

    def on_train_end(self, logs=None):
        self.on_epoch_end(0)


def fit_both(callbacks_for, on_rank, epochs=2, **options):
    models = []
    for is_plain in (False, True):
        model, factor = network(0), tf.Variable(1.0, trainable=False)

        def loss(y, prediction, factor=factor):
            return factor * tf.reduce_mean(tf.square(y - prediction), -1)

        model.compile(sgd() if is_plain else distributed(sgd(), 1), loss, **options)
        whole = tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)
        data = whole if is_plain else shares(micro_batches=1, shuffle=False)
        given = callbacks_for(factor) if is_plain or on_rank in (RANK, "all") else []
        model.fit(data, epochs=epochs, callbacks=given, verbose=0)
        models.append(model)
    assert_same_weights(*models)
    return models


@pytest.mark.parametrize("on_rank", [0, pytest.param("all", marks=pytest.mark.one_stack)])
def test_a_callback_changes_variables_at_every_moment(on_rank):
    """An epoch's last batch is rank 0's alone, so the others learn of changes while in `flush`."""
    fit_both(lambda factor: [Meddler(factor)], on_rank)


@pytest.mark.one_stack
def test_a_rate_is_reduced_on_the_last_rank_only():
    def plateau(_):
        return [keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=100)]

    ours, _ = fit_both(plateau, LAST, epochs=3)
    assert float(ours.optimizer.learning_rate.numpy()) == pytest.approx(0.0005)


@pytest.mark.one_stack
def test_a_stop_on_one_rank_comes_before_the_next_update():
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 2

    ours, _ = fit_both(lambda _: [Stop()], LAST)
    assert int(ours.optimizer.iterations) == 3


def test_ranks_that_run_out_within_an_execution_still_get_the_change():
    class Zero(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.trainable_variables[1].assign(tf.zeros(5))

    model = network(0)
    model.compile(distributed(sgd(), 1), "mse", steps_per_execution=3)
    count = 8 if RANK == 0 else 4
    model.fit(X[:count], Y[:count], 1, 2, verbose=0, callbacks=[Zero()] if RANK == 0 else [])
    assert int(model.optimizer.iterations) == 16 and not model.get_weights()[1].any()


def test_a_rate_set_on_one_rank_of_an_own_loop_holds_for_that_update():
    weight, optimizer = tf.Variable(0.0), distributed(keras.optimizers.SGD(1.0), 1)
    step = tf.function(lambda: optimizer.apply_gradients([(tf.constant(-1.0), weight)]))
    for rate, setter in [(1.0, None), (10.0, LAST), (10.0, None), (100.0, 0)]:
        if setter == RANK:
            optimizer.learning_rate = rate
        step()
    assert float(weight) == 121


@pytest.mark.parametrize("flushes", [True, False])
@pytest.mark.one_stack
def test_drift_in_an_own_loop_is_found_with_no_callback(flushes):
    model, optimizer = network(0), distributed("sgd", 1)
    optimizer.apply_gradients(gradients_of(model, X, Y))
    if RANK == LAST:
        model.trainable_variables[3].assign_add([0, 0.01])
    with pytest.raises(hvd_rasa.HvdRasaError, match="drifted apart: .*bias.*broadcast"):
        for _ in range(1 if flushes else 10):
            optimizer.flush() if flushes else optimizer.apply_gradients(gradients_of(model, X, Y))


def test_a_loaded_or_recompiled_model_still_trains_as_one(tmp_path):
    path = str(tmp_path / ("model.keras" if KERAS_3 else "model.h5"))
    models = []
    for is_plain in (False, True):
        whole = tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)
        data = whole if is_plain else shares(shuffle=False)
        model = network(0)
        model.compile(sgd() if is_plain else distributed(sgd()), keras.losses.MeanSquaredError())
        model.fit(data, verbose=0)
        model.save(path)
        model = keras.models.load_model(path)
        model.fit(data, verbose=0)
        model.compile("adam", "mae")
        model.fit(data, verbose=0)
        models.append(model)
    assert_same_weights(*models)


def test_an_own_step_with_a_plain_optimizer_is_refused():
    class OwnStep(keras.Model):
        def train_step(self, data):
            self.optimizer.apply_gradients(gradients_of(self, *data))
            return {"loss": tf.zeros(())}

    model = network(0, kind=OwnStep)
    model.compile("sgd")
    with pytest.raises(hvd_rasa.HvdRasaError, match="training alone.*Wrap the optimizer"):
        model.fit(shares().map(lambda x, y: (x, y)), verbose=0)
    assert int(model.optimizer.iterations) == 1


def test_adapting_to_a_share_is_refused():
    with pytest.raises(hvd_rasa.HvdRasaError, match="Normalization.adapt.*whole data"):
        keras.layers.Normalization().adapt(shares().map(lambda x, y: x))


@pytest.mark.parametrize("style", ["fit", "by_hand"])
def test_ranks_with_one_seed_draw_different_masks(style):
    class Recorded(keras.layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight(name="seen", shape=[64], trainable=False)

        def call(self, x):
            self.seen.assign(x[0])
            return x

    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dropout(0.5), Recorded(), keras.layers.Dense(1)]
    model, ones = keras.Sequential([keras.Input([64]), *layers]), np.ones((2 * RANKS, 64), "f")
    if style == "fit":
        model.compile(distributed("sgd", 1), "mse")
        model.fit(ones, ones[:, 0], verbose=0)
    else:
        hvd_rasa.broadcast(model)
        model(ones, training=True)
    masks = from_all_ranks(layers[1].seen.numpy())
    assert len({mask.tobytes() for mask in masks}) == RANKS and set(masks[0]) == {0, 2}


@pytest.mark.one_stack
def test_a_gradient_too_large_for_float16_is_sent_whole():
    weight, optimizer = (
        tf.Variable([0.0, 0.0]),
        distributed(keras.optimizers.SGD(1.0), 1, compression="float16"),
    )
    tf.function(lambda g: optimizer.apply_gradients([(g, weight)]))(tf.constant([6e5, 1.0]))
    np.testing.assert_allclose(weight.numpy(), [-6e5, -1], 1e-6)


@pytest.mark.one_stack
def test_a_fit_that_ends_in_skipped_updates_is_no_success():
    model = network(0)
    model.compile(distributed(keras.optimizers.SGD(1e30), 1), "mse")
    with pytest.raises(hvd_rasa.HvdRasaError, match="ended with 3 skipped updates"):
        model.fit(shares((X[: 4 * BATCH], Y[: 4 * BATCH]), 1), verbose=0)
