"""A resume is of the same job, and ends as if it had never been stopped."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from hvd_rasa import callbacks
from hvd_rasa.compat.layers import global_seed
from tests.data_parallel.on_ranks.losses import Largest
from tests.data_parallel.on_ranks.problem import (
    RANK,
    X,
    Y,
    assert_same_weights,
    case,
    distributed,
    from_all_ranks,
    keras,
    network,
    shares,
)


class Stopped(Exception):
    pass


class Stop(keras.callbacks.Callback):
    def __init__(self, epoch, batch):
        super().__init__()
        self.place = epoch, batch

    def on_epoch_begin(self, epoch, logs=None):
        self.now = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.now, batch) == self.place:
            raise Stopped


class Cyclic(keras.callbacks.Callback):
    """Has state of many kinds, and would fail on a batch that has no logs."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.count, self.recent = factor, 0, collections.deque(maxlen=3)
        self.seen = {"epochs": [], "total": np.zeros(2)}

    def on_train_batch_end(self, batch, logs=None):
        assert "loss" in logs
        self.count += 1
        self.recent.append(self.count)
        if self.count % 2 == 0:
            self.factor.assign(1 + sum(self.recent) % 7 / 10)

    def on_epoch_end(self, epoch, logs=None):
        self.seen["epochs"].append(epoch)
        self.seen["total"] += logs["loss"]
        self.model.optimizer.learning_rate = 0.02 / (1 + self.seen["total"][0])


@pytest.fixture
def folder(tmp_path):
    return from_all_ranks(tmp_path)[0]


def full_fit(folder, data, metrics, *more):
    model, factor = network(0), tf.Variable(1.0, trainable=False)

    def loss(y, prediction):
        return factor * tf.reduce_mean(tf.square(y - prediction), -1)

    model.compile(distributed(keras.optimizers.Adam(0.02, name="adam")), loss, metrics=metrics())
    own = [Cyclic(factor), keras.callbacks.LearningRateScheduler(lambda _, rate: 0.9 * float(rate))]
    given = [callbacks.Snapshots(folder, 1e-9), *(own if RANK == 0 else []), *more]
    return model, model.fit(data(), epochs=3, callbacks=given, verbose=0).history


def of_unknown_length():
    return shares(tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True))


def own_batches():
    """With 9 in an epoch, the second epoch starts within an update."""
    return tf.data.Dataset.from_tensor_slices((X[RANK::4][:27], Y[RANK::4][:27])).batch(3)


@pytest.mark.parametrize(
    ("data", "metrics", "stop"),
    [
        case(shares, lambda: ["mae"], 3, in_ci=False),
        case(of_unknown_length, lambda: ["mae", Largest()], 3, in_ci=True),
        case(own_batches, lambda: ["mae"], 5, in_ci=False),
    ],
)
def test_callbacks_variables_and_logs_go_on_as_if_never_stopped(folder, data, metrics, stop, capfd):
    expected, logs = full_fit(folder / "whole", data, metrics)
    with pytest.raises(Stopped):
        full_fit(folder / "stopped", data, metrics, Stop(1, stop))
    model, history = full_fit(folder / "stopped", data, metrics)
    assert ("Resuming from epoch 2, step 3" in capfd.readouterr().err) == (RANK == 0)
    assert_same_weights(model, expected, 1e-6)
    for name in logs:
        np.testing.assert_allclose(history[name], logs[name], 1e-5)


def scaled(factor):
    return lambda y, prediction: factor * tf.reduce_mean(tf.square(y - prediction), -1)


def small_fit(
    folder, *more, loss=None, activation="tanh", kernel=None, rate=0.1, held_out=0, **options
):
    """Unseeded, so that its fresh weights differ each time."""
    layers = [keras.Input([4]), keras.layers.Dense(3, activation), keras.layers.Dense(2)]
    model = keras.Sequential(layers)
    if kernel is not None:
        layers[1].kernel.assign(tf.fill([4, 3], kernel))
    model.compile(
        distributed(keras.optimizers.SGD(name="sgd")),
        loss or scaled(1),
        run_eagerly=True,
        **options,
    )
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: rate)
    given = [callbacks.Snapshots(folder, 1e-9), schedule, *more]
    validation = tf.data.Dataset.from_tensors((X + held_out, Y))
    model.fit(shares((X[:52], Y[:52])), validation_data=validation, callbacks=given, verbose=0)


CHANGES = {
    "nothing": ({}, {}, None),
    "same loaded weights": ({"kernel": 0.1}, {"kernel": 0.1}, None),
    "loss": ({"loss": "mse"}, {"loss": "mae"}, "code or loss"),
    "loss setting": (
        {"loss": keras.losses.Huber(1)},
        {"loss": keras.losses.Huber(2)},
        "code or loss",
    ),
    "constant in the loss": ({}, {"loss": scaled(-1)}, "code or loss"),
    "loss weights": ({}, {"loss_weights": [2.0]}, "code or loss"),
    "activation": ({}, {"activation": "relu"}, "code or loss"),
    "loaded weights": ({"kernel": 0.1}, {"kernel": 0.2}, "starting weights"),
    "validation": ({}, {"held_out": 1}, "data's contents"),
    "schedule": ({}, {"rate": 0.2}, "callback LearningRateScheduler"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_the_same_job_resumes(folder, change, capfd, unseeded):
    before, after, named = CHANGES[change]
    with pytest.raises(Stopped):
        small_fit(folder, Stop(0, 1), **before)
    with pytest.raises(Stopped):
        small_fit(folder, Stop(0, 2), **after)
    if RANK == 0:
        expected = (
            f"starts afresh: its {named} changed" if named else "Resuming from epoch 1, step 1"
        )
        assert expected in capfd.readouterr().err


@pytest.fixture
def unseeded():
    assert global_seed() is None, "run this suite before any that sets a seed"


def test_a_second_fit_of_the_same_kind_does_not_resume_from_the_firsts_end(folder, capfd):
    for _ in range(2):
        small_fit(folder)
    assert "Resuming" not in capfd.readouterr().err
    assert RANK or len(list(folder.glob("*.snapshot"))) == 2  # Neither model has been saved yet.
