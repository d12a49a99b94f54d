"""The links after the reduction, in one process."""

import numpy as np
import pytest
import tensorflow as tf

from hvd_rasa import HvdRasaError
from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.compat.optimizers import build_optimizer, optimizer_state
from hvd_rasa.data_parallel.update.chain import (
    Gradient,
    IfFinite,
    Reduced,
    apply_update,
    is_not_finite,
)

WAYS = ["host", "eager", "graph", "xla"]


def train(outcomes, way):
    """A dot is an update, an x is one that is not finite, and a space is one with no examples."""
    updates = tf.Variable(0, dtype=tf.int64)
    guard = IfFinite(lambda _: updates.assign_add(1), lambda: updates, shown=False)

    def step(flags, weight):
        guard(Reduced(None, flags, weight))

    if way in ("graph", "xla"):
        step = tf.function(step, jit_compile=way == "xla")
    convert = np.asarray if way == "host" else tf.constant
    for outcome in outcomes:
        step(convert([False, outcome == "x"]), convert(float(outcome != " ")))
    guard.end_training()
    return int(updates)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("outcomes", ["", ". ..", ".xxxx.xxxx.", "....x"])
def test_bad_batches_are_passed_over(outcomes, way):
    assert train(outcomes, way) == outcomes.count(".")


# In a graph, the error would end this process.
@pytest.mark.parametrize("way", ["host", "eager", "xla"])
@pytest.mark.parametrize("outcomes", ["x", ".x", ".xxx", ".....x x", ".xxxxx."])
def test_weights_that_have_diverged_are_no_success(outcomes, way):
    where = "" if way == "xla" else " on rank 1"
    with pytest.raises(HvdRasaError, match=f"in a row.*not finite{where}. Lower the learning rate"):
        train(outcomes, way)


@pytest.mark.parametrize(("value", "is_bad"), [(6e4, False), (1e20, True), (np.nan, True)])
def test_a_gradient_whose_square_overflows_is_not_finite(value, is_bad):
    halves = tf.fill([3], tf.constant(6e4, tf.float16))
    assert bool(is_not_finite([halves, tf.constant([value])])) == is_bad


@pytest.mark.parametrize("kind", [keras.optimizers.Adam, keras.optimizers.AdamW])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_the_fused_adam_is_keras(kind, amsgrad):
    def train_by(apply):
        random, make = np.random.default_rng(0), keras.Variable if KERAS_3 else tf.Variable
        weights = [make(np.float32(random.normal(size=x))) for x in [(3, 4), (5,)]]
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        options = {"beta_2": 0.98, "epsilon": 0.01, "weight_decay": 0.1, "global_clipnorm": 2.0}
        optimizer = kind(rate, amsgrad=amsgrad, **options)
        build_optimizer(optimizer, weights)
        step = tf.function(lambda values: apply(optimizer, values, weights) and None)
        for _ in range(4):
            values = [tf.constant(random.normal(size=x.shape), tf.float32) for x in weights]
            step(values)
        kinds = {op.type for op in step.get_concrete_function(values).graph.get_operations()}
        return kinds, np.hstack([np.ravel(x) for x in [*weights, *optimizer_state(optimizer)]])

    kinds, ours = train_by(lambda x, values, weights: apply_update(x, Gradient(values, weights)))
    _, theirs = train_by(lambda x, *pair: x.apply_gradients(zip(*pair)) is None)
    assert ("ResourceApplyAdam" in kinds) != amsgrad
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
