"""Registered tasks, and stock Lingvo's results on them. Copied into each test's folder."""

import json
import sys

import numpy as np
from lingvo import compat as tf
from lingvo import model_registry
from lingvo.core import (
    base_input_generator,
    checkpointer,
    cluster_factory,
    gpipe,
    optimizer,
    py_utils,
    tokenizers,
)
from lingvo.tasks.lm import layers, model
from lingvo_task import SmallGPipeLm


class SameBatch(base_input_generator.BaseInputGenerator):
    @classmethod
    def Params(cls):
        params = super().Params().Set(name="input", batch_size=7)
        params.Define("tokenizer", tokenizers.AsciiTokenizer.Params(), "")
        return params

    def _InputBatch(self):
        random, rows = np.random.default_rng(0), self.InfeedBatchSize()
        ids, labels = random.integers(3, 64, (2, rows, 30), dtype=np.int32)
        weights = np.float32(np.arange(30) < random.integers(1, 12, (rows, 1)))
        batch = py_utils.NestedMap(ids=ids, labels=labels, weights=weights, paddings=1 - weights)
        batch.word_count = np.ones(rows, np.int32)
        return batch.Transform(tf.constant)


@model_registry.RegisterSingleTaskModel
class Exact(SmallGPipeLm):
    """A step moves each weight by its gradient, after the penalty and clipping."""

    DROPOUT = 0.0

    def Train(self):
        return SameBatch.Params()

    def Task(self):
        task = super().Task()
        task.name = "1st"  # The name of Lingvo's own task also starts with a digit.
        task.random_seed = 3
        task.train.Set(optimizer=optimizer.SGD.Params(), learning_rate=1.0)
        task.train.Set(clip_gradient_norm_to_value=0.5, l2_regularizer_weight=1e-3)
        task.train.save_interval_steps = 1
        return task


@model_registry.RegisterSingleTaskModel
class Summed(Exact):
    def Task(self):
        task = super().Task()
        task.train.sum_loss_across_tokens_in_batch = True
        return task


@model_registry.RegisterSingleTaskModel
class OftenSaved(SmallGPipeLm):
    def Task(self):
        task = super().Task()
        task.lm.stack.Set(num_encoder_layers=2, splits=2)
        task.train.save_interval_steps = 4
        return task


@model_registry.RegisterSingleTaskModel
class Recurrent(SmallGPipeLm):
    def Task(self):
        return model.LanguageModel.Params().Set(name="lm", lm=layers.RnnLm.Params())


def in_sequence(name, logdir):
    """Stock's graph, with the cells one after another, restored by stock's checkpointer."""
    gpipe.PipeliningLayer.FProp = gpipe.SeqLayer.FProp
    whole = model_registry.GetParams(name, "Train").Instantiate()
    whole.ConstructFPropBPropGraph()
    saver = checkpointer.Checkpointer(f"{logdir}/train", whole)
    session = tf.Session(config=tf.config_pb2.ConfigProto(allow_soft_placement=True))
    assert saver.Restore(session)
    return whole, saver, session


def stock_fails():
    with tf.Graph().as_default():
        try:
            params = model_registry.GetParams("lingvo_task.SmallGPipeLm", "Train")
            params.input.bucket_batch_limit = [4]
            params.Instantiate().ConstructFPropBPropGraph()
        except AssertionError as error:
            print("stock raises", error)


def stock_restores():
    with tf.Graph().as_default():
        whole, _, session = in_sequence("lingvo_task.SmallGPipeLm", "logs")
        print("restored step", *session.run([whole.global_step, whole.GetTask().loss]))


def second_step_is_stocks(replicas=1, name="tasks.Exact"):
    """With a dense gradient for the embedding, which stock would clip and penalise by its rows."""
    gradients = tf.gradients
    tf.gradients = lambda *given, **options: [
        None if x is None else tf.convert_to_tensor(x) for x in gradients(*given, **options)
    ]
    cluster = cluster_factory.ForTestingWorker("sync", "trainer_client", cpus=replicas)
    with tf.Graph().as_default(), cluster:
        whole, saver, session = in_sequence(name, "exact")
        variables = whole.vars.Flatten()
        ours = session.run(variables)
        saver.RestoreFromPath(session, "exact/train/ckpt-00000001")
        before = session.run(variables)
        metrics = session.run(whole.GetTask().eval_metrics)
        session.run(whole.GetTask().train_op)
        stocks = session.run(variables)
    print("error", distance(stocks, ours), "in changes of", distance(stocks, before))
    print("metrics", json.dumps({name: float(value) for name, (value, _) in metrics.items()}))


def second_step_of_two_replicas():
    second_step_is_stocks(2, "tasks.Summed")


def distance(first, second):
    """NumPy's maximum passes a NaN on, where Python's would drop it."""
    return np.max([np.abs(one - other).max() for one, other in zip(first, second, strict=True)])


def main():
    tf.flags.FLAGS(["stock"])
    for name in sys.argv[1:]:
        globals()[name]()
