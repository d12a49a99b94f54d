"""Updates and logged figures are plain Keras's on the whole batch, whatever a loss divides by."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.compat import KERAS_3
from tests.data_parallel.on_ranks.problem import (
    RANK,
    RANKS,
    assert_same_weights,
    case,
    distributed,
    keras,
    seeded,
)

CLASSES, LONGEST, BATCH, EXAMPLES = 3, 6, 11, 23  # The last batch has one example.
NEEDS_LABELS = ("SparseCategoricalCrossentropy",)
ABSTRACT = ("Loss", "Reduction", "LossFunctionWrapper")
NOT_BY_POSITION = ("CTC", "Circle")  # They have tests of their own.
STOCK_LOSSES = sorted(
    name
    for name, kind in vars(keras.losses).items()
    if isinstance(kind, type) and name not in (*ABSTRACT, *NOT_BY_POSITION)
)
DRAWN = 8
IN_CI = (4, 7) if KERAS_3 else (2, 3)


def sgd():
    return keras.optimizers.SGD(0.1, momentum=0.5)


def sentences(random):
    lengths = np.concatenate([[LONGEST] * EXAMPLES, random.integers(1, LONGEST, EXAMPLES)])
    real = np.arange(LONGEST) < random.permutation(lengths)[:EXAMPLES, None]
    return random.integers(1, 9, real.shape) * real


class Head:
    """One output, with its loss, its targets and its sample weights."""

    def __init__(self, random, name, words):
        self.by_position = random.random() < 0.7
        self.is_masked, self.penalty = random.random() < 0.7, random.choice([0, 0, 0.1])
        shape = words.shape if self.by_position else words.shape[:1]
        options = {}
        if name in NEEDS_LABELS:
            ignores = random.random() < 0.7
            options["ignore_class"] = -1 if ignores else None
            self.y = random.integers(-1 if ignores else 0, CLASSES, shape)
            self.y.reshape(EXAMPLES, -1)[-1, 0] = 0  # Keras 2 gives NaN if all are ignored.
        elif name == "CategoricalGeneralizedCrossEntropy":
            self.y = random.integers(0, CLASSES, shape)
        else:
            self.y = random.dirichlet(np.ones(CLASSES), shape).astype("f")
        if name in ("Dice", "Tversky"):
            self.is_masked, self.weights = False, random.uniform(0.1, 2, EXAMPLES).astype("f")
        else:
            self.weights = random.uniform(0.1, 2, shape).astype("f")
        if KERAS_3 and random.random() < 0.3:
            options["reduction"] = "mean_with_sample_weight"
        self.loss_weight = random.uniform(0.2, 1.5) / (1000 if "Percentage" in name else 1)
        self.make_loss = lambda: getattr(keras.losses, name)(**options)

    def output(self, tokens, name):
        x = keras.layers.Embedding(9, 4, mask_zero=self.is_masked, embeddings_regularizer="l2")(
            tokens
        )
        x = x if self.by_position else keras.layers.GlobalAveragePooling1D()(x)
        activity = keras.regularizers.L2(self.penalty) if self.penalty else None
        return keras.layers.Dense(CLASSES, "softmax", activity_regularizer=activity, name=name)(x)


class OwnStep(keras.Model):
    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True), weights) / 2
        variables = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return {"loss": loss}


def compare(make, x, y, weights, micro_batches, optimizer=sgd, even=False, **options):
    """Trains for two epochs and validates, on shares and in plain Keras."""
    data = (x, y) if weights is None else (x, y, weights)
    ours, plain = make(RANK), make(0)
    for model, made in ((ours, distributed(optimizer(), micro_batches)), (plain, optimizer())):
        model.compile(made, **{name: value() for name, value in options.items()})

    def shares():
        return hvd_rasa.shard(data, BATCH, micro_batches, shuffle=False, even=even)

    whole = tf.data.Dataset.from_tensor_slices(data).batch(BATCH)
    found = ours.fit(shares(), validation_data=shares(), epochs=2, verbose=0).history
    expected = plain.fit(whole, validation_data=whole, epochs=2, verbose=0).history
    assert_same_weights(ours, plain, 1e-5)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-4, 1e-5, False, name)
    return ours, plain


@pytest.mark.parametrize("seed", [case(n, in_ci=n in IN_CI) for n in range(DRAWN)])
def test_generated_models_losses_and_masks(seed):
    """Over the seeds, every loss that Keras ships comes up, on each number of ranks elsewhere."""
    random = np.random.default_rng([seed, RANKS])
    names = list(np.roll(STOCK_LOSSES, RANKS)[seed::DRAWN]) + list(NEEDS_LABELS) * (seed % 2)
    words = sentences(random)
    heads = {f"head_{n}": Head(random, name, words) for n, name in enumerate(names)}
    kind = OwnStep if seed % 4 == 3 else keras.Model

    def make(start):
        tokens = keras.Input([LONGEST], dtype="int64")
        return seeded(kind(tokens, {x: head.output(tokens, x) for x, head in heads.items()}), start)

    weights = {name: head.weights for name, head in heads.items()} if seed % 3 else None
    compare(
        make,
        words,
        {name: head.y for name, head in heads.items()},
        weights,
        micro_batches=int(random.integers(1, 3)) + (RANKS == 1),
        loss=lambda: {name: head.make_loss() for name, head in heads.items()},
        loss_weights=lambda: {name: head.loss_weight for name, head in heads.items()},
    )


WORDS = sentences(np.random.default_rng(0))
TAGS = np.where(WORDS > 0, WORDS % CLASSES, -1)


def tagger(seed, masked=False, middle=None, outputs=1, **options):
    tokens = keras.Input([LONGEST], dtype="int64")
    x = keras.layers.Embedding(9, 4, mask_zero=masked)(tokens)
    x = middle()(x) if middle else x
    heads = [keras.layers.Dense(CLASSES, name=f"tags_{n}", **options)(x) for n in range(outputs)]
    return seeded(keras.Model(tokens, heads if outputs > 1 else heads[0]), seed)


def ignoring():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)


def test_a_part_with_nothing_but_ignored_positions():
    tags = np.where(np.arange(EXAMPLES)[:, None] % BATCH == 0, TAGS, -1)
    compare(tagger, WORDS, tags, None, 2, loss=ignoring)


def test_two_denominators_with_synchronised_batch_norm():
    norms = iter([hvd_rasa.SyncBatchNormalization, keras.layers.BatchNormalization])
    targets = (TAGS, np.where(WORDS > 4, TAGS, -1).clip(-np.sign(np.arange(LONGEST))))
    make = lambda seed: tagger(seed, middle=next(norms), outputs=2)  # noqa: E731
    compare(make, WORDS, targets, None, 1, loss=lambda: [ignoring(), ignoring()])


def test_two_denominators_with_a_loss_scale():
    def scaling():
        return keras.mixed_precision.LossScaleOptimizer(sgd(), initial_scale=64.0)

    targets = (TAGS, np.where(WORDS > 4, TAGS, -1).clip(-np.sign(np.arange(LONGEST))))
    make = lambda seed: tagger(seed, outputs=2)  # noqa: E731
    compare(make, WORDS, targets, None, 2, scaling, loss=lambda: [ignoring(), ignoring()])


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no CTC loss")
def test_ctc():
    labels = np.random.default_rng(0).integers(1, CLASSES, (EXAMPLES, 2))
    compare(tagger, WORDS, labels, None, 2, even=True, loss=keras.losses.CTC)


@pytest.mark.one_stack
def test_unmasked_lists_are_padded_as_in_the_whole_batch():
    rows = [row[row > 0] for row in WORDS]

    def make(seed):
        layers = [keras.layers.Embedding(9, 4), keras.layers.GlobalAveragePooling1D()]
        return seeded(keras.Sequential([keras.Input([None], dtype="int64"), *layers]), seed)

    y = np.random.default_rng(0).normal(size=(EXAMPLES, 4)).astype("f")
    ours, plain = make(RANK), make(0)
    ours.compile(distributed(sgd(), 2), "mse")
    ours.fit(hvd_rasa.shard((rows, y), BATCH, 2, shuffle=False), verbose=0)
    plain.compile(sgd(), "mse")
    for start in range(0, EXAMPLES, BATCH):
        padded = keras.utils.pad_sequences(rows[start : start + BATCH], padding="post")
        plain.train_on_batch(padded, y[start : start + BATCH])
    assert_same_weights(ours, plain)


@pytest.mark.parametrize("outputs", [1, case(2, in_ci=False)])
def test_train_on_batch_on_shares_returns_the_whole_batchs_figures(outputs):
    ours, plain = tagger(0, outputs=outputs), tagger(0, outputs=outputs)
    ours.compile(distributed(sgd(), 1), [ignoring()] * outputs)
    plain.compile(sgd(), [ignoring()] * outputs)
    targets = (TAGS, np.where(WORDS > 4, TAGS, -1))[:outputs]
    # With one output, the last batch is rank 0's alone, and the others wait in `flush`.
    shares = list(hvd_rasa.shard((WORDS, targets), BATCH, shuffle=False, even=outputs > 1))
    for number, whole in enumerate(
        tf.data.Dataset.from_tensor_slices((WORDS, targets)).batch(BATCH)
    ):
        expected = plain.train_on_batch(*whole)
        if number < len(shares):
            assert ours.train_on_batch(*shares[number]) == pytest.approx(expected, 1e-5)
    ours.optimizer.flush()
    assert_same_weights(ours, plain)


def by_own_count(y, logits):
    real = tf.cast(y >= 0, tf.float32)
    labels = tf.maximum(tf.cast(y, tf.int32), 0)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits) * real
    return tf.reduce_sum(losses) / tf.reduce_sum(real)


def contrastive(y, logits):
    vectors = tf.math.l2_normalize(tf.reduce_mean(logits, 1), -1)
    scores = tf.matmul(vectors, vectors, transpose_b=True)
    # Each example's positive is the one after it, so the order of the rows matters too.
    following = tf.roll(tf.range(tf.shape(scores)[0]), -1, 0)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(following, scores)


class SummedActivity(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.square(x)))
        return x


class Centred(keras.layers.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, 0) / 2


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_weight(name="value", shape=(), initializer="zeros")

    def update_state(self, y, outputs, sample_weight=None):
        self.value.assign(tf.maximum(0.9 * self.value, tf.reduce_max(outputs)))

    def result(self):
        return tf.identity(self.value)


def summed():
    return keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1, reduction="sum")


WHOLE_BATCH = {
    "own_count": (None, {"loss": lambda: by_own_count}),
    "contrastive": (None, {"loss": lambda: contrastive}),
    "summed": (None, {"loss": summed}),
    "summed_add_loss": (SummedActivity, {"loss": ignoring}),
    "mixing_layer": (Centred, {"loss": ignoring}),
    "metric": (None, {"loss": ignoring, "metrics": lambda: [Largest()]}),
}


@pytest.mark.parametrize(
    ("kind", "passes"),
    [
        case(kind, passes, in_ci=(kind, passes) in [("contrastive", 1 + KERAS_3), ("metric", 1)])
        for kind in WHOLE_BATCH
        for passes in (1, 2)
    ],
)
def test_what_needs_the_whole_batch_gets_it(kind, passes):
    middle, options = WHOLE_BATCH[kind]
    optimizer = lambda: keras.optimizers.SGD(0.01)  # noqa: E731
    compare(lambda x: tagger(x, middle=middle), WORDS, TAGS, None, passes, optimizer, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("loss", [contrastive, "mse"], ids=["contrastive", "mse"])
@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_ragged_and_sparse_batches(kind, loss, passes):
    class Bag(keras.Model):
        def __init__(self, seed):
            super().__init__()
            self.dense = keras.layers.Dense(CLASSES)
            self.dense.build([None, LONGEST])
            seeded(self.dense, seed)

        def call(self, x):
            if not isinstance(x, tf.Tensor):
                x = x.to_tensor() if kind == "ragged" else tf.sparse.to_dense(x)
            x = tf.pad(x + 1, [[0, 0], [0, LONGEST - tf.shape(x)[1]]])  # It sees the padding.
            return self.dense(tf.reshape(x, [-1, LONGEST]))[:, None]

    words = tf.constant(WORDS / 9, tf.float32)
    x = (
        tf.sparse.from_dense(words)
        if kind == "sparse"
        else tf.RaggedTensor.from_tensor(words, padding=0)
    )
    data = tf.data.Dataset.from_tensor_slices((x, np.ones((EXAMPLES, 1, CLASSES), "f")))
    ours, plain = Bag(RANK), Bag(0)
    ours.compile(distributed(sgd(), passes), loss)
    plain.compile(sgd(), loss)
    ours.fit(hvd_rasa.shard(data, BATCH, passes, shuffle=False), verbose=0)
    plain.fit(data.batch(BATCH), verbose=0)
    assert_same_weights(ours, plain)
