"""Functional models with their data, and plain Keras's training as the reference."""

import functools

import numpy as np
import tensorflow as tf

from hvd_rasa.compat import KERAS_3, keras

layers = keras.layers
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def sgd():
    return keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=1.0, name="sgd")


def seeded(model, spread=0.4):
    random = np.random.default_rng(1)
    for weight in model.weights:
        weight.assign(random.normal(0, spread, weight.shape).astype("f"))
    return model


def plain_updates(model, optimizer, batches, run_eagerly=True, **options):
    """The weights at the end, and each update's logs."""
    model.compile(optimizer, run_eagerly=run_eagerly, **options)
    logs = []
    for batch in batches:
        model.reset_metrics()
        logs.append(model.train_on_batch(*batch, return_dict=True))
    return model.get_weights(), logs


class Interruption(Exception):
    pass


class Interrupt(keras.callbacks.Callback):
    """Ends a fit after so many updates. Snapshots save no attribute that is a function."""

    def __init__(self, updates):
        super().__init__()
        self.next_update = functools.partial(next, iter(range(updates)), None)

    def on_train_batch_begin(self, batch, logs=None):
        if self.next_update() is None:
            raise Interruption


class Restraint(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * tf.reduce_mean(tf.square(tf.cast(x, tf.float32))))
        return x + 0


def tangle():
    """Every kind of connection: each layer's name or comment says which."""
    numbers, words = keras.Input([3], name="numbers"), keras.Input([None], dtype="int32")
    block_input = keras.Input([4])
    innermost = keras.Sequential([keras.Input([4]), layers.Dense(4, "tanh"), Restraint()])
    block = keras.Model(block_input, block_input + innermost(block_input), name="used_twice")
    shared = layers.Dense(4, "tanh", kernel_regularizer="l2", name="shared")
    skip = layers.Dense(4, name="skip")(numbers)
    embedded = layers.Embedding(7, 4, mask_zero=True, name="masked")(words)
    x = block(shared(skip))
    early = layers.Dense(1, "sigmoid", name="early")(x)
    x = layers.Dense(4, trainable=False, name="frozen")(x * early)
    x = layers.Add()([x, layers.GlobalAveragePooling1D()(layers.Dense(4)(embedded))])
    x = shared(block(x)) * 2 + skip
    outputs = [
        layers.Dense(3, "softmax", name="kind")(x),
        early,
        layers.Dense(7, name="tags")(embedded),
    ]
    return seeded(keras.Model([numbers, words], outputs))


TANGLE_OPTIONS = {
    "loss": ["sparse_categorical_crossentropy", "binary_crossentropy", LOSS],
    "loss_weights": [1.0, 0.5, 2.0],
    "metrics": {"kind": ["accuracy"]},
}


def padded(random, rows, vocabulary):
    ids = random.integers(1, vocabulary, (rows, random.integers(2, 7)), dtype=np.int32)
    return ids * (np.arange(ids.shape[1]) < random.integers(1, ids.shape[1] + 1, (rows, 1)))


def tangle_batches():
    random = np.random.default_rng(0)
    for rows in (9, 1, 7):
        words = padded(random, rows, 7)
        x = [random.normal(size=(rows, 3)).astype("f"), words]
        shapes = [(3, (rows,)), (2, (rows, 1)), (7, words.shape)]
        yield x, [random.integers(classes, size=shape) for classes, shape in shapes]


def translator(vocabulary=11, width=8):
    """An encoder-decoder Transformer, whose two halves share their embedding."""
    source, target = (keras.Input([None], dtype="int32", name=x) for x in ("source", "target"))
    embed = layers.Embedding(vocabulary, width, mask_zero=True)

    def add_and_norm(x, change):
        return layers.LayerNormalization(epsilon=1e-3)(layers.Add()([x, change]))

    def attend(x, to, **options):
        return add_and_norm(x, layers.MultiHeadAttention(2, width // 2)(x, to, **options))

    def feed_forward(x):
        return add_and_norm(x, layers.Dense(width)(layers.Dense(2 * width, "relu")(x)))

    memory, x = embed(source), embed(target)
    for _ in range(2):
        memory = feed_forward(attend(memory, memory))
    for _ in range(2):
        x = feed_forward(attend(attend(x, x, use_causal_mask=True), memory))
    inputs = {"source": source, "target": target}
    return seeded(keras.Model(inputs, layers.Dense(vocabulary)(x)))


def translator_batches():
    random = np.random.default_rng(0)
    for rows in (8, 5, 11):
        x = {"source": padded(random, rows, 11), "target": padded(random, rows, 11)}
        yield x, random.integers(11, size=x["target"].shape)


def resnet(trains_batch_norm):
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=5)
    for layer in model.layers:
        layer.trainable = trains_batch_norm or not isinstance(layer, layers.BatchNormalization)
    return model


def resnet_batches(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        yield random.normal(size=(6, 32, 32, 3)).astype("f"), random.integers(5, size=6)


def loss_scale_of(optimizer):
    return float(optimizer.dynamic_scale.numpy() if KERAS_3 else optimizer.loss_scale)


def pairwise(y, x):
    return tf.reduce_logsumexp(x @ tf.transpose(x), 1)


def dice(y, x):
    return 1 - 2 * tf.reduce_sum(y * x) / tf.reduce_sum(y + x)
