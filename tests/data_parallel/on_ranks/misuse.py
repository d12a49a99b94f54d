"""Misuse that needs several ranks. Each rank gets the same error, and none waits."""

import pytest
import tensorflow as tf

import hvd_rasa
from tests.data_parallel.on_ranks.problem import (
    RANK,
    X,
    Y,
    distributed,
    gradients_of,
    keras,
    network,
    several_ranks,
    shares,
)

pytestmark = several_ranks


def refused(message):
    return pytest.raises(hvd_rasa.HvdRasaError, match=message)


def test_a_loop_whose_ranks_start_apart():
    with refused("start from different weights.*hvd_rasa.broadcast"):
        distributed("sgd", 1).apply_gradients(gradients_of(network(), X, Y))


def test_ranks_with_different_models():
    model = network(middle=keras.layers.Dense(3 + RANK))
    model.compile(distributed("sgd"), "mse")
    with refused(r"different models: where rank 0 has float32\[5, 3\]"):
        model.fit(shares(), verbose=0)


def test_ranks_with_different_passes():
    with refused("`backward_passes_per_step` must be the same on all ranks"):
        distributed("sgd", 1 + RANK)


def test_fit_under_xla():
    model = network()
    model.compile(distributed("sgd"), "mse", jit_compile=True)
    with refused("inside an XLA-compiled step"):
        model.fit(shares(), verbose=0)


def test_batch_norm_under_xla():
    model = network(middle=hvd_rasa.SyncBatchNormalization())
    with refused("inside an XLA-compiled step"):
        tf.function(lambda x: model(x, training=True), jit_compile=True)(X)


def test_synchronised_batch_norm_with_uneven_batches():
    model = network(middle=hvd_rasa.SyncBatchNormalization())
    model.compile(distributed("sgd", 1), "mse")
    with refused("even=True"):
        model.fit(X[: 2 + RANK], Y[: 2 + RANK], batch_size=1, verbose=0)


def test_a_weight_given_too_late_for_synchronised_batch_norm():
    model = network(0, middle=hvd_rasa.SyncBatchNormalization())
    with refused("hvd_rasa.weighted"):
        distributed("sgd", 1).apply_gradients(gradients_of(model, X, Y), weight=1 + RANK)
