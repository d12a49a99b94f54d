"""Stands in for `ConformerEncoder.call`. The host plans each batch from its clips' lengths."""

from __future__ import annotations

from typing import ContextManager, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.models.encoders.conformer import ConformerEncoder
from tensorflow_asr.models.layers.positional_encoding import compute_sinusoid_position_encoding

from hvd_rasa.frameworks.asr.conformer.attention import Context, distances_for
from hvd_rasa.frameworks.asr.conformer.block import DRAWS, Blocks, is_standard
from hvd_rasa.frameworks.asr.conformer.layers import FrameDropout, dense, masked
from hvd_rasa.frameworks.asr.conformer.subsampling import Level, Subsampling, causal_subsampling
from hvd_rasa.frameworks.asr.data.corpus import Batch
from hvd_rasa.util.patching import replaced

_BARRED = -1e9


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
