"""Functional models, class weights, loss scaling and snapshots, in one process."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.callbacks import snapshots
from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.compat.layers import reattached, with_attachments
from hvd_rasa.pipeline.balance import measure
from hvd_rasa.pipeline.graph import Graph
from hvd_rasa.pipeline.partition import Span
from tests.pipeline import models
from tests.pipeline.models import LOSS, layers, plain_updates, seeded, sgd

X = np.random.default_rng(0).normal(size=(10, 3)).astype("f")
Y = np.arange(10) % 3


def small(dtype=None):
    x = keras.Input([3])
    hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", dtype=dtype)(x)
    return seeded(keras.Model(x, layers.Dense(3)(models.Restraint(dtype=dtype)(hidden))))


def assert_weights(pipeline, expected, atol=1e-5):
    for ours, theirs in zip(pipeline.gather().get_weights(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol)


def test_every_cut_of_a_tangled_model_gives_its_outputs_and_masks():
    model, (x, _) = models.tangle(), next(models.tangle_batches())
    graph, x = Graph(model), list(map(tf.constant, x))
    expected, count = with_attachments(model(x)), len(graph.nodes)
    assert not any(isinstance(node.layer, keras.Model) for node in graph.nodes)
    for cut in range(1, count):
        middle, _ = Span(graph, range(cut))(x, False)
        sent = [
            None if part is None else tf.constant(part.numpy()) for part in with_attachments(middle)
        ]
        outputs, _ = Span(graph, range(cut, count))(reattached([0] * len(middle), sent), False)
        for ours, theirs in zip(with_attachments(outputs), expected, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_recurrent_layers_and_the_models_own_losses_train_as_in_keras():
    def make():
        ids = keras.Input([None], dtype="int32")
        sequence, *state = layers.LSTM(2, return_sequences=True, return_state=True)(
            layers.Embedding(7, 2, mask_zero=True)(ids)
        )
        head = layers.Dense(3)
        model = keras.Model(ids, head(layers.GRU(2)(sequence, initial_state=state[1])))
        if not KERAS_3:  # Only Keras 2 has these.
            model.add_loss(tf.reduce_mean(state[0] ** 2))
            model.add_loss(lambda: tf.nn.l2_loss(head.kernel))
        return seeded(model)

    batch = models.padded(np.random.default_rng(0), 10, 7), Y
    expected, (logs,) = plain_updates(make(), keras.optimizers.SGD(1.0), [batch], loss=LOSS)
    pipeline = hvd_rasa.Pipeline(make(), 3)
    pipeline.compile(keras.optimizers.SGD(1.0), LOSS)
    assert pipeline.train_on_batch(*batch) == pytest.approx(logs, abs=1e-5)
    assert_weights(pipeline, expected)


def test_a_nested_model_keeps_keras_rules_for_training_and_for_its_inputs():
    inner_input, x = keras.Input([1]), keras.Input([], dtype="int32")
    inner = keras.Model(inner_input, layers.BatchNormalization()(inner_input))
    model, ids = keras.Model(x, inner(x, training=False)), tf.constant([1, 2, 6])
    for graph, whole in [(Graph(model), model), (Graph([inner]), inner)]:
        assert isinstance(graph.nodes[-1].layer, layers.BatchNormalization)
        (found,), _ = Span(graph, range(len(graph.nodes)))([ids], True)
        np.testing.assert_allclose(found, whole(ids, training=True), atol=1e-6)
    assert len(Graph([inner], sizes=[1]).nodes) == 1


def test_costs_have_the_weights_the_activations_and_what_cannot_be_sent():
    text = keras.Input([1], dtype="string")
    ids = layers.Hashing(5)(
        layers.Lambda(tf.strings.lower, lambda shape: shape, dtype="string")(text)
    )
    graph = Graph(keras.Model(text, layers.Dense(100, "tanh")(layers.Embedding(5, 8)(ids))))
    costs = measure(graph, [tf.constant([["a"], ["b"]])])
    assert [cost.crossing for cost in costs] == [np.inf, 2 * 8, 2 * 8 * 4, 2 * 100 * 4]
    assert sum(costs[-1].weights.values()) == 4 * (8 + 1) * 100 * 4
    assert costs[-1].activations >= 2 * (8 + 100) * 4


def test_dicts_match_by_name_and_an_output_needs_no_loss():
    def make():
        inputs = [keras.Input([3], name="b"), keras.Input([1], name="a")]
        hidden = layers.Dense(3)(layers.Concatenate()(inputs))
        outputs = {name: layers.Dense(3, name=f"head_{name}")(hidden) for name in "zyx"}
        return seeded(keras.Model(inputs, outputs))

    x, y, weights = {"a": X[:, 0], "b": X}, {"z": Y, "x": X}, {"z": X[:, 0] ** 2, "x": X[:, 1] ** 2}
    options = {"loss": {"z": LOSS, "x": "mse"}, "loss_weights": {"z": 1.0, "x": 0.3}}
    reference = make()
    _, logs = plain_updates(reference, sgd(), [(x, y, weights)] * 2, **options)
    pipeline = hvd_rasa.Pipeline(make(), 3)
    pipeline.compile(sgd(), **options)
    for given, each in zip([x, [x["b"], x["a"]]], logs):
        found = pipeline.train_on_batch(given, y, weights)
        assert found["loss"] == pytest.approx(each["loss"], abs=1e-5)
    assert set(found) == {"loss", "x_loss", "z_loss"}
    assert_weights(pipeline, reference.get_weights())
    predictions = pipeline.predict(x, 4)
    for name, expected in reference([X, X[:, :1]]).items():
        np.testing.assert_allclose(predictions[name], expected, atol=1e-5)


@pytest.mark.parametrize("form", ["classes", "column", "one-hot"])
def test_class_weight_is_that_of_keras(form):
    y = {"classes": Y, "column": Y[:, None], "one-hot": np.eye(3, dtype="f")[Y]}[form]
    loss = keras.losses.CategoricalCrossentropy(from_logits=True) if form == "one-hot" else LOSS
    options = {"batch_size": 6, "shuffle": False, "verbose": 0, "validation_data": (X, y)}
    reference, pipeline = small(), hvd_rasa.Pipeline(small(), 4)
    reference.compile(sgd(), loss, run_eagerly=True)
    pipeline.compile(sgd(), loss)
    expected = reference.fit(X, y, class_weight={0: 3.0, 1: 1.0, 2: 0.2}, **options).history
    history = pipeline.fit(X, y, class_weight={0: 3, 2: 0.2}, **options).history
    assert history["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-5)
    assert_weights(pipeline, reference.get_weights())


def test_class_weight_weighs_each_position_and_multiplies_sample_weights():
    def make():
        return seeded(keras.Sequential([keras.Input([3, 1]), layers.Dense(3)]))

    x, y, by_row = X[..., None], np.arange(30).reshape(10, 3) // 4 % 3, X[:, 0] ** 2
    weights = by_row[:, None] * np.float32([3, 1, 0.2])[y]
    expected, _ = plain_updates(make(), sgd(), [(x, y, weights)], loss=LOSS)
    pipeline = hvd_rasa.Pipeline(make(), 4)
    pipeline.compile(sgd(), LOSS)
    pipeline.train_on_batch(x, y, by_row, class_weight={0: 3, 2: 0.2})
    assert_weights(pipeline, expected)


def test_a_dynamic_loss_scale_falls_and_rises_as_in_keras(tmp_path):
    def optimizer():
        adam = keras.optimizers.Adam(0.01, epsilon=1e-2)
        options = {"initial_scale": 2.0**24, "dynamic_growth_steps": 2}
        return keras.mixed_precision.LossScaleOptimizer(adam, **options)

    def make():
        made = hvd_rasa.Pipeline(small("mixed_float16"), 1)
        made.compile(optimizer(), LOSS)
        return made

    reference, pipeline, scales = small("mixed_float16"), make(), []
    reference.compile(optimizer(), LOSS, run_eagerly=True)
    for step in range(14):
        if step == 11:
            pipeline.save_checkpoint(tmp_path / "checkpoint")
            pipeline = make()
            pipeline.load_checkpoint(tmp_path / "checkpoint")
        reference.train_on_batch(X, Y)
        pipeline.train_on_batch(X, Y)
        scales.append(models.loss_scale_of(reference.optimizer))
        assert pipeline._runner.scale.state[0] == scales[-1]
    assert min(np.diff(scales)) < 0 < max(np.diff(scales))
    assert_weights(pipeline, reference.get_weights(), atol=2e-4)


def test_a_float16_model_is_scaled_so_that_small_gradients_survive():
    def change(dtype):
        model = [layers.Dense(3, dtype=dtype, kernel_initializer="zeros", use_bias=False)]
        pipeline = hvd_rasa.Pipeline(model, 2)
        pipeline.compile(keras.optimizers.SGD(1e8), LOSS, loss_weights=1e-8)
        pipeline.train_on_batch(X, Y)
        return model[0].get_weights()[0]

    np.testing.assert_allclose(change("mixed_float16"), change("float32"), atol=5e-3)


def test_a_fixed_loss_scale_changes_nothing():
    options = {"learning_rate": 0.1, "global_clipnorm": 0.1}
    expected, _ = plain_updates(small(), keras.optimizers.SGD(**options), [(X, Y)], loss=LOSS)
    if KERAS_3:
        optimizer = keras.optimizers.SGD(loss_scale_factor=64, **options)
    else:
        optimizer = keras.mixed_precision.LossScaleOptimizer(
            keras.optimizers.SGD(**options), False, 64
        )
    pipeline = hvd_rasa.Pipeline(small(), 3)
    pipeline.compile(optimizer, LOSS)
    pipeline.train_on_batch(X, Y)
    assert_weights(pipeline, expected)


def test_only_the_same_fit_resumes_and_a_finished_one_makes_no_update(tmp_path, monkeypatch):
    def fit(updates, shift=0.0, **options):
        monkeypatch.setattr(snapshots, "_finished", Counter())  # As in a new process.
        model = small()
        model.set_weights([weight + shift for weight in model.get_weights()])
        pipeline = hvd_rasa.Pipeline(model, 2)
        pipeline.compile(sgd(), LOSS)
        given = [snapshots.Snapshots(tmp_path), models.Interrupt(updates)]
        return pipeline, pipeline.fit(X, Y, 5, 2, callbacks=given, verbose=False, **options)

    first, history = fit(4)
    again, found = fit(0)
    assert found.history == history.history
    assert_weights(again, first.gather().get_weights(), atol=0)
    for change in ({"shift": 0.1}, {"class_weight": {0: 2}}, {"shuffle": False}):
        with pytest.raises(models.Interruption):
            fit(0, **change)


def test_bad_data_is_no_overflow():
    pipeline = hvd_rasa.Pipeline(small(), 1)
    pipeline.compile(keras.mixed_precision.LossScaleOptimizer(sgd()), LOSS)
    with pytest.raises(hvd_rasa.HvdRasaError, match="5 updates in a row were skipped"):
        pipeline.fit(X * np.nan, Y, 2, verbose=False)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"loss": ["mse"]}, {}, r"`loss` must match the model's outputs \(p, q\), but it has 1"),
        ({"loss": {"r": "mse"}}, {}, "`loss` must match .* the keys r"),
        ({"loss_weights": [1, "2"]}, {}, "loss_weights=.* a number for each output"),
        ({}, {"x": {"b": X}}, r"`x` must match the model's inputs \(a\), .* nothing for a"),
        ({}, {"x": X[:, :2]}, r"shape \(10, 2\) for a, and not \(None, 3\)"),
        ({}, {"y": {"p": X}}, "`y` must match .* nothing for q"),
        ({}, {"class_weight": {0: 1}}, "class_weight needs a model with one output"),
    ],
)
def test_what_does_not_match_the_model_is_named(options, arguments, message):
    x = keras.Input([3], name="a")
    pipeline = hvd_rasa.Pipeline(keras.Model(x, [layers.Dense(3, name=n)(x) for n in "pq"]), 2)
    with pytest.raises(hvd_rasa.HvdRasaError, match=message):
        pipeline.compile("sgd", **{"loss": "mse", **options})
        pipeline.train_on_batch(**{"x": X, "y": [X, X], **arguments})


def test_a_model_with_its_own_step_and_a_bad_class_weight_are_refused():
    class Own(keras.Model):
        def train_step(self, data):
            return {}

    x = keras.Input([3])
    with pytest.raises(hvd_rasa.HvdRasaError, match="ignore this model's own train_step"):
        hvd_rasa.Pipeline(Own(x, layers.Dense(1)(x)), 2)
    pipeline = hvd_rasa.Pipeline(small(), 2)
    pipeline.compile("sgd", LOSS)
    with pytest.raises(hvd_rasa.HvdRasaError, match=r"class_weight\[1\]=-1 is not valid"):
        pipeline.fit(X, Y, class_weight={1: -1})
    with pytest.raises(hvd_rasa.HvdRasaError, match="sample_weight goes with arrays"):
        pipeline.fit([(X, Y)], sample_weight=X[:, 0])


def test_a_fit_ends_with_the_averages_and_a_metric_sees_whole_batches():
    def spread(y, logits):
        return tf.reduce_max(logits) - tf.reduce_min(logits)

    plain, pipeline, logs = small(), hvd_rasa.Pipeline(small(), 2), []
    for trainer in (plain, pipeline):
        trainer.compile(
            keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9), LOSS, metrics=[spread]
        )
        logs.append(trainer.fit(X, Y, 5, 2, shuffle=False, verbose=0).history["spread"])
    assert_weights(pipeline, plain.get_weights())
    assert logs[1] == pytest.approx(logs[0], 1e-5)


class Summing(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(x))
        return x


@pytest.mark.parametrize(
    ("middle", "loss", "message"),
    [
        (lambda: layers.Lambda(lambda x: x - tf.reduce_mean(x, 0), name="centre"), LOSS, "centre"),
        (lambda: Summing(name="summing"), LOSS, "summing .* no mean"),
    ],
)
def test_what_micro_batches_cannot_compute_is_refused(middle, loss, message):
    pipeline = hvd_rasa.Pipeline([layers.Dense(3), middle()], 2)
    pipeline.compile("sgd", loss)
    with pytest.raises(hvd_rasa.HvdRasaError, match=message):
        pipeline.train_on_batch(X, Y)


def test_a_draw_that_cannot_be_repeated_is_refused_only_if_the_loss_needs_that():
    def train(loss):
        noise = layers.Lambda(lambda x: x * tf.random.gamma([3], 2.0), lambda shape: shape)
        pipeline = hvd_rasa.Pipeline([layers.Dense(3), noise], 2)
        pipeline.compile("sgd", loss)
        return pipeline.train_on_batch(X, X)

    assert train(lambda y, x: tf.square(y - x))["loss"] > 0
    with pytest.raises(hvd_rasa.HvdRasaError, match="RandomGamma.* a loss that is no mean"):
        train(models.pairwise)
