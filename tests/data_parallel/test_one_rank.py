"""What needs no launcher: imports, arguments and saving."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.callbacks.writers import atomic
from hvd_rasa.cluster.ranks import listing_at
from hvd_rasa.compat import KERAS_3
from hvd_rasa.data_parallel.input.shard import Sharding
from hvd_rasa.util.patching import installed
from tests.ranks import run

keras = tf.keras


def pairs():
    return tf.data.Dataset.from_tensor_slices((np.zeros((9, 2)), np.zeros(9)))


class Listed(keras.utils.Sequence):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, item):
        return self.batches[item]


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, hvd_rasa; assert not {'numpy', 'tensorflow', 'mpi4py'} & set(sys.modules)"
    run([sys.executable, "-c", script]).succeeded()


def test_without_a_launcher_there_is_one_rank():
    hvd_rasa.init()
    assert (hvd_rasa.rank(), hvd_rasa.local_rank(), hvd_rasa.size()) == (0, 0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hvd_rasa.DistributedOptimizer("sgd", 0), "backward_passes_per_step=0"),
        (lambda: hvd_rasa.DistributedOptimizer("sgd", 1.5), "backward_passes_per_step=1.5"),
        (lambda: hvd_rasa.DistributedOptimizer("sgd", compression="zip"), "compression='zip'"),
        (lambda: hvd_rasa.DistributedOptimizer("nothing"), "optimizer='nothing'"),
        (lambda: hvd_rasa.DistributedOptimizer(hvd_rasa.DistributedOptimizer("sgd")), "already"),
        (lambda: hvd_rasa.weighted(-1), "weight=-1"),
        (lambda: hvd_rasa.broadcast(keras.Sequential()), "no weights"),
        (lambda: hvd_rasa.broadcast([tf.Variable(1.0)], root_rank=1), "root_rank=1"),
        (lambda: hvd_rasa.shard(np.zeros(9), 2, 3), "global_batch_size=2 is too small"),
        (lambda: hvd_rasa.shard((np.zeros(9), np.zeros(8)), 2), r"\[9, 8\]"),
        (lambda: hvd_rasa.shard([], 2), "no examples"),
        (lambda: hvd_rasa.shard([np.zeros((9, 2)), np.zeros((9, 3))], 4), "Use a tuple for inputs"),
        (lambda: hvd_rasa.shard(pairs().batch(2).prefetch(1), 2), "batched already"),
        (lambda: hvd_rasa.shard(pairs().batch(3, True).map(lambda *x: x), 2), "batched already"),
        (lambda: hvd_rasa.LARS(momentum=1), "momentum=1"),
        (lambda: hvd_rasa.PolynomialDecayWithWarmup(1, 5, 5), "total_updates=5"),
        (lambda: hvd_rasa.callbacks.LearningRateWarmup(-1), "warmup_epochs=-1"),
        (lambda: hvd_rasa.callbacks.LearningRateWarmupCallback(None), "initial_lr=None"),
        (lambda: hvd_rasa.callbacks.LearningRateScheduleCallback(1, "x"), "multiplier='x'"),
        (lambda: hvd_rasa.callbacks.BroadcastGlobalVariablesCallback(0, "", [1]), "local_var"),
        (lambda: hvd_rasa.DistributedOptimizer("sgd", op=hvd_rasa.Max), "op='Max'"),
        (lambda: hvd_rasa.DistributedOptimizer("sgd", process_set=1), "argument `process_set`"),
        (lambda: hvd_rasa.DistributedGradientTape(None), "gradtape=None"),
        (lambda: hvd_rasa.allreduce("text"), "allreduce needs numbers"),
        (lambda: hvd_rasa.allreduce(1, average=True, op=hvd_rasa.Sum), "not both"),
        (lambda: hvd_rasa.allgather([{}]), "use allgather_object"),
        (lambda: hvd_rasa.broadcast(5, 1), "root_rank=1"),
        (lambda: hvd_rasa.broadcast_object(5, -1), "root_rank=-1"),
        (lambda: hvd_rasa.broadcast_variables([1.0], 0), "a list of variables"),
        (lambda: hvd_rasa.shard([1, 2], 2, read=tf.data.TextLineDataset), "one or more paths"),
        (lambda: hvd_rasa.shard([__file__], 2, read="lines"), "read='lines'"),
        (lambda: hvd_rasa.shard(Listed([]), 2), "one batch or more"),
        (lambda: hvd_rasa.shard(Listed([np.ones(2), np.ones(3), np.ones(2)]), 2), "Batch 1 of"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(hvd_rasa.HvdRasaError, match=message):
        call()


def test_a_list_of_arrays_beside_the_targets_is_several_inputs():
    first, second, y = np.arange(18).reshape(9, 2), np.ones((9, 3)), np.arange(9)
    inputs, targets = next(iter(hvd_rasa.shard(([first, second], y), 4)))
    np.testing.assert_array_equal(inputs[0], first[targets.numpy()])
    assert inputs[1].shape == (4, 3)


def test_a_sequences_batches_may_hold_several_inputs_of_different_lengths():
    batches = [([np.ones((2, n), int), np.full(2, n)], [n, n], None) for n in (1, 3, 2)]
    (tokens, lengths), targets = next(iter(hvd_rasa.shard(Listed(batches), 3, shuffle=False)))
    assert tokens.numpy().tolist() == [[1, 0, 0], [1, 0, 0], [1, 1, 1]]
    assert lengths.numpy().tolist() == targets.numpy().tolist() == [1, 1, 3]


def test_a_ranks_only_device_is_also_at_its_local_rank():
    with installed(listing_at(3, "CPU")):
        devices = tf.config.experimental.list_physical_devices("CPU")
    assert [devices[3]] == devices[:] == tf.config.list_physical_devices("CPU")


def test_batch_may_cut_a_stream_into_examples():
    sequences = tf.data.Dataset.range(20).batch(5, True).map(lambda x: (x[:-1], x[1:]))
    assert next(iter(hvd_rasa.shard(sequences, 3)))[0].shape == (3, 4)
    assert next(iter(hvd_rasa.shard(pairs().batch(2).unbatch(), 3)))[0].shape == (3, 2)


def test_a_generator_of_whole_batches_is_refused():
    specs = (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 2]))
    batches = tf.data.Dataset.from_generator(lambda: [(np.eye(2),) * 2], output_signature=specs)
    with pytest.raises(hvd_rasa.HvdRasaError, match="give it single examples"):
        small_model(hvd_rasa.DistributedOptimizer("sgd")).fit(hvd_rasa.shard(batches, 2))


def small_model(optimizer, loss="mse"):
    layers = [keras.Input([2]), keras.layers.Dense(2), hvd_rasa.SyncBatchNormalization()]
    model = keras.Sequential(layers)
    model.compile(optimizer, loss)
    return model


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_plain_optimizer_makes_one_update_of_sharded_micro_batches(jit_compile):
    x, y = np.random.default_rng(0).normal(size=(2, 8, 2)).astype("float32")
    ours, whole = (keras.Sequential([keras.Input([2]), keras.layers.Dense(2)]) for _ in range(2))
    whole.set_weights(ours.get_weights())
    for model in (ours, whole):
        model.compile("sgd", "mse", jit_compile=jit_compile)
    ours.fit(hvd_rasa.shard((x, y), 8, 2), verbose=0)
    whole.train_on_batch(x, y)
    for found, expected in zip(ours.get_weights(), whole.get_weights()):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_other_backward_passes_than_those_of_shard_are_refused():
    model = small_model(hvd_rasa.DistributedOptimizer("sgd"))
    with pytest.raises(hvd_rasa.HvdRasaError, match=r"is 2 in shard\(\) and 1 in"):
        model.fit(hvd_rasa.shard((np.ones((8, 2), "float32"),) * 2, 8, 2), verbose=0)


def test_a_script_without_shard_must_say_whether_its_passes_are_averaged(monkeypatch):
    monkeypatch.setattr(Sharding, "latest", None)
    model = small_model(hvd_rasa.DistributedOptimizer("sgd", backward_passes_per_step=2))
    with pytest.raises(hvd_rasa.HvdRasaError, match="average_aggregated_gradients=False"):
        model.fit(np.eye(2), np.eye(2), verbose=0)
    pairs = [(tf.ones_like(weight), weight) for weight in model.trainable_weights]
    with pytest.raises(hvd_rasa.HvdRasaError, match="average_aggregated_gradients=False"):
        model.optimizer.apply_gradients(pairs)
    model.optimizer.apply_gradients(pairs, weight=2)
    assert int(model.optimizer.iterations) == 0


def test_a_checkpoint_that_may_not_overwrite_asks_first(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "n")
    (path := tmp_path / "model.weights.h5").write_text("the user's")
    atomic(small_model("sgd").save_weights)(str(path), overwrite=False)
    assert path.read_text() == "the user's"


def test_an_active_strategy_is_refused():
    optimizer = hvd_rasa.DistributedOptimizer("sgd")
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        with pytest.raises(hvd_rasa.HvdRasaError, match="OneDeviceStrategy"):
            hvd_rasa.DistributedOptimizer("sgd")
        with pytest.raises(hvd_rasa.HvdRasaError, match="OneDeviceStrategy"):
            optimizer.apply_gradients([(tf.constant(1.0), tf.Variable(1.0))])


LOAD_WITHOUT_US = """
import sys
sys.modules["hvd_rasa"] = sys.modules["horovod"] = None
import numpy as np, tensorflow as tf
for path in sys.argv[2:]:
    model = tf.keras.models.load_model(path)
    np.testing.assert_allclose(model(np.eye(2)), np.load(sys.argv[1]), atol=1e-6)
    model.train_on_batch(np.eye(2), np.eye(2))
    # Keras 2 restores no optimizer state from a SavedModel folder.
    assert path.endswith("/m") or int(model.optimizer.iterations.numpy()) == 3, path
"""


@pytest.mark.slow
def test_a_saved_model_loads_and_trains_in_plain_keras(tmp_path):
    model = small_model(hvd_rasa.DistributedOptimizer("adam", 2, average_aggregated_gradients=True))
    paths = [str(tmp_path / name) for name in (["m.keras"] if KERAS_3 else ["m.h5", "m"])]
    data = np.random.default_rng(0).normal(size=(8, 2))
    saving = [hvd_rasa.callbacks.ModelCheckpoint(path) for path in paths]
    model.fit(data, data, batch_size=2, callbacks=saving, verbose=0)
    np.save(tmp_path / "outputs.npy", model(np.eye(2)))
    run([sys.executable, "-c", LOAD_WITHOUT_US, tmp_path / "outputs.npy", *paths]).succeeded()


def test_only_a_users_own_dataset_is_autotuned():
    assert hvd_rasa.shard(np.arange(9), 3).options().autotune.enabled is False
    assert hvd_rasa.shard(pairs(), 3).options().autotune.enabled is None
