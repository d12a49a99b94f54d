"""A small problem, and what plain Keras makes of it in one process on whole batches."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.batching.plan import shuffled

keras = tf.keras
hvd_rasa.init()
RANK, RANKS = hvd_rasa.rank(), hvd_rasa.size()
several_ranks = pytest.mark.skipif(RANKS == 1, reason="needs several ranks")

# Shares and passes are unequal, and an epoch's last batch leaves all ranks but one with nothing.
BATCH, PASSES, EPOCHS, UPDATES = 13, 2, 2, 20
EXAMPLES = 9 * BATCH + 1
_random = np.random.default_rng(0)
X = _random.normal(size=(EXAMPLES, 4)).astype("float32")
Y = (np.sin(X[:, :2]) + X[:, 2:] * X[:, :2]).astype("float32")


def case(*values, in_ci):
    """Tracing makes each case slow, so CI runs only some of a large table."""
    return pytest.param(*values, marks=() if in_ci else pytest.mark.thorough)


def seeded(model, seed):
    """Fills the trainable weights from `seed`, whatever Keras's own random state."""
    random = np.random.default_rng(seed)
    for variable in model.trainable_variables:
        variable.assign(random.normal(0, 0.5, tuple(variable.shape)).astype("float32"))
    return model


def network(seed=RANK, kind=keras.Model, middle=None, **options):
    """By default each rank starts elsewhere, and rank 0 starts where the reference does."""
    inputs = keras.Input([4])
    hidden = keras.layers.Dense(5, "tanh", kernel_regularizer="l2", **options)(inputs)
    outputs = keras.layers.Dense(2, **options)(middle(hidden) if middle else hidden)
    return seeded(kind(inputs, outputs), seed)


def loss_of(model, x, y):
    return tf.reduce_mean(tf.square(model(x, training=True) - y)) + sum(model.losses)


def gradients_of(model, x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(model, x, y)
    return list(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))


def shares(data=(X, Y), micro_batches=PASSES, **options):
    return hvd_rasa.shard(data, BATCH, micro_batches, **options)


class Items(keras.utils.Sequence):
    """Batches of `rows`. It notes which it was asked for."""

    def __init__(self, columns, rows):
        super().__init__()
        self.columns, self.rows, self.loaded = columns, rows, []
        self.order = np.arange(len(tf.nest.flatten(columns)[0]))

    def __len__(self):
        return -(-len(self.order) // self.rows)

    def __getitem__(self, item):
        self.loaded.append(item)
        chosen = self.order[item * self.rows :][: self.rows]
        return tf.nest.map_structure(lambda column: column[chosen], self.columns)


def numbered_files(folder, counts, first=0):
    """Text files with so many lines, which are numbered through all of them."""
    parts = np.split(np.arange(sum(counts)) + first, np.cumsum(counts)[:-1])
    paths = [folder / f"{number}.txt" for number in range(len(counts))]
    if RANK == 0:
        for path, lines in zip(paths, parts):
            path.write_text("".join(f"{line}\n" for line in lines))
    return from_all_ranks(paths)[0]


def read_numbers(path):
    return tf.data.TextLineDataset(path).map(lambda line: tf.strings.to_number(line, tf.int32))


def whole_batches(epochs=EPOCHS, examples=EXAMPLES):
    for epoch in range(epochs):
        order = shuffled(examples, 0, epoch)
        yield from (order[start : start + BATCH] for start in range(0, examples, BATCH))


def train_plainly(model, optimizer, loss="mse", epochs=EPOCHS):
    model.compile(optimizer, loss)
    for batch in whole_batches(epochs):
        model.train_on_batch(X[batch], Y[batch])
    return model


def distributed(optimizer, micro_batches=PASSES, **options):
    options.setdefault("average_aggregated_gradients", True)
    return hvd_rasa.DistributedOptimizer(optimizer, micro_batches, **options)


def assert_same_weights(model, reference, tolerance=1e-5):
    for ours, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)


def from_all_ranks(value):
    from hvd_rasa.cluster.ranks import world

    return world().allgather("comparing results", value)
