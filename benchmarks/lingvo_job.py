"""The task of `breadth`'s Lingvo row. As a program, it writes the seconds of stock's steps.

Stock's own pipelining fails on this task, so its cells run one after another on the whole batch.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

from lingvo import compat as tf
from lingvo import model_registry
from lingvo.core import gpipe
from lingvo.tasks.lm import layers

from examples.pipeline.lingvo_task import SmallGPipeLm

STEPS = 8


@model_registry.RegisterSingleTaskModel
class Timed(SmallGPipeLm):
    def Train(self) -> Any:
        return super().Train().Set(bucket_batch_limit=[64])

    def Task(self) -> Any:
        task = super().Task()
        task.lm = layers.GPipeTransformerLm.CommonParams(
            vocab_size=self.Train().tokenizer.vocab_size,
            model_dim=384,
            hidden_dim=1536,
            num_heads=6,
            num_layers=4,
            splits=2,
            num_micro_batches=8,
            num_shards=1,
            residual_dropout_prob=self.DROPOUT,
        )
        task.train.Set(learning_rate=1e-4, max_steps=STEPS)
        return task


def stocks_steps() -> list[float]:
    tf.flags.FLAGS(["stock"])
    gpipe.PipeliningLayer.FProp = gpipe.SeqLayer.FProp
    seconds = []
    with tf.Graph().as_default():
        model = Timed().Model().Set(input=Timed().Train()).Instantiate()
        model.ConstructFPropBPropGraph()
        session = tf.Session(config=tf.config_pb2.ConfigProto(allow_soft_placement=True))
        session.run(tf.global_variables_initializer())
        for _ in range(STEPS):
            start = time.perf_counter()
            session.run(model.GetTask().train_op)
            seconds.append(time.perf_counter() - start)
    return seconds


def logged_steps(logdir: Path) -> list[float]:
    (events,) = logdir.glob("train/events.*")
    values = [x for event in tf.train.summary_iterator(str(events)) for x in event.summary.value]
    return [1 / float(tf.make_ndarray(x.tensor)) for x in values if x.tag == "global_step/sec"]


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(stocks_steps()))
