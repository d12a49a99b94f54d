"""One side of `breadth`'s Keras rows: times `fit`, `evaluate` and `predict` on each model named.

Alone it is plain Keras, and under a launcher it uses hvd-rasa. The seconds of a batch in each call
go to `result.json`.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow as tf

import hvd_rasa
from examples.pipeline.transformer import transformer
from hvd_rasa.cluster.launcher import under_mpi

keras: Any = tf.keras
layers = keras.layers
_BATCH, _CLASSES, _ROUNDS = 64, 10, 3


class Case(NamedTuple):
    stack: Callable[[], list[Any]]
    shape: tuple[int, ...]
    steps: int  # In an epoch.
    vocabulary: int = 0  # If there is one, the inputs are tokens.
    optimizer: str = "adam"


def _dense(*widths: int) -> list[Any]:
    return [layers.Dense(width, "relu") for width in widths]


def _convolutions(size: object, *widths: int) -> list[Any]:
    stack = []
    for width in widths:
        stack += [layers.Conv2D(width, size, padding="same", activation="relu"), layers.MaxPool2D()]
    return [*stack, layers.Flatten()]


def _lstms(width: int, count: int) -> list[Any]:
    return [layers.LSTM(width, return_sequences=number < count - 1) for number in range(count)]


def _transformer(width: int, blocks: int) -> list[Any]:
    return [*transformer(1000, width, blocks, 32)[:-1], layers.GlobalAveragePooling1D()]


def _embedding() -> list[Any]:
    return [layers.Embedding(400_000, 128), layers.GlobalAveragePooling1D()]


def _mobile_net() -> list[Any]:
    options = {"include_top": False, "weights": None, "pooling": "avg"}
    return [keras.applications.MobileNetV2((32, 32, 3), alpha=0.5, **options)]


CASES = {
    "small dense": Case(lambda: _dense(128), (784,), 400),
    "medium dense with RMSprop": Case(lambda: _dense(512, 512), (784,), 150, optimizer="rmsprop"),
    "large dense": Case(lambda: _dense(2048, 2048, 2048), (784,), 20),
    "small convolutional": Case(lambda: _convolutions(3, 16, 32), (28, 28, 1), 100),
    "medium MobileNetV2": Case(_mobile_net, (32, 32, 3), 20),
    "large convolutional": Case(lambda: _convolutions(3, 128, 256, 512), (32, 32, 3), 8),
    "wide filters": Case(lambda: _convolutions((11, 21), 16, 32), (40, 80, 1), 4),
    "small LSTM": Case(lambda: _lstms(64, 1), (28, 28), 100),
    "large LSTM": Case(lambda: _lstms(512, 2), (50, 64), 4),
    "small Transformer": Case(lambda: _transformer(64, 2), (32,), 40, 1000),
    "large Transformer": Case(lambda: _transformer(384, 4), (32,), 3, 1000),
    "large embedding": Case(_embedding, (50,), 10, 400_000, "sgd"),
}


def seconds_a_batch(case: Case, is_distributed: bool) -> dict[str, float]:
    """Of `fit`, a steady epoch is timed. Of the others, a whole call that has nothing to trace."""
    random, examples = np.random.default_rng(0), case.steps * _BATCH
    x: np.ndarray = random.standard_normal((examples, *case.shape), np.float32)
    if case.vocabulary:
        x = random.integers(1, case.vocabulary, x.shape, np.int32)
    y = random.integers(_CLASSES, size=examples)
    inputs = keras.Input(case.shape, dtype=x.dtype.name)
    model = keras.Sequential([inputs, *case.stack(), layers.Dense(_CLASSES, "softmax")])
    optimizer = hvd_rasa.DistributedOptimizer(case.optimizer) if is_distributed else case.optimizer
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    unlabelled: dict[str, Any] = {"x": x, "batch_size": _BATCH}
    labelled = {**unlabelled, "y": y}
    if is_distributed:
        labelled = unlabelled = {"x": hvd_rasa.shard((x, y), _BATCH)}

    ends: dict[str, list[float]] = {"fit": [], "evaluate": [], "predict": []}
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends["fit"].append(time.perf_counter())
    )
    model.fit(**labelled, epochs=1 + _ROUNDS, callbacks=[clock], verbose=0)
    for call, given in {"evaluate": labelled, "predict": unlabelled}.items():
        for _ in range(1 + _ROUNDS):
            getattr(model, call)(**given, verbose=0)
            ends[call].append(time.perf_counter())
    return {call: statistics.median(np.diff(times)) / case.steps for call, times in ends.items()}


def main() -> None:
    """A model is run if its name contains any of the arguments."""
    if is_distributed := under_mpi():
        hvd_rasa.init()
    found = {}
    for name, case in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            for call, seconds in seconds_a_batch(case, is_distributed).items():
                found[f"{name}, a batch of `{call}`"] = seconds
    if not is_distributed or hvd_rasa.rank() == 0:
        Path("result.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
