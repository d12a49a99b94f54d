"""The callbacks, on ranks that see different data."""

import numpy as np
import pytest

import hvd_rasa
from hvd_rasa import callbacks
from hvd_rasa.compat import KERAS_3
from tests.data_parallel.on_ranks.problem import (
    EXAMPLES,
    RANK,
    RANKS,
    X,
    Y,
    assert_same_weights,
    case,
    distributed,
    from_all_ranks,
    keras,
    network,
    several_ranks,
    shares,
    train_plainly,
)


def compiled(optimizer="sgd", **options):
    model = network()
    model.compile(distributed(optimizer), "mse", **options)
    return model


def test_metrics_are_those_of_all_examples():
    def classifier(optimizer):
        model = network(0, middle=keras.layers.Activation("sigmoid"))
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        model.compile(optimizer, loss, metrics=[keras.metrics.AUC(from_logits=True, name="auc")])
        return model

    labels = (Y > 0).astype("float32")
    plain = classifier("sgd")
    expected = {
        prefix + name: value
        for prefix, part in [("", slice(None)), ("val_", slice(31))]
        for name, value in plain.evaluate(
            X[part], labels[part], verbose=0, return_dict=True
        ).items()
    }
    model = classifier(distributed(keras.optimizers.SGD(0.0)))
    held_out = shares((X[:31], labels[:31]), shuffle=False)
    history = model.fit(shares((X, labels), even=True), validation_data=held_out, verbose=0).history
    assert {name: values[0] for name, values in history.items()} == pytest.approx(expected, 1e-5)
    results = model.evaluate(held_out, callbacks=[callbacks.ExactMetrics()], verbose=0)
    assert results == pytest.approx([expected["val_loss"], expected["val_auc"]], 1e-5)


def test_warm_up_raises_the_rate_update_by_update():
    model = compiled(keras.optimizers.SGD(0.01), steps_per_execution=4)
    model.fit(shares(), epochs=2, callbacks=[callbacks.LearningRateWarmup(1)], verbose=0)
    line = keras.optimizers.schedules.PolynomialDecay(0.01, 10, 0.01 * RANKS)
    assert_same_weights(model, train_plainly(network(0), keras.optimizers.SGD(line)))


@pytest.mark.parametrize(
    "kind", [case(callbacks.EarlyStopping, in_ci=False), keras.callbacks.EarlyStopping]
)
def test_all_ranks_stop_early_together(kind):
    def report(epoch, logs):
        logs["score"] = float(epoch if RANK == 0 else -epoch)

    model = compiled()
    given = [keras.callbacks.LambdaCallback(on_epoch_end=report), kind("score", mode="min")]
    assert model.fit(shares(), epochs=5, callbacks=given, verbose=0).epoch == [0, 1]


def test_a_stop_on_one_rank_in_mid_epoch_ends_the_fit_on_all():
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if RANK == RANKS - 1 and batch == 2:
                self.model.stop_training = True

    model = compiled()
    assert model.fit(shares(), epochs=3, callbacks=[Stop()], verbose=0).epoch == [0]
    assert int(model.optimizer.iterations.numpy()) == 3
    assert np.ptp(from_all_ranks(model.get_weights()[0]), axis=0).max() == 0


def test_only_rank_0_writes_and_reports(tmp_path, capsys):
    model = compiled()
    given = [
        callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.weights.h5"), save_weights_only=True),
        callbacks.TensorBoard(str(tmp_path / "logs")),
        callbacks.Progress(),
        callbacks.DriftCheck(),
    ]
    model.fit(shares(), epochs=2, callbacks=given)
    written, shown = sorted(path.name for path in tmp_path.iterdir()), capsys.readouterr()
    if RANK:
        assert (written, shown.out, shown.err) == ([], "", "")
        return
    assert written == ["1.weights.h5", "2.weights.h5", "logs"]
    assert f"epoch 2/2: {EXAMPLES} examples in" in shown.err and "examples/s, loss" in shown.err
    restored = network(5)
    restored.load_weights(str(tmp_path / "2.weights.h5"))
    assert_same_weights(restored, model, 0)


def test_kerass_own_callbacks_write_on_rank_0_only(tmp_path):
    given = [
        keras.callbacks.ModelCheckpoint(str(tmp_path / "m.weights.h5"), save_weights_only=True),
        keras.callbacks.TensorBoard(str(tmp_path / "logs"), write_graph=False),
        keras.callbacks.CSVLogger(str(tmp_path / "log.csv")),
        keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), delete_checkpoint=False),
    ]
    compiled().fit(shares(), callbacks=given, verbose=0)
    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == ([] if RANK else ["backup", "log.csv", "logs", "m.weights.h5"])


def test_all_ranks_go_on_from_the_backup_of_rank_0(tmp_path):
    def fit(epochs):
        model = compiled(keras.optimizers.Adam(0.01))
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)
        return model, model.fit(shares(), epochs=epochs, callbacks=[backup], verbose=0).epoch

    fit(1)
    model, epochs = fit(2)
    assert epochs == [1]
    assert_same_weights(model, train_plainly(network(0), keras.optimizers.Adam(0.01)))


def test_rank_0_alone_saves_a_model_with_synchronised_batch_norm(tmp_path):
    model = network(middle=hvd_rasa.SyncBatchNormalization())
    model.compile(distributed("sgd"), "mse")
    path = str(tmp_path / ("model.keras" if KERAS_3 else "model"))
    if RANK == 0:
        model.save(path)
        assert_same_weights(keras.models.load_model(path), model, 0)


@several_ranks
def test_drift_under_a_custom_step_is_detected():
    class Unsynchronised(keras.Model):
        def train_step(self, data):
            self.trainable_variables[1].assign_add(np.float32([0, 0, 1e-4 * RANK, 0, 0]))
            return {"loss": 0.0}

    model = network(kind=Unsynchronised)
    model.compile("sgd")
    given = [callbacks.Broadcast(), callbacks.DriftCheck()]
    with pytest.raises(hvd_rasa.HvdRasaError, match="drifted apart by epoch 1: .*bias"):
        model.fit(X, Y, callbacks=given, verbose=0)


def test_broadcast_carries_optimizer_state_that_only_the_root_has():
    root = RANKS - 1
    model = network()
    if root == RANK:
        train_plainly(model, keras.optimizers.Adam(0.02), epochs=1)
    else:
        model.compile(keras.optimizers.Adam(0.5), "mse")
    model.compile(distributed(model.optimizer), "mse")
    model.fit(shares(), callbacks=[callbacks.Broadcast(root)], verbose=0)

    reference = train_plainly(network(root), keras.optimizers.Adam(0.02), epochs=1)
    assert_same_weights(model, train_plainly(reference, reference.optimizer, epochs=1))
