"""Trains the example's ResNet with `fit` or with its own loop, for `against_release.py`.

Rank 0 writes the seconds of each epoch to `result.json`.
"""

from __future__ import annotations

import inspect
import json
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import hvd_rasa
from benchmarks.keras_contenders import STEPS_PER_LOOP, network_and_lars, ours

_EPOCHS, _STEPS, _BATCH = 9, 100, 64


def with_fit() -> list[float]:
    model, lars = network_and_lars()
    random, examples = np.random.default_rng(0), _STEPS * _BATCH
    data = random.normal(size=(examples, 8, 8, 1)).astype("f"), random.integers(10, size=examples)
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(hvd_rasa.DistributedOptimizer(lars), loss, metrics=["accuracy"])
    moments = [time.perf_counter()]
    clock = tf.keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: moments.append(time.perf_counter())
    )
    # Both checkouts must do the same work, and one without this keyword has local statistics.
    local = {"local_statistics"} & set(inspect.signature(hvd_rasa.shard).parameters)
    shares = hvd_rasa.shard(data, _BATCH, **dict.fromkeys(local, True))
    model.fit(shares, epochs=_EPOCHS, callbacks=[clock], verbose=0)
    return np.diff(moments).tolist()


def with_own_loop() -> list[float]:
    _, loop = ours(_BATCH // hvd_rasa.size(), hvd_rasa.rank())
    moments = [time.perf_counter()]
    for _ in range(_EPOCHS):
        for _ in range(_STEPS // STEPS_PER_LOOP):
            loop()
        moments.append(time.perf_counter())
    return np.diff(moments).tolist()


if __name__ == "__main__":
    hvd_rasa.init()
    seconds = {"fit": with_fit, "loop": with_own_loop}[sys.argv[1]]()
    if hvd_rasa.rank() == 0:
        Path("result.json").write_text(json.dumps([{"seconds": seconds}]))
