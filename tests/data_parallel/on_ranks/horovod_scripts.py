"""Scripts in Horovod's idiom, against plain Keras in one process and against Horovod itself."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.cluster import job
from hvd_rasa.compat import KERAS_3
from tests.data_parallel.on_ranks.losses import Largest
from tests.data_parallel.on_ranks.problem import (
    RANK,
    RANKS,
    X,
    Y,
    assert_same_weights,
    case,
    from_all_ranks,
    gradients_of,
    keras,
    loss_of,
    network,
    seeded,
    shares,
    train_plainly,
    whole_batches,
)

ROWS, STEPS, RATE = 4, 5, 0.02  # Of each rank.
BATCHES = np.arange(STEPS * ROWS * RANKS).reshape(STEPS, -1)


def own_batches(hvd):
    examples = tf.data.Dataset.from_tensor_slices((X[: BATCHES.size], Y[: BATCHES.size]))
    return examples.shard(hvd.size(), hvd.rank()).repeat().batch(ROWS)


def fit_script(hvd, kind, folder):
    model, rate = network(hvd.rank()), RATE * hvd.size()
    optimizer = hvd.DistributedOptimizer(
        kind(rate, momentum=0.9),
        compression=hvd.Compression.none,
        op=hvd.Average,
        sparse_as_dense=True,
    )
    model.compile(optimizer, "mse")
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(initial_lr=rate, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(rate, 0.5, start_epoch=2),
    ]
    if hvd.rank() == 0:
        path = str(folder / "{epoch}.weights.h5")
        callbacks.append(keras.callbacks.ModelCheckpoint(path, save_weights_only=True))
    if hvd is not hvd_rasa:  # Horovod's callback would wait until the first update is made.
        seeded(model, 0)
    data = own_batches(hvd)
    history = model.fit(data, steps_per_epoch=STEPS, epochs=4, callbacks=callbacks, verbose=0)
    return model, history.history


def by_momentum(batches, rates):
    """SGD whose velocity holds gradients and no rate, which is what momentum correction gives."""
    model = network(0)
    velocities, losses = [0.0] * len(model.trainable_variables), []
    for batch, rate in zip(batches, rates, strict=True):
        losses.append(float(loss_of(model, X[batch], Y[batch])))
        for place, (gradient, variable) in enumerate(gradients_of(model, X[batch], Y[batch])):
            velocities[place] = 0.9 * velocities[place] + gradient
            variable.assign_sub(rate * velocities[place])
    return model, losses


def test_a_fit_script_gives_the_weights_and_logs_of_one_process(tmp_path):
    model, history = fit_script(hvd_rasa, keras.optimizers.SGD, tmp_path)
    full = RATE * RANKS
    rates = [*np.linspace(RATE, full, 2 * STEPS + 1)[1:], *np.repeat([full, full / 2], STEPS)]
    reference, losses = by_momentum([*BATCHES] * 4, rates)
    assert_same_weights(model, reference)
    assert history["loss"] == pytest.approx(np.reshape(losses, [4, -1]).mean(1), 1e-5)
    assert history["lr"] == pytest.approx(rates[STEPS - 1 :: STEPS])
    assert len(list(tmp_path.iterdir())) == (0 if RANK else 4)


@pytest.mark.thorough
@pytest.mark.skipif(KERAS_3 or RANKS == 1, reason="Horovod's own wrappers need Keras 2")
def test_a_fit_script_gives_what_it_gives_under_horovod(tmp_path):
    job.horovod()
    import horovod.tensorflow.keras as original

    (ours, logs), (theirs, their_logs) = (
        fit_script(hvd, keras.optimizers.legacy.SGD, tmp_path) for hvd in (hvd_rasa, original)
    )
    assert_same_weights(ours, theirs)
    for name in ("loss", "lr"):
        assert logs[name] == pytest.approx(their_logs[name], 1e-5)


def line_script(hvd, loss="mse", rows=4, batch_size=1, callbacks=(), metrics=None, **options):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model, ones = keras.Sequential([keras.Input([1]), dense]), np.ones((rows, 1), "f")
    model.compile(
        hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), **options), loss, metrics=metrics
    )
    y = ones * (1 + hvd.rank() * (batch_size > 1))
    history = model.fit(ones, y, batch_size, 3, verbose=0, callbacks=list(callbacks)).history
    return model.get_weights()[0].item(), history


def own_log(hvd):
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(f1=hvd.rank()))
    return line_script(hvd, callbacks=[note, hvd.callbacks.MetricAverageCallback()])[1]["f1"][-1]


def one_update(hvd, slopes, make_gradient, **options):
    weight, sgd = tf.Variable(0.0), keras.optimizers.SGD(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, **options)
    with tf.GradientTape() as tape:
        loss = weight * slopes[hvd.rank()]
    optimizer.apply_gradients([(make_gradient(optimizer, loss, weight, tape), weight)])
    return float(weight)


def summed_twice(hvd):
    tape_of = getattr(hvd, "DistributedGradientTape", None) or job.horovod().DistributedGradientTape

    def summed(_, loss, weight, tape):
        return tape_of(tape, op=hvd.Sum).gradient(loss, [weight])[0]

    return one_update(hvd, [-1, -1], summed, op=hvd.Sum)


def clipped(optimizer, loss, weight, tape):
    return tf.clip_by_value(optimizer.compute_gradients(loss, [weight], tape)[0][0], -1, 1)


def passes(hvd, count, averages):
    return line_script(hvd, backward_passes_per_step=count, average_aggregated_gradients=averages)[
        0
    ]


SUMMED = keras.losses.MeanSquaredError(reduction="sum")
# What Horovod 0.28.1 gives on two ranks.
HOROVODS = {
    "across an epoch's end": (0.5904, lambda hvd: passes(hvd, 3, True)),
    "summed passes": (1 - 0.6**6, lambda hvd: passes(hvd, 2, False)),
    "summed loss": (1 - 0.8**12, lambda hvd: line_script(hvd, SUMMED)[0]),
    "unequal batches": (
        1.5 * (1 - 0.8**3),
        lambda hvd: line_script(hvd, "mse", 1 + 2 * RANK, 4)[0],
    ),
    "own log": (0.5, own_log),
    "tape and optimizer": (2.0, summed_twice),
    "clipping": (0.5, lambda hvd: one_update(hvd, [-4.0, 3.0], clipped)),
}


@pytest.mark.skipif(RANKS != 2, reason="the numbers are for two ranks")
@pytest.mark.parametrize("is_ours", [True, case(False, in_ci=False)], ids=["ours", "horovod"])
@pytest.mark.parametrize("name", HOROVODS)
def test_a_script_that_divides_its_own_data_gets_horovods_numbers(name, is_ours):
    if KERAS_3 and (name == "clipping" or not is_ours):
        pytest.skip("only Keras 2 has compute_gradients and Horovod's own wrappers")
    hvd = (
        hvd_rasa
        if is_ours
        else job.horovod() and importlib.import_module("horovod.tensorflow.keras")
    )
    expected, script = HOROVODS[name]
    assert script(hvd) == pytest.approx(expected, 1e-5)


@pytest.mark.one_stack
def test_a_metric_that_is_no_sum_is_averaged():
    history = line_script(hvd_rasa, metrics=[Largest()])[1]
    assert history["largest"][-1] == pytest.approx(1 - 0.8**11, 1e-5)


def test_a_long_allreduce_is_whole():
    numbers = np.arange(1_234_567, dtype=np.int64)
    total = hvd_rasa.allreduce(numbers + RANK, op=hvd_rasa.Sum)
    np.testing.assert_array_equal(total, numbers * RANKS + sum(range(RANKS)))


def test_horovods_other_names():
    hvd = hvd_rasa
    assert (hvd.is_initialized(), hvd.cross_rank(), hvd.cross_size()) == (True, 0, 1)
    assert int(hvd.allreduce(RANK + 2, op=hvd.Product)) == np.prod(range(2, RANKS + 2))
    rows = hvd.allreduce(tf.IndexedSlices(tf.ones([1, 2]), tf.constant([RANK])))
    assert rows.indices.numpy().tolist() == list(range(RANKS))
    np.testing.assert_allclose(rows.values, 1 / RANKS)


@pytest.mark.one_stack
def test_the_best_model_is_kept_where_the_script_says(tmp_path):
    best = hvd_rasa.callbacks.BestModelCheckpoint("loss", save_weights_only=True)
    best.filepath = str(tmp_path / "best.weights.h5")
    line_script(hvd_rasa, callbacks=[best])
    assert [path.name for path in tmp_path.iterdir()] == ([] if RANK else ["best.weights.h5"])


@pytest.mark.one_stack
def test_a_rank_that_has_run_out_of_batches_follows_the_warm_up():
    model = network()
    model.compile(hvd_rasa.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.9)), "mse")
    warm_up = hvd_rasa.callbacks.LearningRateWarmupCallback(RATE, 2)
    model.fit(shares(micro_batches=1), epochs=2, callbacks=[warm_up], verbose=0)
    rates = np.linspace(RATE / RANKS, RATE, 21)[1:].tolist()
    assert_same_weights(model, by_momentum(whole_batches(), rates)[0])


def test_a_tape_script_gives_the_weights_of_one_process():
    hvd = hvd_rasa
    model, optimizer = network(hvd.rank()), keras.optimizers.Adam(RATE)

    @tf.function
    def step(x, y, is_first):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        tape = hvd.DistributedGradientTape(tape)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        if is_first:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)
        return hvd.allreduce(loss)

    data = own_batches(hvd).take(STEPS)
    losses = [float(step(x, y, number == 0)) for number, (x, y) in enumerate(data)]

    # As under Horovod, the first gradient is the mean of those at each rank's own first weights.
    reference, plain = network(0), keras.optimizers.Adam(RATE)
    parts = [BATCHES[0][rank::RANKS] for rank in range(RANKS)]
    firsts = [gradients_of(network(rank), X[rows], Y[rows]) for rank, rows in enumerate(parts)]
    plain.apply_gradients(
        [(sum(x[0] for x in pairs) / RANKS, v) for v, *pairs in zip(reference.weights, *firsts)]
    )
    for batch, loss in zip(BATCHES[1:], losses[1:]):
        assert loss == pytest.approx(float(loss_of(reference, X[batch], Y[batch])), 1e-5)
        plain.apply_gradients(gradients_of(reference, X[batch], Y[batch]))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("compression", ["none", "float16"])
def test_a_tape_weighs_ranks_and_takes_any_sources(compression):
    table, unused = tf.Variable(tf.ones([RANKS + 1, 2])), tf.Variable(1.0)
    rare = tf.constant([3.0], tf.float64)
    own = tf.GradientTape(persistent=True)
    with hvd_rasa.DistributedGradientTape(own, compression=compression, op=hvd_rasa.Sum) as tape:
        tape.watch(rare)
        loss = tf.reduce_sum(tf.gather(table, [RANK, RANK]))
        if RANK == 0:
            loss += tf.cast(rare[0] ** 2, tf.float32)
    with hvd_rasa.weighted(RANK + 1):
        found = tape.gradient(loss, {"table": table, "others": (unused, rare)})
    shares = np.arange(1, RANKS + 1) * 2 / (RANKS + 1)
    np.testing.assert_allclose(found["table"][:, 0], [*2 * shares, 0], 1e-3)
    assert found["others"][0] is None
    np.testing.assert_allclose(found["others"][1], [6 * shares[0]], 1e-3)
    assert isinstance(own.gradient(loss, table), tf.IndexedSlices)


@pytest.mark.one_stack
def test_a_tape_in_the_step_of_an_unbuilt_model():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            with hvd_rasa.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = loss_of(self, *data)
            variables = self.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
            return {"loss": loss}

    keras.utils.set_random_seed(RANK)
    model = Model()
    model.compile("adam")
    given = [hvd_rasa.callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(own_batches(hvd_rasa), steps_per_epoch=STEPS, callbacks=given, verbose=0)
    assert np.ptp(from_all_ranks(model.get_weights()[0]), axis=0).max() < 1e-6


@pytest.mark.parametrize("scales_loss", [False, case(True, in_ci=False)])
def test_gradients_may_be_summed_over_ranks_and_passes(scales_loss):
    optimizer = keras.optimizers.SGD(RATE / RANKS / 2)
    if scales_loss:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=64.0)
    options = {"op": hvd_rasa.Sum, "average_aggregated_gradients": False}
    model = network()
    model.compile(hvd_rasa.DistributedOptimizer(optimizer, 2, **options), "mse")
    model.fit(shares(), verbose=0)
    assert_same_weights(model, train_plainly(network(0), keras.optimizers.SGD(RATE), epochs=1))


@pytest.mark.parametrize("suffix", [".keras" if KERAS_3 else ".h5", case("", in_ci=not KERAS_3)])
def test_a_script_resumes_from_a_file_that_only_rank_0_has(suffix, tmp_path):
    if KERAS_3 and not suffix:
        pytest.skip("Keras 3 has no TensorFlow checkpoints")
    hvd, path = hvd_rasa, str(tmp_path / f"model{suffix}")
    reference = train_plainly(network(0), keras.optimizers.Adam(RATE), epochs=1)
    if hvd.rank() == 0:
        (reference.save if suffix else reference.save_weights)(path)
    epoch = hvd.broadcast(int(any(tmp_path.iterdir())), 0, name="epoch")
    if hvd.rank() == 0 and suffix:
        model = hvd.load_model(path, compression=hvd.Compression.none)
    else:
        model = network(7)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(RATE)), "mse")
        if hvd.rank() == 0:
            model.load_weights(path)
    model.fit(shares(micro_batches=1), initial_epoch=epoch, epochs=2, verbose=0)
    assert_same_weights(model, train_plainly(network(0), keras.optimizers.Adam(RATE)))
