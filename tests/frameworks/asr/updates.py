"""One update by us and by stock TensorFlowASR, on the project in the working directory."""

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr import datasets
from tensorflow_asr.schemas import TrainInput, TrainLabel
from tensorflow_asr.utils import keras_util

import hvd_rasa
from hvd_rasa.batching.buckets import BucketPlan
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.frameworks.asr.data.audio import AudioCache
from hvd_rasa.frameworks.asr.data.checks import load_corpora
from hvd_rasa.frameworks.asr.fit.updater import SpeechUpdater
from hvd_rasa.frameworks.asr.flags import read_flags
from hvd_rasa.frameworks.asr.project import load_project
from hvd_rasa.frameworks.asr.step.probe import Probe
from hvd_rasa.frameworks.asr.step.stock_layers import optimising_graphs
from tests.frameworks.asr.projects import FLAGS


def freeze_batch_norm(model):
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False


def scramble(model):
    """Fresh biases are zeros and fresh scales are ones, which would hide a wrong use of them."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(weight + random.uniform(-0.2, 0.2, weight.shape))


class Training:
    def __init__(self, *flags, frozen=False, rows=100, shapes=1):
        """`rows` is the most that a micro-batch may hold, and `shapes` the most for XLA."""
        self.project = load_project(read_flags([*FLAGS, "--dataset-type=slice", *map(str, flags)]))
        self.model, self._frozen = self.project.model, frozen
        if frozen:
            freeze_batch_norm(self.model)
        corpora = load_corpora(
            self.project, Probe(self.model), AudioCache(current_job().node, None)
        )
        self.corpus = corpora["training"]
        static = shapes * self.project.flags.jit_compile
        sizes = (rows, hvd_rasa.size(), self.project.batch_size, self.project.ga_steps, 1, static)
        self.plan = BucketPlan(self.corpus.sizes, lambda x, _: np.ones_like(x), *sizes)
        self.updater = SpeechUpdater(self.project, self.corpus, self.plan)
        hvd_rasa.broadcast(self.model)

    def steps(self):
        steps = self.plan.steps(self.plan.updates([0]), hvd_rasa.rank())
        return [[(part, self.corpus.collate(part)) for part in step] for step in steps]

    def check_against_stock(self, step_number=0, tolerance=1e-4):
        step = self.steps()[step_number]
        for momentum in self.model.optimizer.momentums:
            momentum.assign(tf.zeros(momentum.shape))
        scramble(self.model)
        before = self.model.get_weights()
        with optimising_graphs(False):  # As in training.
            loss = self.updater.update(step, (0, 0))
        after = [-np.array(momentum) for momentum in self.model.optimizer.momentums]
        batches = self._global_batches(step_number)
        assert len({np.hstack([x.ravel() for x in y]).tobytes() for y in self._everyones()}) == 1
        if hvd_rasa.rank() == 0:
            stock, gradients, stock_loss = self._stock_step(before, batches)
            assert_close(after, gradients, tolerance)
            assert_close(self.model.non_trainable_weights, stock.non_trainable_weights)
            assert np.isfinite(loss.mean)
            np.testing.assert_allclose(loss.mean, stock_loss, rtol=1e-4)
        self.model.set_weights(before)
        return list(map(len, batches))

    def check_decoding(self):
        """Returns stock's input, and what stock decodes from it."""
        ((_, batch),) = self.steps()[0]
        given = tf.nest.map_structure(tf.constant, batch)
        previous = tf.pad(given.labels, [[0, 0], [1, 0]])
        inputs = TrainInput(given.audio, given.audio_lengths, previous, given.label_lengths + 1)
        data = inputs, TrainLabel(given.labels, given.label_lengths)
        # Traced for any shape, as by stock's `test`. Run eagerly, an RNN-T fails on its own mask.
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.ndim, x.dtype), data)
        stock = tf.function(self.model.predict_step, [specs], autograph=False)(data)
        np.testing.assert_array_equal(self.updater.evaluation.decode(batch), stock["tokens"])
        return data, stock

    def _everyones(self):
        return world().allgather("testing", self.model.get_weights())

    def _global_batches(self, step_number):
        """As the ranks take them. In another order, stock's sums round differently."""
        batches = [[batch] for batch in self.plan.updates([0])[step_number]]
        by_rank = [self.plan.steps(batches, rank) for rank in range(hvd_rasa.size())]
        return [[n for step in x for part in step for n in part.clips] for x in zip(*by_rank)]

    def _stock_step(self, weights, batches):
        """Stock's own input pipeline and step, on a model that our code has never touched."""
        config = type(self.project.config)("config.yml", repodir=".")
        model = keras_util.model_from_config(config.model_config)
        model.make(batch_size=2)
        model.set_weights(weights)
        if self._frozen:
            freeze_batch_norm(model)
        model.compile(optimizer="sgd", jit_compile=False)
        total, parts = sum(map(len, batches)), []
        for batch in batches:
            training = config.data_config.train_dataset_config
            training.drop_remainder = training.indefinite = training.shuffle = False
            dataset = datasets.get(self.project.tokenizer, training, "generator")
            clips = [self.corpus.clips[number] for number in batch]
            dataset.entries = [(clip.path, "", clip.transcript) for clip in clips]
            dataset.total_steps = len(clips)
            if self.updater.program.is_one_program:  # As stock pads when it has metadata.
                _, dataset.max_input_length, dataset.max_label_length = self.plan.shape
            gradients = model._train_step(next(iter(dataset.create(len(clips)))))
            parts.append([tf.convert_to_tensor(x) * len(batch) / total for x in gradients])
        return model, list(map(sum, zip(*parts))), model.get_metrics_result()["loss"]


def assert_close(ours, stocks, tolerance=1e-4):
    """Relative to each tensor's size. A bias before batch norm has only rounding errors."""
    # `max` drops a NaN, and assert_allclose takes two NaNs, or two infinities, to be equal.
    assert all(np.isfinite(x).all() for x in [*ours, *stocks]), "a tensor is not finite"
    overall = max((np.abs(x).max() for x in stocks), default=0)
    for number, (our, stock) in enumerate(zip(ours, stocks, strict=True)):
        size = np.abs(stock).max()
        margin = tolerance * max(size, overall * 1e-2)
        if max(size, np.abs(our).max()) < 1e-5 * overall:
            continue  # Both are zero, to the rounding of a sum over all frames.
        np.testing.assert_allclose(our, stock, rtol=0, atol=margin, err_msg=f"tensor {number}")
