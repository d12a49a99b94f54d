"""Trains on the stand-in in each way that is named, and writes each rank's counts for a step."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import hvd_rasa
from hvd_rasa.cluster.ranks import world
from tests.cuda.stand_in import Counts, count

keras = tf.keras
ROWS, WIDTH, MICRO_BATCHES = 32, 64, 4


def layers():
    return [keras.layers.Dense(WIDTH, "relu") for _ in range(4)]


def fit(**options):
    """With no options it is plain Keras, which needs static shapes to get through the stand-in."""
    model, optimizer = keras.Sequential([keras.Input([WIDTH]), *layers()]), keras.optimizers.Adam()
    if options:
        optimizer = hvd_rasa.DistributedOptimizer(optimizer, **options)
    model.compile(optimizer, "mse", jit_compile=False)

    def epoch(steps):
        x = np.ones((steps * ROWS, WIDTH), np.float32)
        data = tf.data.Dataset.from_tensor_slices((x, x)).batch(ROWS, drop_remainder=True)
        if options:
            data = hvd_rasa.shard((x, x), global_batch_size=ROWS)
        return count(lambda: model.fit(data, verbose=0))

    # The first traces, and the difference of the others leaves out what an epoch does once.
    _, short, long = map(epoch, (2, 5, 15))
    return Counts(*(np.subtract(long, short) / 10))


def pipeline():
    model = hvd_rasa.Pipeline(layers(), MICRO_BATCHES, stages=[2, 2])
    model.compile(keras.optimizers.Adam(), "mse")
    x = np.ones((ROWS, WIDTH), np.float32)
    model.train_on_batch(x, x)
    return count(lambda: model.train_on_batch(x, x))


if __name__ == "__main__":
    hvd_rasa.init()
    ways = {
        "stock": fit,
        "plain": lambda: fit(jit_compile=False),
        "compiled": lambda: fit(jit_compile=True),
        "pipeline": pipeline,
    }
    found = {name: world().allgather("counting", ways[name]()) for name in sys.argv[1:]}
    if hvd_rasa.rank() == 0:
        Path("counts.json").write_text(json.dumps(found))
