"""Gradients that need more than a sum, and options that must see the whole batch."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.compat import KERAS_3
from tests.data_parallel.on_ranks.problem import (
    BATCH,
    EPOCHS,
    RANK,
    RANKS,
    X,
    Y,
    assert_same_weights,
    case,
    distributed,
    from_all_ranks,
    gradients_of,
    keras,
    network,
    seeded,
    several_ranks,
    shares,
    train_plainly,
    whole_batches,
)


def fitted(model, optimizer, data, loss="mse", epochs=EPOCHS):
    model.compile(optimizer, loss)
    model.fit(data, epochs=epochs, verbose=0)
    return model


def test_clipping_and_weight_decay_act_once_on_the_reduced_gradient():
    def optimizer():
        return keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.5, weight_decay=0.05)

    model = fitted(network(), distributed(optimizer(), 1), shares(micro_batches=1))
    assert_same_weights(model, train_plainly(network(0), optimizer()))


def test_schedules_see_updates_and_not_passes():
    weight = tf.Variable(0.0)
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [1.0, 10.0, 100.0])
    optimizer = distributed(keras.optimizers.SGD(rates), 3)
    path = []
    for _ in range(7):
        optimizer.apply_gradients([(tf.constant(-1.0), weight)])
        path.append(float(weight))
    optimizer.flush()
    optimizer.flush()
    assert [*path, float(weight)] == [0, 0, 1, 1, 1, 11, 11, 111]


@pytest.mark.parametrize("masked", [True, case(False, in_ci=False)])
def test_sparse_gradients_accumulate_over_sequences_weighed_by_tokens(masked):
    random = np.random.default_rng(1)
    words = [random.integers(1, 30, random.integers(1, 9) if masked else 4) for _ in X]
    tags = [sentence % 3 for sentence in words]
    loss = "sparse_categorical_crossentropy"

    def tagger(seed):
        embedding = keras.layers.Embedding(40, 4, mask_zero=masked)
        layers = [keras.Input([None], dtype="int64"), embedding, keras.layers.Dense(3, "softmax")]
        return seeded(keras.Sequential(layers), seed)

    def padded(column, batch):
        return keras.utils.pad_sequences([column[i] for i in batch], 8 if masked else 4)

    def sgd():
        return keras.optimizers.SGD(0.2, momentum=0.9)

    model = fitted(tagger(RANK), distributed(sgd()), shares((words, tags)), loss)
    reference = tagger(0)
    reference.compile(sgd(), loss)
    for batch in whole_batches():
        reference.train_on_batch(padded(words, batch), padded(tags, batch))
    assert_same_weights(model, reference)


def test_a_repeated_row_of_a_sparse_gradient_is_summed_before_adam_squares_it():
    ours, plain = tf.Variable(tf.zeros([3, 1])), tf.Variable(tf.zeros([3, 1]))
    sparse = tf.IndexedSlices(tf.constant([[1.0], [2.0]]), tf.constant([1, 1]), tf.constant([3, 1]))
    distributed("adam", 1).apply_gradients([(sparse, ours)])
    keras.optimizers.Adam().apply_gradients([(tf.constant([[0.0], [3.0], [0.0]]), plain)])
    np.testing.assert_allclose(ours.numpy(), plain.numpy(), rtol=1e-5)


@pytest.mark.parametrize("traced", [False, True])
def test_a_variable_may_have_a_gradient_on_one_rank_or_on_none(traced):
    def train(optimizer, gradients, micro_batches):
        variables = [tf.Variable([1.0, 2.0]) for _ in range(3)]
        optimizer.build(variables)

        def step(present):
            parts = [gradients[0], gradients[1] if present else None, None]
            optimizer.apply_gradients(zip(parts, variables))

        step = tf.function(step) if traced else step
        for present in (True, False, True):
            for _ in range(micro_batches):
                step(present)
        return np.array([variable.numpy() for variable in variables])

    def adam():
        return keras.optimizers.Adam(0.1, epsilon=0.1, weight_decay=0.1)

    ones = tf.ones(2)
    ours = train(distributed(adam()), [ones, ones if RANK == RANKS - 1 else None], 2)
    np.testing.assert_allclose(ours, train(adam(), [ones, ones / RANKS], 1), atol=1e-6)
    assert ours[2].tolist() == [1, 2]


@pytest.mark.parametrize("scaler_outside", [False, True])
def test_an_overflow_on_one_rank_skips_the_update_on_all(scaler_outside):
    def scaling(inner):
        return keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=8.0)

    sgd = keras.optimizers.SGD(1.0)
    optimizer = scaling(distributed(sgd)) if scaler_outside else distributed(scaling(sgd))
    weight = tf.Variable(0.0)

    @tf.function
    def step(slope):
        with tf.GradientTape() as tape:
            loss = weight * slope
            loss = optimizer.scale_loss(loss) if KERAS_3 else optimizer.get_scaled_loss(loss)
        gradients = tape.gradient(loss, [weight])
        gradients = gradients if KERAS_3 else optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(zip(gradients, [weight]))

    path = []
    for slope in (np.inf if RANK == RANKS - 1 else 1.0, 1.0, 1.0, 3.0):
        step(tf.constant(slope))
        path.append(float(weight))
    assert path == [0, 0, 0, -2]
    assert float(optimizer.dynamic_scale.numpy() if KERAS_3 else optimizer.loss_scale) == 4


def test_fit_in_mixed_precision_follows_one_process():
    def optimizer():
        sgd = keras.optimizers.SGD(0.05)
        return keras.mixed_precision.LossScaleOptimizer(sgd, initial_scale=128.0)

    model = fitted(network(dtype="mixed_float16"), distributed(optimizer()), shares())
    assert_same_weights(model, train_plainly(network(0), keras.optimizers.SGD(0.05)), 3e-3)


@several_ranks
@pytest.mark.parametrize(("compression", "error"), [("float16", 2**-10), ("bfloat16", 2**-7)])
@pytest.mark.one_stack
def test_compression_rounds_alike_on_all_ranks(compression, error):
    gradients = np.random.default_rng(2).uniform(1, 2, (RANKS, 101)).astype("float32")
    weight = tf.Variable(tf.zeros(101))
    optimizer = distributed(keras.optimizers.SGD(1.0), 1, compression=compression)
    # A sum with this weight would not fit in float16.
    tf.function(lambda g: optimizer.apply_gradients([(g, weight)], weight=1e5))(
        tf.constant(gradients[RANK])
    )
    np.testing.assert_allclose(-weight.numpy(), gradients.mean(0), rtol=error)
    assert not np.allclose(-weight.numpy(), gradients.mean(0), rtol=1e-6)
    assert np.ptp(from_all_ranks(weight.numpy()), axis=0).max() == 0


@pytest.mark.parametrize("style", [case("fit", in_ci=not KERAS_3), "by_hand"])
def test_synchronised_batch_norm_sees_the_whole_batch(style):
    def sgd():
        return keras.optimizers.SGD(0.02, momentum=0.5)

    model = network(middle=hvd_rasa.SyncBatchNormalization(momentum=0.8, epsilon=0.05))
    optimizer, data = distributed(sgd(), 1), shares(micro_batches=1, even=True)
    if style == "fit":
        fitted(model, optimizer, data)
    else:
        hvd_rasa.broadcast(model)
        for _ in range(EPOCHS):
            for x, y in data:
                with hvd_rasa.weighted(len(x)):
                    optimizer.apply_gradients(gradients_of(model, x, y))
    reference = network(0, middle=keras.layers.BatchNormalization(momentum=0.8, epsilon=0.05))
    assert_same_weights(model, train_plainly(reference, sgd()))


@pytest.mark.parametrize("of_images", [case(False, in_ci=False), True])
def test_plain_batch_norm_sees_the_whole_batch_of_shard(of_images):
    """Keras 2 has a kernel of its own for images, with another moving variance."""

    def norm():
        layers = [keras.layers.BatchNormalization(momentum=0.8, epsilon=0.05)]
        around = [keras.layers.Reshape([5, 1, 1]), *layers, keras.layers.Reshape([-1])]
        return keras.Sequential(around if of_images else layers)

    def sgd():
        return keras.optimizers.SGD(0.02)

    model = fitted(network(middle=norm()), distributed(sgd(), 1), shares(micro_batches=1))
    assert_same_weights(model, train_plainly(network(0, middle=norm()), sgd()))


@several_ranks
@pytest.mark.one_stack
def test_local_statistics_are_those_of_a_share_and_end_alike_on_all_ranks():
    norm = keras.layers.BatchNormalization(momentum=0.0)
    model = keras.Sequential([keras.Input([4]), norm, keras.layers.Dense(2)])
    data = shares((X[:BATCH], Y[:BATCH]), 1, shuffle=False, local_statistics=True)
    fitted(model, distributed("sgd", 1), data, epochs=1)
    variances = [part.var(0) for part in np.array_split(X[:BATCH], RANKS)]
    np.testing.assert_allclose(norm.moving_variance.numpy(), np.mean(variances, 0), 1e-5)
    weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()])
    assert np.ptp(from_all_ranks(weights), axis=0).max() == 0


def test_a_model_that_builds_on_its_first_batch_starts_alike():
    class Lazy(keras.Model):
        def __init__(self, seed):
            super().__init__()
            start = keras.initializers.RandomNormal(seed=seed + 1)
            self.dense = keras.layers.Dense(2, kernel_initializer=start)

        def call(self, inputs):
            return self.dense(inputs)

    model = fitted(Lazy(RANK), distributed("adam"), shares())
    assert_same_weights(model, train_plainly(Lazy(0), "adam"))


def test_ranks_with_different_numbers_of_batches_finish_and_count_every_example_once():
    """Rank 0 has three more batches than the others. Each example moves its own weight."""
    examples = np.eye(RANKS + 3, dtype="float32")
    mine = examples[[RANK] if RANK else [0, -3, -2, -1]]
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([RANKS + 3]), dense])
    model.compile(distributed(keras.optimizers.SGD(1.0), 1), lambda _, output: -output)
    model.fit(mine, np.zeros(len(mine)), batch_size=1, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0].ravel(), [1 / RANKS] * RANKS + [1] * 3)


@pytest.mark.one_stack
def test_a_dataset_of_unknown_length_trains_like_arrays():
    stream = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True)
    model = fitted(network(), distributed("sgd"), shares(stream, shuffle=False))
    reference = network(0)
    reference.compile("sgd", "mse")
    reference.fit(X, Y, batch_size=BATCH, epochs=EPOCHS, shuffle=False, verbose=0)
    assert_same_weights(model, reference)


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all():
    weight = tf.Variable(1.0)
    optimizer = hvd_rasa.DistributedOptimizer(keras.optimizers.SGD(0.5))
    broken = tf.constant(np.nan if RANK == RANKS - 1 else 1.0)
    step = tf.function(lambda gradient: optimizer.apply_gradients([(gradient, weight)]))
    for gradient in (broken, tf.constant(1.0), broken, broken, broken, broken):
        step(gradient)
    assert (float(weight), int(optimizer.iterations)) == (0.5, 1)
    with pytest.raises(hvd_rasa.HvdRasaError, match=f"5 updates in a row.* on rank {RANKS - 1}"):
        optimizer.apply_gradients([(broken, weight)])
