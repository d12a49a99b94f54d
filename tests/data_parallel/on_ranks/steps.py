"""On input from `shard`, any step gives plain Keras's weights, state and logs, on every rank."""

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
    case,
    distributed,
    keras,
    seeded,
    several_ranks,
    shares,
)

COUNT = 2 * BATCH + 1  # The last batch leaves all ranks but one with nothing.
DATA = (X[:COUNT], Y[:COUNT])


class Trainer(keras.Model):
    """It has no `call`, and its `head` is not built until the first step."""

    def __init__(self, step, wrap, seed, middle=None):
        super().__init__()
        layers = [
            keras.layers.Dense(5, "tanh"),
            *([middle()] if middle else []),
            keras.layers.Dense(2),
        ]
        self.net = seeded(keras.Sequential([keras.Input([4]), *layers]), seed)
        start = keras.initializers.RandomNormal(0, 0.5, seed=seed + 1)
        self.head = keras.layers.Dense(1, "softplus", kernel_initializer=start)
        self.first, self.second = (wrap(keras.optimizers.SGD(0.05, 0.5)) for _ in range(2))
        self.memory = self.add_weight(
            name="memory", shape=[2], initializer="zeros", trainable=False
        )
        self.noise = tf.random.Generator.from_seed(seed)
        self.run_step = step

    def train_step(self, data):
        return {"loss": self.run_step(self, *data)}

    def descend(self, tape, loss, optimizer=None, *layers):
        weights = [x for layer in layers or (self.net, self.head) for x in layer.trainable_weights]
        (optimizer or self.first).apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss


def gradient_penalty(model, x, y):
    with tf.GradientTape() as tape:
        mix = model.noise.uniform([tf.shape(x)[0], 1]) * x
        with tf.GradientTape() as inner:
            inner.watch(mix)
            score = model.head(model.net(mix, training=True))
        squares = tf.reduce_sum(inner.gradient(score, mix) ** 2, 1)
        loss = tf.reduce_mean((tf.sqrt(squares + 0.01) - 1) ** 2)
        loss += tf.reduce_mean(score)
    return model.descend(tape, loss)


def gan(model, x, y):
    """Three updates. The last is by a tape from before the others changed the weights."""
    with tf.GradientTape() as early:
        fooled = -tf.reduce_mean(model.head(model.net(x, training=True)))
    for _ in range(2):
        with tf.GradientTape() as tape:
            scores = model.head(tf.concat([model.net(x, training=True), y], 0))
            fake, real = tf.split(scores, 2)
            loss = tf.reduce_mean(fake) - tf.reduce_mean(real)
        model.descend(tape, loss, model.second, model.head)
    return model.descend(early, fooled, model.first, model.net)


def own_state(model, x, y):
    """A loss for each example, gradients that are clipped, and a moving average of the outputs."""
    with tf.GradientTape() as tape:
        outputs = model.net(x, training=True)
        each = tf.reduce_sum((outputs - y - model.memory) ** 2, 1) + model.head(y)[:, 0]
    weights = model.net.trainable_weights
    gradients, norm = tf.clip_by_global_norm(tape.gradient(each, weights), 3.0)
    model.first.apply_gradients(zip(gradients, weights))
    model.memory.assign(0.9 * model.memory + 0.1 * tf.reduce_max(outputs, 0))
    return norm


def siamese(model, x, y):
    with tf.GradientTape() as tape:
        one, other = (model.net(view, training=True) for view in (x, x[:, ::-1]))
        scores = tf.matmul(one, other, transpose_b=True) + model.head(y)
        loss = tf.reduce_mean(tf.reduce_logsumexp(scores, 1) - tf.linalg.diag_part(scores))
    return model.descend(tape, loss)


def in_loops(model, x, y):
    @tf.function(autograph=False)
    def scored(outputs):
        return model.head(outputs)

    with tf.GradientTape() as tape:
        model.head.built or model.head.build(y.shape)
        body = lambda n, total: [n + 1, model.net(x + tf.reduce_sum(total, 1, True))]  # noqa: E731
        total = tf.while_loop(lambda n, _: n < 2, body, [0, model.net(x)])[1]
        loss = tf.reduce_mean(scored(total))
    return model.descend(tape, loss)


def with_jacobian(model, x, y):
    with tf.GradientTape() as tape:
        with tf.GradientTape() as inner:
            inner.watch(x)
            outputs = model.net(x)
        loss = tf.reduce_mean(inner.batch_jacobian(outputs, x) ** 2 + model.head(outputs)[:, None])
    return model.descend(tape, loss)


def batch_norm():
    return keras.layers.BatchNormalization(momentum=0.8, epsilon=0.1)


STEPS = {
    "gradient_penalty": (gradient_penalty, None),
    "gan": (gan, None),
    "own_state": (own_state, None),
    "in_loops": (in_loops, None),
    "with_jacobian": (with_jacobian, None),
    "siamese": (siamese, batch_norm),
    "penalty_with_batch_norm": (gradient_penalty, batch_norm),
}
IN_CI = [("gradient_penalty", 1), ("own_state", 2)] if KERAS_3 else [("siamese", 1)]


def trained(step, passes, middle=None, is_plain=False, **options):
    wrap = (lambda x: x) if is_plain else (lambda x: distributed(x, passes))
    model = Trainer(step, wrap, 0 if is_plain else RANK, middle)
    model.compile(**options)
    whole = tf.data.Dataset.from_tensor_slices(DATA).batch(BATCH)
    data = whole if is_plain else shares(DATA, passes, shuffle=False)
    return model, model.fit(data, epochs=2, verbose=0).history["loss"]


def compare(name, passes, **options):
    (ours, logs), (plain, expected) = (
        trained(STEPS[name][0], passes, STEPS[name][1], is_plain, **options)
        for is_plain in (False, True)
    )
    for part in ("net", "head"):
        assert_same_weights(getattr(ours, part), getattr(plain, part))
    np.testing.assert_allclose(ours.memory.numpy(), plain.memory.numpy(), atol=1e-5)
    np.testing.assert_allclose(logs, expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        case(name, passes, in_ci=(name, passes) in IN_CI)
        for name, (_, middle) in STEPS.items()
        for passes in ((1,) if middle else (1, 2))
    ],
)
def test_a_step_of_the_users(name, passes):
    compare(name, passes)


@pytest.mark.parametrize(
    ("name", "passes"),
    [("gan", 2), case("gradient_penalty", 2, in_ci=False), case("siamese", 1, in_ci=False)],
)
def test_an_eager_step(name, passes):
    compare(name, passes, run_eagerly=True)


@pytest.mark.parametrize("passes", [case(1, in_ci=False), 2])
def test_a_rank_computes_only_its_micro_batches_and_with_the_same_dropout(passes):
    """The output is the weight times the mask, so a recomputed mask shows in the gradient."""
    seen = []

    class Noted(keras.layers.Dense):
        def call(self, x):
            seen.append(tf.executing_eagerly() and len(x))
            return super().call(x)

    def step(model, x, y):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(model.masked(x[:, :1] * 0 + 1, training=True))
        (slope,) = tape.gradient(total, model.masked.trainable_weights)
        return tf.abs(tf.reduce_sum(slope) - total) + 1 / total

    model = Trainer(step, lambda x: distributed(x, passes), 0)
    layers = [Noted(50, use_bias=False, kernel_initializer="ones"), keras.layers.Dropout(0.5)]
    model.masked = keras.Sequential([keras.Input([1]), *layers])
    model.compile(run_eagerly=True)
    data = hvd_rasa.shard((X[: 4 * RANKS], Y[: 4 * RANKS]), 4 * RANKS, passes)
    assert model.fit(data, verbose=0).history["loss"][0] < 0.01
    assert set(filter(None, seen)) == {4 // passes}


@pytest.mark.parametrize("passes", [case(1, in_ci=False), case(2, in_ci=KERAS_3)])
def test_a_step_is_a_global_batch_for_callbacks_and_steps_per_epoch(passes):
    class Count(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.1 / (2 + batch)

    models = []
    whole = tf.data.Dataset.from_tensor_slices(DATA).batch(BATCH)
    for data, wrap in ((shares(DATA, passes, shuffle=False), distributed), (whole, lambda x, _: x)):
        models.append(seeded(keras.Sequential([keras.Input([4]), keras.layers.Dense(2)]), 0))
        models[-1].compile(wrap(keras.optimizers.SGD(0.1), passes), "mse")
        models[-1].fit(data.repeat(), steps_per_epoch=4, epochs=2, callbacks=[Count()], verbose=0)
    assert_same_weights(*models)


@several_ranks
@pytest.mark.one_stack
def test_a_step_that_gathers_by_itself_is_refused():
    with pytest.raises(hvd_rasa.HvdRasaError, match="calls allgather.*whole batch already"):
        trained(
            lambda model, x, y: own_state(model, hvd_rasa.allgather(x)[: len(y)], y),
            1,
            run_eagerly=True,
        )


@several_ranks
@pytest.mark.one_stack
def test_a_step_that_differs_by_rank_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="different losses"):
        trained(lambda model, x, y: own_state(model, x, y + RANK**2), 1, run_eagerly=True)
