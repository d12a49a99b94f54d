"""The analysis never passes what needs the whole batch, and passes what models commonly do."""

import pytest
import tensorflow as tf

from hvd_rasa.data_parallel.input.shares import Division
from hvd_rasa.data_parallel.separability import Analysis, Kind
from hvd_rasa.keras_fit.train_step import step_wrapper

keras = tf.keras
WEIGHT = tf.ones([4, 4])


def size_of(x):
    return tf.cast(tf.shape(x)[0], tf.float32)


def attention(x):
    heads = tf.transpose(tf.reshape(x, [tf.shape(x)[0], -1, 2, 2]), [0, 2, 1, 3])
    return tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True)) @ heads


KINDS = {
    Kind.ROWS: [
        lambda x: tf.nn.silu(tf.tensordot(x, WEIGHT, 1)) + tf.random.normal(tf.shape(x)),
        lambda x: x / tf.norm(x, axis=-1, keepdims=True),
        lambda x: tf.concat([x[:, 1:], tf.cumsum(x, 1)[:, ::-1]], 1),
        lambda x: x + tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None],
        lambda x: tf.gather(WEIGHT, tf.argmax(x, -1)),
        lambda x: tf.function(lambda y: tf.reduce_mean(y, 1))(x),
        lambda x: x / tf.sqrt(tf.cast(tf.shape(x)[-1] * tf.shape(x)[1], tf.float32)),
        lambda x: tf.einsum("btd,de->bte", x, WEIGHT),
        attention,
        lambda x: tf.add_n(tf.unstack(tf.transpose(x, [2, 0, 1]))),
        lambda x: tf.transpose(x, [2, 0, 1])[1],
    ],
    Kind.MEAN: [
        lambda x: -0.5 * tf.reduce_mean(x**2) + tf.reduce_mean(x) + 1,
        lambda x: tf.reduce_sum(x) / size_of(x),
    ],
    Kind.SUM: [tf.reduce_sum],
}
INSEPARABLE = [
    lambda x: x - tf.reduce_mean(x, 0),
    lambda x: x / tf.reduce_max(x),
    lambda x: x / size_of(x),
    lambda x: x / tf.cast(tf.shape(x)[0] - 1, tf.float32),
    lambda x: x / x.shape[0],
    lambda x: tf.sqrt(tf.reduce_mean(x)),
    lambda x: tf.reduce_sum(x) / tf.reduce_sum(tf.abs(x)),
    lambda x: tf.reduce_mean(tf.boolean_mask(x, x > 0)),
    lambda x: tf.reduce_sum(x[:, None] - x[None], 1),
    lambda x: tf.matmul(x[:, 0], x[:, 0], transpose_b=True) @ x[:, 0],
    lambda x: x[::-1],
    lambda x: tf.unstack(tf.transpose(x, [2, 1, 0]))[0],
    lambda x: tf.transpose(x[::-1], [2, 0, 1])[1],
    lambda x: tf.transpose(x, [2, 0, 1])[1, ::-1],
    lambda x: tf.transpose(x, [2, 0, 1])[tf.shape(x)[0] % 4],
    lambda x: tf.roll(x, 1, 0),
    lambda x: tf.nn.softmax(x, 0),
    lambda x: tf.nn.softmax(x[:, 0, 0]),
    lambda x: tf.cumsum(x, -3),
    lambda x: tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0]))),
    lambda x: tf.concat([x[1:], x[:1]], 0),
    lambda x: x + tf.cast(tf.range(tf.shape(x)[0]), tf.float32)[:, None, None],
    lambda x: tf.function(lambda y: y - y[0])(x),
    lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x),
    lambda x: tf.ensure_shape(tf.numpy_function(abs, [x], tf.float32), x.shape),
    lambda x: keras.layers.Softmax(axis=0)(x),
    lambda x: keras.layers.Flatten()(x - tf.reduce_mean(x)),
    lambda x: x.numpy(),
]


def kind_of(function, length):
    spec = tf.TensorSpec([None, length, 4])
    return Analysis(lambda given: [function(*given)], [spec], keras.layers.Layer()).results[0]


@pytest.mark.parametrize("length", [3, None])
def test_what_adds_up_is_recognised(length):
    for kind, functions in KINDS.items():
        assert [kind_of(function, length) for function in functions] == [kind] * len(functions)


@pytest.mark.parametrize("length", [3, None])
def test_nothing_else_passes(length):
    passed = [n for n, each in enumerate(INSEPARABLE) if kind_of(each, length) < Kind.UNKNOWN]
    assert passed == []


class Metric(keras.metrics.Metric):
    def __init__(self, update):
        super().__init__()
        self.value, self.update = self.add_weight(name="v", shape=(), initializer="zeros"), update

    def update_state(self, y, outputs, sample_weight=None):
        self.update(self.value, outputs)

    def result(self):
        return tf.identity(self.value)


@pytest.mark.parametrize(
    ("metric", "adds_up"),
    [
        (keras.metrics.AUC, True),
        (lambda: lambda y, outputs: tf.abs(y - outputs)[:, 0], True),
        (lambda: Metric(lambda value, x: value.assign_add(tf.reduce_sum(x))), True),
        (lambda: lambda y, outputs: tf.reduce_max(outputs), False),
        (lambda: Metric(lambda value, x: value.assign(tf.reduce_sum(x))), False),
        (lambda: Metric(lambda value, x: value.assign(value / 2 + tf.reduce_sum(x))), False),
        (lambda: Metric(lambda value, x: value.assign_add(1.0)), False),
    ],
)
def test_a_metric_must_add_up(metric, adds_up):
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input([None, 4]), *layers])
    model.compile("sgd", "mse", metrics=[metric()])

    def forward(given):
        outputs = model(given[0], training=True)
        model.compute_metrics(given[0], given[1], outputs, None)
        return [outputs]

    analysis = Analysis(forward, [tf.TensorSpec([None, 3, 4])] * 2, model)
    assert analysis.results == [Kind.ROWS] and (analysis.effects is Kind.FREE) == adds_up


class Attending(keras.layers.Layer):
    def build(self, shape):
        self.attention = keras.layers.MultiHeadAttention(2, 2)

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=True)


@pytest.mark.parametrize(
    ("middle", "is_masked", "loss", "kind"),
    [
        (lambda: keras.layers.Dense(4, activity_regularizer="l2"), False, "mse", Kind.MEAN),
        (Attending, False, lambda y, x: tf.reduce_mean(abs(y - x)), Kind.MEAN),
        (lambda: keras.layers.Dense(4), True, lambda y, x: abs(y - x)[..., 0], Kind.QUOTIENT),
    ],
)
def test_common_models_train_on_shares(middle, is_masked, loss, kind):
    """The whole batch would give the same result, so only this shows that they keep their speed."""
    embedding = keras.layers.Embedding(9, 4, mask_zero=is_masked, embeddings_regularizer="l2")
    model = keras.Sequential([keras.Input([None], dtype="int32"), embedding, middle()])
    model.compile("sgd", loss, metrics=["accuracy"])
    batch = (tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None, 4]))
    assert step_wrapper(model)._way(batch, Division(1, False)) is kind
