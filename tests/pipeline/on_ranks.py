"""Pipelines against plain Keras in one process. Most of these tests need four ranks."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from examples.pipeline.transformer import transformer
from hvd_rasa import callbacks
from hvd_rasa.batching.plan import shuffled
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.layers import variable_key
from hvd_rasa.pipeline.engine.grid import Grid, Links
from tests.pipeline import models
from tests.pipeline.models import LOSS, Interrupt, Interruption, plain_updates, sgd

keras = tf.keras
hvd_rasa.init()


def texts(count=10):
    """Batches of changing size and length, padded with zeros."""
    random = np.random.default_rng(0)
    for rows in [7, 1, 12, 5, 9, 2, 8, 11, 3, 6][:count]:
        x, y = random.integers(1, 11, (2, rows, random.integers(2, 9)), dtype=np.int32)
        lengths = random.integers(1, x.shape[1] + 1, (rows, 1))
        yield x * (np.arange(x.shape[1]) < lengths), y


def set_weights(model, sample):
    model(sample)
    random = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.4, weight.shape).astype("f"))
    return model


def language_model(dropout=0.0):
    return set_weights(keras.Sequential(transformer(11, 8, 2, 8, dropout)), next(texts())[0])


def assert_gathers(pipeline, weights):
    model = pipeline.gather()
    assert (model is None) == (hvd_rasa.rank() > 0)
    for ours, theirs in zip(model.get_weights(), weights, strict=True) if model else ():
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def on_rank_0(function):
    return world().broadcast("testing", function() if hvd_rasa.rank() == 0 else None)


@pytest.fixture(scope="module")
def reference():
    options = {"loss": LOSS, "metrics": ["accuracy"]}
    return on_rank_0(lambda: plain_updates(language_model(), sgd(), texts(), **options))


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero-bubble"])
@pytest.mark.parametrize("stages", [2, 4], ids=["two", "four"])
def test_ten_updates_are_those_of_plain_keras(reference, stages, schedule, recompute):
    options = {"stages": stages, "schedule": schedule, "recompute": recompute}
    pipeline = hvd_rasa.Pipeline(language_model(), 3, **options)
    pipeline.compile(sgd(), LOSS, ["accuracy"])
    for batch, logs in zip(texts(), reference[1]):
        assert pipeline.train_on_batch(*batch) == pytest.approx(logs, abs=1e-4)
    assert_gathers(pipeline, reference[0])
    assert pipeline._runner.partition.engine.stage.traces == 1


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_tensors_of_any_type_and_size_arrive_in_order(as_on_a_gpu):
    def tensors(number):
        large = tf.reshape(tf.range(300_000.0) + number, [3, -1, 2])
        rest = [tf.constant(number), tf.zeros([0, 3]), tf.constant([True, False])]
        return [None, large, tf.cast(large[0], tf.bfloat16), None, *rest]

    grid = Grid(2)
    links, other = Links(grid.chain), 1 - grid.stage
    links._on_gpu = as_on_a_gpu
    for number in range(3):
        links.send(tensors(number + 10 * grid.stage), other)
    for number in range(3):
        for found, sent in zip(links.receive(other), tensors(number + 10 * other), strict=True):
            assert (found is None) == (sent is None)
            assert sent is None or (found.shape == sent.shape and tf.reduce_all(found == sent))
    links.flush()


def assert_trains_as_keras(make, batches, pipeline_options, rate=0.1, **options):
    def optimizer():  # Keras would clip by a norm in which a repeated token's rows are not summed.
        return keras.optimizers.SGD(rate, momentum=0.9)

    def train_plainly():
        model = make()
        before, (after, logs) = (
            model.get_weights(),
            plain_updates(model, optimizer(), batches(), **options),
        )
        pairs = zip(before, after)
        assert max(np.abs(old - new).max() for old, new in pairs if old.ndim > 1) > 3e-4
        return after, logs

    weights, logs = train_plainly() if hvd_rasa.rank() == 0 else (None, None)
    model = make()
    if hvd_rasa.rank():  # Rank 0's weights are the ones that count.
        model.set_weights([weight + 1 for weight in model.get_weights()])
    pipeline = hvd_rasa.Pipeline(model, **pipeline_options)
    pipeline.compile(optimizer(), **options)
    for batch, expected in zip(batches(), on_rank_0(lambda: logs)):
        assert pipeline.train_on_batch(*batch) == pytest.approx(expected, abs=1e-4)
    assert_gathers(pipeline, weights)
    assert pipeline.gather() is (None if hvd_rasa.rank() else model)
    return pipeline


@pytest.mark.parametrize("replicas", [1, 2], ids=["long", "replicated"])
def test_a_tangled_functional_model(replicas):
    if hvd_rasa.size() % replicas:
        pytest.skip("the ranks cannot form two replicas")
    options = {"micro_batches": 3, "stages": hvd_rasa.size() // replicas, "schedule": "zero-bubble"}
    assert_trains_as_keras(models.tangle, models.tangle_batches, options, **models.TANGLE_OPTIONS)


SUM = keras.losses.SparseCategoricalCrossentropy(reduction="sum")


@pytest.mark.parametrize(
    ("losses", "adds_up"),
    [
        ([SUM, models.dice, LOSS], False),
        ([models.pairwise, "binary_crossentropy", LOSS], False),
        (["sparse_categorical_crossentropy", lambda y, x: tf.abs(y - x), LOSS], True),
    ],
    ids=["sum-and-dice", "pairwise", "own-mean"],
)
def test_any_loss_of_fit(losses, adds_up):
    """The second batch has one row, and so leaves a replica with none."""
    options = {"loss": losses, "loss_weights": [0.2, 0.5, 2.0]}
    options["weighted_metrics"] = {"kind": ["sparse_categorical_accuracy"]}

    def batches():
        for x, (kind, early, tags) in models.tangle_batches():
            weights = [np.linspace(0.5, 2, len(kind), dtype="f")] * 2 + [np.float32(tags > 1)]
            yield x, [kind, np.float32(early), tags], weights

    pipeline = assert_trains_as_keras(
        models.tangle, batches, {"micro_batches": 3, "stages": 2}, **options
    )
    assert pipeline._runner.objective.adds_up is adds_up
    model, batch = pipeline.gather(), next(batches())
    if model:
        model.compile(run_eagerly=True, **options)
    expected = on_rank_0(lambda: model.test_on_batch(*batch, return_dict=True))
    assert pipeline.evaluate([batch]) == pytest.approx(expected, abs=1e-4)


def test_a_loss_that_gathers_rows_and_reads_a_weight():
    x = np.random.default_rng(0).normal(size=(7, 3)).astype("f")

    def make():
        dense = [keras.layers.Dense(3), keras.layers.Dense(3)]

        def loss(y, outputs):
            first, second = (tf.gather(outputs, rows) for rows in ([0, 1, 1], [6, 2, 4]))
            return tf.reduce_mean((first - second) ** 2) + tf.nn.l2_loss(dense[1].kernel)

        return models.seeded(keras.Sequential([keras.Input([3]), *dense])), loss

    plain, loss = make()
    weights, _ = plain_updates(plain, sgd(), [(x, x)] * 2, loss=loss)
    model, loss = make()
    pipeline = hvd_rasa.Pipeline(model, 2, stages=2)
    pipeline.compile(sgd(), loss)
    pipeline.fit([(x, x)] * 2, verbose=False)
    assert_gathers(pipeline, weights)
    if hvd_rasa.rank() % 2:
        with pytest.raises(hvd_rasa.HvdRasaError, match="kernel.*not on the last stage"):
            pipeline._runner.partition.span.require_own([variable_key(model.weights[0])])


@pytest.mark.parametrize("is_counted", [True, False], ids=["arrays", "stream"])
def test_input_from_shard(is_counted):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(21, 3)).astype("f"), random.integers(2, size=21)
    stream = tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda *_: True)

    def make():
        dense = [keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)]
        return models.seeded(keras.Sequential([keras.Input([3]), *dense]))

    pipeline, plain = hvd_rasa.Pipeline(make(), 2, stages=2), make()
    pipeline.compile(sgd(), LOSS)
    plain.compile(sgd(), LOSS, run_eagerly=True)
    data = hvd_rasa.shard((x, y) if is_counted else stream, 10, 2, shuffle=is_counted)
    history = pipeline.fit(data, epochs=2, validation_data=data, verbose=False).history
    for epoch in range(2):
        order = shuffled(21, 0, epoch) if is_counted else np.arange(21)
        plain.fit(x[order], y[order], 10, shuffle=False, verbose=0)
    assert_gathers(pipeline, plain.get_weights())
    assert history["val_loss"][-1] == pytest.approx(plain.evaluate(x, y, verbose=0), abs=1e-5)
    np.testing.assert_allclose(pipeline.predict(data), plain(x), atol=1e-5)


def test_an_encoder_decoder_transformer():
    options = {"micro_batches": 4, "schedule": "zero-bubble", "recompute": True}
    assert_trains_as_keras(models.translator, models.translator_batches, options, loss=LOSS)


@pytest.mark.parametrize(
    ("micro_batches", "updates", "rate"), [(3, 2, 0.05), (1, 1, 1e-5)], ids=["frozen", "batch-norm"]
)
def test_resnet_50(micro_batches, updates, rate):
    """With one micro-batch, batch norm too is Keras's. Its first gradients are then in the 100s."""
    make = functools.partial(models.resnet, trains_batch_norm=micro_batches == 1)
    batches = functools.partial(models.resnet_batches, updates)
    options = {"micro_batches": micro_batches, "schedule": "zero-bubble"}
    assert_trains_as_keras(make, batches, options, rate, loss="sparse_categorical_crossentropy")


def test_an_overflow_in_one_stage_is_skipped_by_all():
    def make():
        # The gradient is 300 times larger before this multiplication than after it.
        listed = [keras.layers.Dense(2, dtype="mixed_float16"), keras.layers.Rescaling(300)]
        return models.seeded(
            keras.Sequential([keras.Input([3]), *listed, keras.layers.Dense(2)]), 0.05
        )

    def optimizer():
        return keras.mixed_precision.LossScaleOptimizer(sgd(), initial_scale=2.0**17)

    batches, reference = [(np.ones((1, 3), "f"), np.ones(1, int))] * 6, make()
    weights, logs = plain_updates(reference, optimizer(), batches, loss=LOSS)
    assert logs[0] == logs[1] != logs[-1]
    pipeline = hvd_rasa.Pipeline(make(), 1, stages=[1, 2])
    pipeline.compile(optimizer(), LOSS)
    pipeline.fit(batches, verbose=False)
    assert pipeline._runner.scale.state[0] == models.loss_scale_of(reference.optimizer)
    assert_gathers(pipeline, weights)


def spread(y, logits):
    """No mean over examples, so it needs whole batches."""
    return tf.reduce_max(logits) - tf.reduce_min(logits)


@pytest.mark.parametrize(
    ("dropout", "steps", "lives"),
    [(0.3, None, [(2, 3), (2, 2)]), (0.0, 2, [(4, 3), (2, 2)])],
    ids=["same-stages", "other-stages"],
)
def test_snapshots_resume_a_fit(tmp_path, dropout, steps, lives):
    """Each of `lives` is the stages and the updates of a run that is interrupted."""
    random, folder = np.random.default_rng(0), world().broadcast("testing", tmp_path)
    x, y = random.normal(size=(20, 3)).astype("f"), random.integers(2, size=20)

    def fit(name, stages, updates, seed):
        listed = [keras.layers.Dense(4), keras.layers.Dropout(dropout), keras.layers.Dense(3)]
        model = models.seeded(keras.Sequential([keras.Input([3]), *listed, keras.layers.Dense(2)]))
        pipeline = hvd_rasa.Pipeline(model, 2, stages=[4 // stages] * stages)
        pipeline.compile(
            keras.optimizers.Adam(0.05, name="adam"), LOSS, ["accuracy", *[spread] * bool(steps)]
        )
        # The first epoch stays the best, so each stage must remember its weights of then.
        stopping = callbacks.EarlyStopping("loss", 10, 2, restore_best_weights=True)
        given = [callbacks.Snapshots(folder / name, 1e-9), stopping, Interrupt(updates)]
        options = {"callbacks": given, "steps_per_epoch": steps, "verbose": False}
        pipeline.predict(x[:2])
        pipeline._runner.partition.engine.seed = seed
        return pipeline, pipeline.fit(x, y, 8, 5, **options).history

    whole, history = fit("whole", 2, 100, seed=1)
    for seed, (stages, updates) in enumerate(lives, 1):
        with pytest.raises(Interruption):
            fit("parts", stages, updates, seed)
    left = 3 * (steps or 3) - sum(updates for _, updates in lives)
    resumed, found = fit("parts", 2, left, seed=9)
    assert found.keys() == history.keys() and len(history["loss"]) == 3
    for name, values in history.items():
        assert found[name] == pytest.approx(values, abs=1e-6)
    model = whole.gather()
    assert_gathers(resumed, model and model.get_weights())


def test_recomputation_repeats_the_dropout():
    found = []
    for recompute, dropout in [(False, 0.3), (True, 0.3), (False, 0.0)]:
        pipeline = hvd_rasa.Pipeline(language_model(dropout), 2, recompute=recompute)
        pipeline.compile(sgd(), LOSS)
        pipeline.predict(next(texts())[0])
        pipeline._runner.partition.engine.seed = 5
        found.append([pipeline.train_on_batch(*batch)["loss"] for batch in texts(3)])
    assert found[0] == pytest.approx(found[1], abs=1e-5) and abs(found[0][0] - found[2][0]) > 1e-3


def test_unbuilt_layers_stay_so_elsewhere_and_checkpoints_load_at_other_stages(tmp_path):
    def make(stages):
        layers = transformer(11, 8, 4, 8)
        pipeline = hvd_rasa.Pipeline(layers, 2, stages=stages)
        pipeline.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), LOSS)
        return pipeline, layers

    batches, path = list(texts(5)), tmp_path / "pipeline é.npz"
    first, layers = make(hvd_rasa.size())
    first.fit(batches[:3], verbose=False)
    built = world().allgather("testing", [bool(block.weights) for block in layers[1:-1]])
    assert np.sum(built, axis=0).tolist() == [1] * 4
    first.save_checkpoint(path)
    second, _ = make([2, 4])
    second.load_checkpoint(path)
    for pipeline in (first, second):
        pipeline.fit(batches[3:], verbose=False)
    model = first.gather()
    assert_gathers(second, model and model.get_weights())


class Fork(keras.layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * tf.reduce_mean(tf.square(x)))
        return x, x, tf.argmax(x, -1)


class Join(keras.layers.Layer):
    def call(self, parts):
        return parts[0] * tf.tanh(parts[1]) + tf.one_hot(parts[2], 4)


class Plain(keras.Model):
    def __init__(self, members):
        super().__init__()
        self.members = members

    def call(self, x, training=False):
        for member in self.members:
            x = member(x, training=training)
        return x


def test_tuples_integers_weights_and_added_losses():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(11, 3)).astype("f"), random.integers(4, size=11)
    weights = random.uniform(size=11).astype("f")

    def make():
        dense = [keras.layers.Dense(4, kernel_regularizer="l2") for _ in range(2)]
        return set_weights(Plain([dense[0], Fork(), Join(), dense[1]]), x)

    batches = [(x, y, weights)] * 2
    expected, logs = on_rank_0(lambda: plain_updates(make(), sgd(), batches, loss=LOSS))
    pipeline = hvd_rasa.Pipeline(list(make().members), 4, stages=[2, 2])
    pipeline.compile(sgd(), LOSS)
    for each in logs:
        assert pipeline.train_on_batch(x, y, weights) == pytest.approx(each, abs=1e-5)
    assert_gathers(pipeline, expected)


def test_fit_with_callbacks_then_evaluate_and_predict(tmp_path):
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    x = random.normal(size=(50, 3)).astype("f")
    y, folder = (x[:, 0] > 0).astype(int), world().broadcast("testing", tmp_path)

    def layers():
        norm = keras.layers.BatchNormalization(momentum=0.5)
        return [keras.layers.Dense(5), norm, keras.layers.ReLU(), keras.layers.Dense(2)]

    pipeline = hvd_rasa.Pipeline(layers(), 2, recompute=True)
    pipeline.compile(keras.optimizers.SGD(0.2), LOSS, ["accuracy"])
    given = [
        callbacks.EarlyStopping(min_delta=10, patience=3),
        callbacks.ModelCheckpoint(str(folder / "last.weights.h5"), save_weights_only=True),
        callbacks.TensorBoard(str(folder / "board")),
        callbacks.LearningRateWarmup(scale=2),
        callbacks.DriftCheck(),
        keras.callbacks.CSVLogger(str(folder / "log.csv"), append=True),
    ]
    history = pipeline.fit(x, y, 16, 9, callbacks=given, validation_data=(x, y)).history
    assert len((folder / "log.csv").read_text().splitlines()) == 5
    assert len(history["loss"]) == 4 and history["val_accuracy"][-1] > 0.85
    assert float(pipeline._runner.optimizer.learning_rate.numpy()) == pytest.approx(0.4)

    model = keras.Sequential([keras.Input([3]), *layers()])
    model.load_weights(str(folder / "last.weights.h5"))
    model.compile("sgd", LOSS, metrics=["accuracy"], run_eagerly=True)
    np.testing.assert_allclose(pipeline.predict(x, 7), model(x), atol=1e-5)
    expected = model.evaluate(x, y, 50, verbose=0, return_dict=True)
    assert pipeline.evaluate(x, y, 7) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 5}, "5 stages need at least 5 layers, and the model has 4"),
        ({"stages": 3}, "ranks cannot be divided into 3 stages"),
        ({"stages": [1, 2]}, "add up to 4"),
        ({"schedule": "zigzag"}, "gpipe or 1f1b"),
    ],
)
def test_impossible_pipelines_are_refused(options, message):
    with pytest.raises(hvd_rasa.HvdRasaError, match=message):
        hvd_rasa.Pipeline([keras.layers.ReLU() for _ in range(4)], 2, **options)


def test_a_sequence_is_told_of_each_epoch_and_replicas_follow_a_callback():
    class Batches(keras.utils.Sequence):
        ended = 0

        def __len__(self):
            return 2

        def __getitem__(self, number):
            return np.ones((4, 3), "f"), np.zeros(4, int)

        def on_epoch_end(self):
            self.ended += 1

    class Zero(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.own_layers[0].bias.assign(tf.zeros(2))

    layers, batches = [keras.layers.Dense(2), keras.layers.Dense(2)], Batches()
    pipeline = hvd_rasa.Pipeline(layers, 2, stages=2)
    pipeline.compile(sgd(), LOSS)
    pipeline.fit(batches, epochs=3, callbacks=[Zero()] * (hvd_rasa.rank() == 0), verbose=False)
    assert batches.ended == (3 if hvd_rasa.rank() == 0 else 0)
    stage = hvd_rasa.rank() % 2
    assert layers[stage].bias.numpy().any() == bool(stage)


def test_replicas_that_drift_apart_are_named(monkeypatch):
    # Each stage times its own checks. Here all must raise at once, since the job goes on.
    monkeypatch.setattr("hvd_rasa.data_parallel.agreement.comparison._SHARE_OF_THE_TIME", 1e12)
    layers, batch = [keras.layers.Dense(2), keras.layers.Dense(2)], np.ones((4, 3), "f")
    pipeline = hvd_rasa.Pipeline(layers, 2, stages=2)
    pipeline.compile(sgd(), LOSS)
    pipeline.train_on_batch(batch, np.zeros(4, int))
    replica, stage = divmod(hvd_rasa.rank(), 2)
    layers[stage].bias.assign_add(tf.fill([2], float(replica)))
    message = f"drifted apart: .*bias.* between rank {stage} and rank {stage + 2}"
    with pytest.raises(hvd_rasa.HvdRasaError, match=message):
        pipeline.fit(batch, np.zeros(4, int), 4, verbose=False)
