"""A Conformer block as two functions of its weights, one on either side of its batch norm.

All blocks are alike, so each function is traced, and compiled, once for them all.
"""

from __future__ import annotations

from typing import Mapping, Sequence

import keras
import tensorflow as tf
from tensorflow_asr.models.encoders.conformer import ConformerBlock, ConformerEncoder
from tensorflow_asr.models.layers.convolution import DepthwiseConv1D

from hvd_rasa.frameworks.asr.conformer import layers
from hvd_rasa.frameworks.asr.conformer.attention import Context, attend
from hvd_rasa.frameworks.asr.conformer.layers import FrameDropout, FrameNorm, Moments, Pair

Weights = Mapping[str, Pair]
DRAWS = 8  # More than either half makes.


def is_standard(block: ConformerBlock) -> bool:
    """Whether it has the paper's order of norms, and nothing that the functions below lack."""
    modules = block.ffm1, block.mhsam, block.convm, block.ffm2
    norms = block.post_norm, *(module.pre_norm for module in modules)
    convolution = block.convm.dw_conv
    return (
        all(isinstance(norm, keras.layers.LayerNormalization) for norm in norms)
        and all(module.residual._factor != "rezero" for module in modules)
        and getattr(block.mhsam.mha, "_causal", None) is False
        and isinstance(convolution, DepthwiseConv1D)
        and convolution._padding in ("causal", "same")
    )


class Blocks:
    def __init__(self, encoder: ConformerEncoder, xla: bool) -> None:
        blocks = encoder.conformer_blocks
        self._first, self._xla = blocks[0], xla
        self._variables = [_variables_of(block, encoder) for block in blocks]
        self._norms = [FrameNorm(block.convm.dw_norm) for block in blocks]
        traced = tf.function(autograph=False, jit_compile=xla)
        self._halves = traced(self._to_norm), traced(self._from_norm)

    def __call__(
        self, rows: tf.Tensor, context: Context, counts: tf.Tensor, seed: tf.Tensor, training: bool
    ) -> tf.Tensor:
        """`counts` is a column, which is zero for the rows that batch norm must leave out."""
        to_norm, from_norm = self._halves
        rate = self._first.ffm1.do1.rate if training else 0.0
        for number, (variables, norm) in enumerate(zip(self._variables, self._norms)):
            before, after = tf.nest.map_structure(tf.convert_to_tensor, variables)
            seeds = [seed + [0, (2 * number + half) * DRAWS] for half in (0, 1)]
            counted = counts if norm.needs_moments(training) else None
            rows, convolved, mine = to_norm(rows, before, context, counted, seeds[0], rate)
            rows = from_norm(rows, convolved, norm.weights(mine), after, seeds[1], rate)
        return rows

    def _to_norm(
        self,
        rows: tf.Tensor,
        weights: Weights,
        context: Context,
        counts: tf.Tensor | None,
        seed: tf.Tensor,
        rate: float,
    ) -> tuple[tf.Tensor, tf.Tensor, Moments | None]:
        block, dropout = self._first, FrameDropout(rate, seed, self._xla)
        rows, weights = layers.finishing_gradients((rows, weights))
        rows += self._feed_forward(rows, weights, dropout)
        mixed = attend(self._normalised(rows, weights["attention norm"]), weights, context)
        rows += dropout.of_dense(mixed, weights["output"], block.mhsam.residual._factor)

        normal = self._normalised(rows, weights["convolution norm"])
        halves = zip(*(tf.split(weight, 2, axis=-1) for weight in weights["gate"]))
        linear, gate = (layers.dense(normal, half) for half in halves)
        shape, channels = tf.shape(context.attending), linear.shape[1]
        gated = tf.reshape(linear * tf.sigmoid(gate), [shape[0], shape[2], channels])
        kernel, bias = weights["depthwise"]
        before = kernel.shape[0] - 1
        if block.convm.dw_conv._padding == "same":
            before, gated = before // 2, gated * context.within
        convolved = layers.depthwise(gated, kernel, before, self._xla)
        convolved = tf.nn.bias_add(tf.reshape(convolved, [-1, channels]), bias)
        return rows, convolved, None if counts is None else layers.moments(convolved, counts)

    def _from_norm(
        self,
        rows: tf.Tensor,
        convolved: tf.Tensor,
        norm: Pair,
        weights: Weights,
        seed: tf.Tensor,
        rate: float,
    ) -> tf.Tensor:
        block, dropout = self._first, FrameDropout(rate, seed, self._xla)
        rows, weights = layers.finishing_gradients((rows, weights))
        active = layers.swish(self._norms[0].apply(convolved, norm))
        rows += dropout.of_dense(active, weights["pointwise"], block.convm.residual._factor)
        rows += self._feed_forward(rows, weights, dropout)
        return self._normalised(rows, weights["last norm"])

    def _feed_forward(self, rows: tf.Tensor, weights: Weights, dropout: FrameDropout) -> tf.Tensor:
        wide = layers.dense(self._normalised(rows, weights["norm"]), weights["widening"])
        active, factor = layers.swish(wide, dropout.kept(wide)), self._first.ffm1.residual._factor
        return dropout.of_dense(active, weights["narrowing"], factor, gain=dropout.scale)

    def _normalised(self, rows: tf.Tensor, weights: Pair) -> tf.Tensor:
        return layers.layer_norm(rows, weights, self._first.post_norm.epsilon)


def _variables_of(block: ConformerBlock, encoder: ConformerEncoder) -> Sequence[Weights]:
    """Those of each half."""
    attention, convolution = block.mhsam.mha, block.convm
    before, after = (
        {"norm": module.pre_norm, "widening": module.ffn1, "narrowing": module.ffn2}
        for module in (block.ffm1, block.ffm2)
    )
    before |= {x: getattr(attention, f"{x}_dense") for x in ("query", "key", "value", "output")}
    before |= {"attention norm": block.mhsam.pre_norm, "position": attention._relpe_dense}
    before |= {"convolution norm": convolution.pre_norm, "gate": convolution.pw_conv_1}
    before |= {"depthwise": convolution.dw_conv}
    after |= {"pointwise": convolution.pw_conv_2, "last norm": block.post_norm}
    halves = [
        {name: [weight.value for weight in layer.weights] for name, layer in half.items()}
        for half in (before, after)
    ]
    owner = attention if encoder.content_attention_bias is None else encoder
    halves[0]["biases"] = [
        owner.content_attention_bias.value,
        owner.positional_attention_bias.value,
    ]
    return halves
