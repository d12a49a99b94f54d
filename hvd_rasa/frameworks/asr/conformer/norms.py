"""A batch or layer norm of stock's, split so that the allreduce falls between compiled parts."""

from __future__ import annotations

import keras
import tensorflow as tf

from hvd_rasa.data_parallel.batch_norm import whole_batch_moments
from hvd_rasa.frameworks.asr.conformer.layers import Moments, Pair, layer_norm, rescaled


class Norm:
    def __init__(self, layer: keras.layers.BatchNormalization | keras.layers.LayerNormalization):
        self._layer = layer
        self.is_by_batch = isinstance(layer, keras.layers.BatchNormalization)
        self._gamma, self._beta, *self._moving = (weight.value for weight in layer.weights)

    def needs_moments(self, training: bool) -> bool:
        return self.is_by_batch and training and self._layer.trainable

    def weights(self, mine: Moments | None) -> Pair:
        """The scale and the shift. With this rank's moments, it is a collective."""
        gamma, beta = map(tf.convert_to_tensor, (self._gamma, self._beta))
        if not self.is_by_batch:
            return gamma, beta
        mean, variance = self._moving if mine is None else whole_batch_moments(*mine)
        if mine is not None:
            momentum = self._layer.momentum
            for moving, new in zip(self._moving, (mean, variance)):
                moving.assign(moving * momentum + new * (1 - momentum), read_value=False)
        scale = gamma * tf.math.rsqrt(variance + self._layer.epsilon)
        return scale, beta - mean * scale

    def apply(self, rows: tf.Tensor, weights: Pair) -> tf.Tensor:
        if self.is_by_batch:
            return rescaled(rows, weights)
        return layer_norm(rows, weights, self._layer.epsilon)
