"""The time of a global batch in `fit`, for each way in which a batch may be divided.

launch/with-env rasa horovodrun -np 2 python benchmarks/keras_ways.py [CASE...]

The cases take turns, epoch by epoch. Each ratio is to the first case that is run.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any, Callable

import numpy as np
import tensorflow as tf

import hvd_rasa

keras = tf.keras
_BATCH, _STEPS, _ROUNDS = 128, 40, 3


class OwnStep(keras.Model):  # type: ignore[name-defined]
    def train_step(self, data: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0], training=True) - data[1]))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"loss": loss}


def contrastive(y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    scores = tf.matmul(outputs, y, transpose_b=True)
    return tf.reduce_logsumexp(scores, 1) - tf.linalg.diag_part(scores)


CASES: dict[str, dict[str, Any]] = {
    "built-in": {},
    "accumulated": {"passes": 4},
    "unknown-length": {"is_stream": True},
    "contrastive": {"loss": contrastive},
    "own-step": {"kind": OwnStep},
    "own-step-accumulated": {"kind": OwnStep, "passes": 4},
    "batch-norm": {"has_norm": True},
    "local-batch-norm": {"has_norm": True, "local_statistics": True},
}


def epoch_of(
    passes: int = 1,
    loss: object = "mse",
    kind: type = keras.Model,
    has_norm: bool = False,
    is_stream: bool = False,
    **options: Any,
) -> Callable[[], float]:
    """The function gives the seconds of a fit's second epoch."""
    x = images = keras.Input([16, 16, 3])
    for width, stride in ((16, 1), (32, 2), (32, 1), (64, 2)):
        x = keras.layers.Conv2D(width, 3, stride, "same")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x) if has_norm else x)
    model = kind(images, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x)))
    model.compile(hvd_rasa.DistributedOptimizer(keras.optimizers.SGD(1e-3), passes), loss)
    random, shapes = np.random.default_rng(0), ([16, 16, 3], [10])
    data: Any = tuple(random.normal(size=[_BATCH * _STEPS, *x]).astype("f") for x in shapes)
    if is_stream:
        data = tf.data.Dataset.from_tensor_slices(data).filter(lambda *_: True)
    shares = hvd_rasa.shard(data, _BATCH, passes, **options)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))

    def epoch() -> float:
        model.fit(shares, epochs=2, callbacks=[clock], verbose=0)
        return ends[-1] - ends[-2]

    return epoch


def main() -> None:
    hvd_rasa.init()
    epochs = {name: epoch_of(**CASES[name]) for name in sys.argv[1:] or CASES}
    seconds: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(_ROUNDS):
        for name, epoch in epochs.items():
            seconds[name].append(epoch())
    steps = {name: 1000 * statistics.median(x) / _STEPS for name, x in seconds.items()}
    for name, step in steps.items() if hvd_rasa.rank() == 0 else ():
        ratio = step / next(iter(steps.values()))
        print(f"{name}: {step:.1f} ms ({ratio:.2f})")


if __name__ == "__main__":
    main()
