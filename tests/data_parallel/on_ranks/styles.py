"""Each way of calling the optimizer gives plain Keras's weights."""

import functools

import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.compat import KERAS_3
from tests.data_parallel.on_ranks.problem import (
    EPOCHS,
    UPDATES,
    assert_same_weights,
    case,
    distributed,
    gradients_of,
    keras,
    network,
    shares,
    train_plainly,
)

OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05, momentum=0.9),
    "adam": lambda: keras.optimizers.Adam(0.01),
    "lars": lambda: hvd_rasa.LARS(
        hvd_rasa.PolynomialDecayWithWarmup(2.0, UPDATES, 4), 0.9, 0.01, trust_coefficient=0.02
    ),
}


class OwnStep(keras.Model):
    def train_step(self, data):
        self.optimizer.apply_gradients(gradients_of(self, *data))
        return {"examples": tf.shape(data[0])[0]}


def fit(optimizer, kind=keras.Model, **options):
    model = network(kind=kind)
    model.compile(optimizer, "mse", **options)
    model.fit(shares(), epochs=EPOCHS, verbose=0)
    return model


def by_hand(optimizer, make_epoch):
    model = network()
    hvd_rasa.broadcast(model, optimizer)

    def step(x, y):
        optimizer.apply_gradients(gradients_of(model, x, y), weight=tf.shape(x)[0])

    data = shares()
    epoch = make_epoch(step, data, optimizer.flush)
    for _ in range(EPOCHS):
        epoch()
    return model


def eager(step, data, flush):
    return lambda: ([step(*batch) for batch in data], flush())


def in_function(step, data, flush):
    return eager(tf.function(step, input_signature=data.element_spec), data, flush)


def in_cond_in_while_loop(step, data, flush):
    @tf.function(autograph=False)
    def epoch(batches):
        def body(_):
            batch = batches.get_next_as_optional()
            tf.cond(batch.has_value(), lambda: step(*batch.get_value()), lambda: None)
            return [batch.has_value()]

        tf.while_loop(lambda going: going, body, [True])
        flush()

    return lambda: epoch(iter(data))


STYLES = {
    "fit": fit,
    "fit_eagerly": functools.partial(fit, run_eagerly=True),
    "steps_per_execution": functools.partial(fit, steps_per_execution=3),
    "custom_train_step": functools.partial(fit, kind=OwnStep),
    "eager_loop": functools.partial(by_hand, make_epoch=eager),
    "function": functools.partial(by_hand, make_epoch=in_function),
    "cond_in_while_loop": functools.partial(by_hand, make_epoch=in_cond_in_while_loop),
}


@functools.cache
def reference(name):
    return train_plainly(network(seed=0), OPTIMIZERS[name]())


@pytest.mark.parametrize(
    ("style", "name"),
    [
        case(style, name, in_ci=(row + KERAS_3) % len(OPTIMIZERS) == column)
        for row, style in enumerate(STYLES)
        for column, name in enumerate(OPTIMIZERS)
    ],
)
def test_uneven_shares_give_the_weights_of_one_process(style, name):
    optimizer = distributed(OPTIMIZERS[name]())
    assert_same_weights(STYLES[style](optimizer), reference(name))
    assert int(optimizer.iterations.numpy()) == UPDATES
