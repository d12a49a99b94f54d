"""Stands in for `ConformerEncoder.call`. The host plans each batch from its clips' lengths.

A block is two functions of its weights, one on either side of its batch norm. All blocks are alike,
so each function is traced, and compiled, once for them all. The relative self-attention is stock's,
with the positions projected once for all clips.
"""

from __future__ import annotations

from typing import ContextManager, Mapping, NamedTuple, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.models.encoders.conformer import ConformerBlock, ConformerEncoder
from tensorflow_asr.models.layers.convolution import DepthwiseConv1D
from tensorflow_asr.models.layers.positional_encoding import compute_sinusoid_position_encoding

from hvd_rasa.frameworks.asr.conformer import layers
from hvd_rasa.frameworks.asr.conformer.layers import (
    Backward,
    FrameDropout,
    FrameNorm,
    Moments,
    Pair,
    dense,
    masked,
)
from hvd_rasa.frameworks.asr.data.corpus import Batch
from hvd_rasa.frameworks.asr.step.front_end import Level, Subsampling, causal_subsampling
from hvd_rasa.util.patching import replaced

_BARRED = -1e9
Weights = Mapping[str, Pair]
DRAWS = 8  # More than either half makes.
# All of n queries need 2n distances, and a tile of h queries only n + h.
_TILES = 4


class Frames(NamedTuple):
    levels: Sequence[Level]
    places: np.ndarray  # For each clip and frame, its row of the subsampling's output.
    distances: np.ndarray
    lengths: np.ndarray
    within: np.ndarray  # For each frame, one if stock's batch has it.
    present: np.ndarray


def is_supported(model: BaseModel) -> bool:
    if type(getattr(model, "encoder", None)) is not ConformerEncoder:
        return False
    encoder = model.encoder
    return (
        causal_subsampling(model) is not None
        and len(encoder.conformer_blocks) > 0
        and all(map(is_standard, encoder.conformer_blocks))
    )


class Encoder:
    def __init__(self, model: BaseModel, xla: bool) -> None:
        self._stock = model.encoder
        self._subsampling = Subsampling(self._stock.conv_subsampling, model.feature_extraction)
        self._linear = [weight.value for weight in self._stock.linear.weights]
        self._blocks, self._xla = Blocks(self._stock, xla), xla

    def plan(self, batch: Batch) -> Frames:
        levels, places, lengths = self._subsampling.plan(batch)
        padded, room = places.shape[1], self._subsampling.frames_in(batch.audio.shape[1])
        return Frames(
            levels,
            np.pad(places, [(0, 0), (0, room - padded)], "edge"),
            distances_for(lengths, padded, room),
            lengths,
            (np.arange(room) < padded).astype(np.float32),
            batch.present.astype(np.float32),
        )

    def standing_in(self, frames: Frames, key: tf.Tensor) -> ContextManager[None]:
        """The outputs have as many frames as the batch has room for."""

        def call(
            inputs: Sequence[tf.Tensor],
            initial_state: object = None,
            training: bool = False,
            return_states: bool = False,
        ) -> Sequence[tf.Tensor | None]:
            """It takes whole clips, so any state is that of their start."""
            outputs = self._encode(inputs[0], frames, key, training), frames.lengths
            return (*outputs, None) if return_states else outputs

        return replaced(self._stock, "call", call)

    def _encode(
        self, features: tf.Tensor, frames: Frames, key: tf.Tensor, training: bool
    ) -> tf.Tensor:
        seed = key + [1, 0]  # The model's other draws count up from `key`.
        dropout = FrameDropout(self._stock.do.rate if training else 0.0, seed, xla=False)
        weights = [tf.convert_to_tensor(weight) * dropout.scale for weight in self._linear]
        rows = dense(self._subsampling(features, frames.levels, training), weights)
        rows = tf.gather(rows, tf.reshape(frames.places, [-1]))
        rows = masked(rows, dropout.kept(rows))
        counts = tf.reshape(frames.present[:, None] * frames.within, [-1, 1])
        context = self._context(frames, rows.shape[1])
        rows = self._blocks(rows, context, counts, seed + [0, DRAWS], training)
        shape = tf.shape(frames.places)
        return tf.reshape(rows, [shape[0], shape[1], rows.shape[1]])

    def _context(self, frames: Frames, width: int) -> Context:
        stock, room = self._stock, tf.shape(frames.within)[0]
        falling = tf.cast(tf.range(room - 1, -room, -1), tf.float32)
        encodings = compute_sinusoid_position_encoding(falling, 1, width, stock.relpe._interleave)
        encodings = tf.ensure_shape(tf.pad(encodings[0], [[0, 1], [0, 0]]), [None, width])
        attending = tf.ones_like(frames.places, tf.float32)
        seen = frames.within[None, :] if self._xla else None
        if stock._use_attention_auto_mask:
            attending = tf.sequence_mask(frames.lengths, room, tf.float32)
            like = frames.within[None, :, None]
            attention = stock.conformer_blocks[0].mhsam.mha
            mask = attention._compute_attention_mask(
                like, like, use_causal_mask=stock._use_attention_causal_mask
            )
            if mask is not None:
                seen = tf.cast(mask[0], tf.float32) * frames.within
        barred = None if seen is None else (1 - seen) * _BARRED
        attending = tf.ensure_shape(attending, frames.places.shape)[:, None, :, None]
        return Context(encodings, frames.distances, attending, frames.within[:, None], barred)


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


class Context(NamedTuple):
    """What all blocks' attention shares. A static shape may hold more frames than stock's batch."""

    encodings: tf.Tensor  # By falling distance. The last row is zeros.
    distances: tf.Tensor  # See `distances_for`.
    attending: tf.Tensor  # As [clip, 1, frame, 1]: zero for a frame that gets the mean.
    within: tf.Tensor  # As [frame, 1]: one for the frames of stock's batch.
    barred: tf.Tensor | None  # Added to the scores.


def distances_for(lengths: np.ndarray, padded: int, room: int) -> np.ndarray:
    """For each clip and tile, the rows of the encodings that its queries need.

    A tile's query i and the key j read the row that is listed at `height - 1 - i + j`.
    """
    height = -(-room // _TILES)
    columns = room - height * np.arange(1, _TILES + 1)[:, None] + np.arange(room + height)
    lengths = lengths[:, None, None]
    is_encoded = (columns >= 0) & (columns < 2 * lengths - 1 + room - padded)
    return np.where(is_encoded, columns + padded - lengths, 2 * room - 1)


def attend(rows: tf.Tensor, weights: Mapping[str, Pair], context: Context) -> tf.Tensor:
    """Takes and returns a row for each frame. The output layer is left to the caller."""
    _, heads, size = weights["query"][0].shape
    shape, factor = tf.shape(context.attending), size**-0.5
    query, key, value = (
        tf.transpose(
            tf.reshape(dense(rows, weights[name]), [shape[0], shape[2], heads, size]), [0, 2, 1, 3]
        )
        for name in ("query", "key", "value")
    )
    table = tf.reshape(dense(context.encodings, weights["position"]), [-1, size])
    places = context.distances[:, None] * heads + np.arange(heads)[:, None, None]
    by_content, by_position = ((query + bias[:, None]) * factor for bias in weights["biases"])
    scores = tf.matmul(by_content, key, transpose_b=True)
    scores += _position_scores(by_position, table, places)
    if context.barred is not None:
        scores += context.barred
    mixed = tf.matmul(tf.nn.softmax(scores), value)
    mean = tf.reduce_sum(value * (context.within / tf.reduce_sum(context.within)), 2, keepdims=True)
    mixed = mean + (mixed - mean) * context.attending
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, heads * size])


def _position_scores(query: tf.Tensor, table: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`places` has the rows of `table` for each clip, head and tile."""
    clips, heads, n, size = tf.unstack(tf.shape(query))
    width = tf.shape(places)[3]
    height = width - n
    to_tiles = [[0, 0], [0, 0], [0, _TILES * height - n], [0, 0]]

    @tf.custom_gradient
    def forward(query: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        tiles = tf.reshape(tf.pad(query, to_tiles), [clips, heads, _TILES, height, size])
        products = tf.matmul(tiles, tf.gather(table, places), transpose_b=True)
        # In rows that are one shorter, each row's scores begin one column further to the left.
        flat = tf.reshape(products, [-1, height * width])
        skewed = tf.slice(flat, [0, height - 1], [-1, height * (width - 1)])
        scores = tf.reshape(skewed, [clips, heads, -1, width - 1])

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            rows = tf.pad(upstream, [*to_tiles[:3], [0, height - 1]])
            whole = tf.pad(tf.reshape(rows, [-1, height * (width - 1)]), [[0, 0], [height - 1, 1]])
            whole = tf.reshape(whole, [clips, heads, _TILES, height, width])
            with tf.control_dependencies([upstream]):  # Gathered again, so as not to be held.
                position = tf.gather(table, places)
            of_query = tf.reshape(tf.matmul(whole, position), [clips, heads, -1, size])
            of_table = tf.math.unsorted_segment_sum(
                tf.matmul(whole, tiles, True), places, tf.shape(table)[0]
            )
            return [tf.slice(of_query, [0] * 4, [clips, heads, n, size]), of_table]

        return tf.slice(scores, [0] * 4, [clips, heads, n, n]), backward

    return forward(query, table)
