"""Trains a character language model on a text file, with one stage on each rank.

horovodrun -np 4 python examples/pipeline/language_model.py README.md
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tensorflow as tf
from transformer import transformer

import hvd_rasa

LONGEST = 64
ROWS = 32


def batches(ids: np.ndarray, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each batch has its own length."""
    random = np.random.default_rng(seed)
    while True:
        length = random.integers(LONGEST // 2, LONGEST + 1)
        windows = ids[random.integers(len(ids) - length, size=(ROWS, 1)) + np.arange(length + 1)]
        yield windows[:, :-1], windows[:, 1:]


def sample(model: Any, start: np.ndarray, count: int) -> list[int]:
    logits_of = tf.function(lambda ids: model(ids)[0, -1], [tf.TensorSpec([1, None], tf.int32)])
    ids, random = list(start), np.random.default_rng(0)
    for _ in range(count):
        logits = logits_of(np.int32([ids[-LONGEST:]])).numpy()[1:]
        ids.append(1 + np.argmax(logits / 0.8 + random.gumbel(size=len(logits))))
    return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100, help="in an epoch")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--blocks", type=int, default=4)
    options = parser.parse_args()
    hvd_rasa.init()
    tf.keras.utils.set_random_seed(0)

    text = options.text.read_text(encoding="utf-8-sig", errors="replace")
    if len(text) < 20 * LONGEST:
        raise hvd_rasa.HvdRasaError(f"{options.text} needs at least {20 * LONGEST} characters.")
    alphabet, ids = np.unique(list(text), return_inverse=True)
    training, held_out = np.split(np.int32(ids + 1), [len(ids) * 9 // 10])

    layers = transformer(len(alphabet) + 1, options.width, options.blocks, LONGEST)
    pipeline = hvd_rasa.Pipeline(layers, micro_batches=4)
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    pipeline.compile(tf.keras.optimizers.Adam(3e-3, global_clipnorm=1.0), loss)
    history = pipeline.fit(
        batches(training, 0),
        epochs=options.epochs,
        steps_per_epoch=options.steps,
        validation_data=[batch for batch, _ in zip(batches(held_out, 1), range(8))],
    )
    if model := pipeline.gather():
        print("perplexity " + " ".join(f"{math.exp(x):.2f}" for x in history.history["val_loss"]))
        print("".join(alphabet[np.array(sample(model, held_out[:16], 200)) - 1]))


if __name__ == "__main__":
    main()
