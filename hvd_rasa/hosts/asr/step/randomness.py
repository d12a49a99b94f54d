"""Dropout and SpecAugment as functions of a key, which differs for each rank and pass."""

from __future__ import annotations

import itertools
from typing import Any

import keras
import tensorflow as tf
from tensorflow_asr.augmentations.augmentation import Augmentation

from hvd_rasa.patching import Seam


class Randomness:
    def __init__(self, key: tf.Tensor) -> None:
        self._key = key
        self._uses = itertools.count()
        self._row: Any = 0

    def seams(self) -> list[Seam]:
        return [
            Seam(keras.random.SeedGenerator, "next", lambda *_, **__: self._seed()),
            Seam(tf.random, "uniform", self._uniform),
            Seam(tf.random, "normal", self._normal),
            Seam(Augmentation, "signal_augment", self._augment("signal_augmentations")),
            Seam(Augmentation, "feature_augment", self._augment("feature_augmentations")),
        ]

    def _seed(self) -> tf.Tensor:
        return self._key + tf.stack([next(self._uses), self._row])

    def _uniform(
        self,
        stock: Any,
        shape: Any,
        minval: Any = 0,
        maxval: Any = None,
        dtype: Any = tf.float32,
        **options: Any,
    ) -> tf.Tensor:
        if tf.as_dtype(dtype).is_integer:  # A short clip may leave a mask no room.
            maxval = tf.maximum(maxval, minval + 1)
        return tf.random.stateless_uniform(shape, self._seed(), minval, maxval, dtype)

    def _normal(self, stock: Any, shape: Any, *arguments: Any, **options: Any) -> tf.Tensor:
        options.pop("seed", None)
        return tf.random.stateless_normal(shape, self._seed(), *arguments, **options)

    def _augment(self, kind: str) -> Any:
        def augment(stock: Any, owner: Any, inputs: tf.Tensor, lengths: tf.Tensor) -> Any:
            def one(row: tuple[Any, Any, Any]) -> Any:
                self._row = row[2]
                return owner._augment(row[:2], getattr(owner, kind))[:2]

            if not getattr(owner, kind):  # Stock would copy every row in a loop.
                return inputs, lengths
            rows = (inputs, lengths, tf.range(tf.size(lengths)))
            specs = (tf.TensorSpec(inputs.shape[1:], inputs.dtype), lengths.dtype)
            results = tf.map_fn(one, rows, fn_output_signature=specs)
            self._row = 0
            return results

        return augment
