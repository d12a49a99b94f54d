"""The features and the causal subsampling, on each clip's real frames and one margin.

Beyond a clip's end, the features are the same in every frame, and so is each convolution's output
once its window has left the clip. One such frame is computed, and stands for all: batch norm counts
it as often as it occurs, and it gets the gradient of them all.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr.augmentations.augmentation import Augmentation
from tensorflow_asr.augmentations.methods.gaussnoise import GaussNoise
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.models.ctc.base_ctc import CtcModel
from tensorflow_asr.models.layers.feature_extraction import FeatureExtraction
from tensorflow_asr.models.layers.subsampling import Conv2dSubsampling
from tensorflow_asr.models.transducer.base_transducer import Transducer

from hvd_rasa.compat.layers import layers_of
from hvd_rasa.frameworks.asr.conformer.layers import (
    Backward,
    FrameNorm,
    Moments,
    Pair,
    dense,
    moments,
    swish,
)
from hvd_rasa.frameworks.asr.data.corpus import Batch
from hvd_rasa.frameworks.asr.step.stock_layers import is_stock, keeps_methods
from hvd_rasa.util.patching import Patch

_PARTS = 8


class Sound(NamedTuple):
    """Lays a batch's clips end to end, with a window of silence after each."""

    hops: np.ndarray  # Which of the batch's runs of samples are kept.
    frames: np.ndarray  # For each clip and frame, its place in the spectrum of those.


def has_stock_front_end(model: BaseModel) -> bool:
    """If so, a clip's number of frames follows from its number of samples."""
    front = model.feature_extraction
    methods = [
        *front.augmentations.signal_augmentations,
        *front.augmentations.feature_augmentations,
    ]
    return (
        any(keeps_methods(model, base, "call") for base in (CtcModel, Transducer))
        and type(front) is FeatureExtraction
        and all(type(x).__module__.startswith("tensorflow_asr.") for x in methods)
    )


def first_silent_frames(front: FeatureExtraction, samples: np.ndarray) -> np.ndarray:
    """Pre-emphasis carries a clip's last sample into the first one of its padding."""
    return samples // front.frame_step + 1


def sound_in(front: FeatureExtraction, samples: np.ndarray, width: int) -> Sound:
    """`samples` are the clips' lengths, and `width` is what they are padded to."""
    silent, margin = first_silent_frames(front, samples), _margin(front)
    hops = (width + front.padding) // front.frame_step + 1 + margin
    counts = silent + margin
    frames = np.minimum(np.arange(front.get_nframes(width + front.padding)), silent[:, None])
    kept = np.flatnonzero(np.arange(hops) < counts[:, None])
    return Sound(kept, frames + (np.cumsum(counts) - counts)[:, None])


def skipping_silence(front: FeatureExtraction, sound: Sound) -> Patch:
    def stft(stock: Callable[[tf.Tensor], tf.Tensor], signals: tf.Tensor) -> tf.Tensor:
        step = front.frame_step
        more = (1 + _margin(front)) * step - tf.shape(signals)[1] % step
        hops = tf.reshape(tf.pad(signals, [[0, 0], [0, more]]), [-1, step])
        spectrum = stock(tf.reshape(tf.gather(hops, sound.hops), [1, -1]))
        return tf.gather(spectrum[0], sound.frames)

    return Patch(front, "stft", stft)


def only_set_augmentations() -> list[Patch]:
    """Skips an augmentation that is not configured, for which stock would still copy each row."""

    def only_if_set(kind: str) -> Patch:
        def augment(stock: Callable[..., object], owner: Augmentation, *inputs: object) -> object:
            return stock(owner, *inputs) if getattr(owner, f"{kind}_augmentations") else inputs

        return Patch(Augmentation, f"{kind}_augment", augment)

    return [only_if_set("signal"), only_if_set("feature")]


def _margin(front: FeatureExtraction) -> int:
    """The hops that one window covers."""
    return -(-max(front.frame_length, front.nfft) // front.frame_step)


class Level(NamedTuple):
    """The frames that one convolution computes, clip after clip."""

    windows: np.ndarray  # The frames of the level below that each reads. -1 is a frame of zeros.
    counts: np.ndarray  # How many frames of the padded batch each stands for.


class FramePlan(NamedTuple):
    levels: Sequence[Level]
    places: np.ndarray  # For each clip and padded output frame, its row of the last level.
    lengths: np.ndarray


def causal_subsampling(model: BaseModel) -> Conv2dSubsampling | None:
    """The layer that a stock encoder starts with, if it is of the kind that is computed here."""
    if not (has_stock_front_end(model) and is_stock(model.encoder)):
        return None
    for layer in layers_of(model.encoder):
        if type(layer) is Conv2dSubsampling:
            return layer if all(x.layers[0]._padding == "causal" for x in layer.convs) else None
    return None


class Subsampling:
    def __init__(self, layer: Conv2dSubsampling, front: FeatureExtraction) -> None:
        self._layer, self._front = layer, front
        self._convolutions = [_Convolution(block.layers) for block in layer.convs]

    def frames_in(self, samples: int) -> int:
        """The output frames of a batch that is padded to this many samples."""
        features = self._front.get_nframes(samples + self._front.padding)
        return -(-features // self._layer.time_reduction_factor)

    def plan(self, batch: Batch) -> FramePlan:
        front, present = self._front, batch.present
        length = front.get_nframes(int(batch.width) + front.padding)
        # A clip's features are constant from this frame on.
        settled = first_silent_frames(front, batch.audio_lengths)
        methods = front.augmentations
        is_noisy = any(isinstance(x, GaussNoise) for x in methods.feature_augmentations)
        if is_noisy or methods.signal_augmentations:
            settled = np.full_like(settled, length)
        places, levels = np.arange(len(settled) * length).reshape(-1, length), []
        for convolution in self._convolutions:
            taps, stride = convolution.kernel_size[0], convolution.strides[0]
            length = -(-length // stride)
            settled = np.minimum(-(-(settled + taps - 1) // stride), length - 1)
            clips, times = np.nonzero(np.arange(length) <= settled[:, None])
            read = times[:, None] * stride + np.arange(1 - taps, 1)
            windows = np.where(read < 0, -1, places[clips[:, None], read.clip(0)])
            counts = np.where(times == settled[clips], length - times, 1) * present[clips]
            levels.append(Level(windows, counts.astype(np.float32)))
            places = np.flatnonzero(times == 0)[:, None] + np.minimum(
                np.arange(length), settled[:, None]
            )
        lengths = -(-front.get_nframes(batch.audio_lengths) // self._layer.time_reduction_factor)
        return FramePlan(levels, places, lengths.astype(np.int32))

    def standing_in(self, plan: FramePlan) -> Patch:
        def call(
            stock: Callable[..., object], inputs: Pair, training: bool = False, **streaming: object
        ) -> object:
            if any(streaming.values()):
                return stock(inputs, training=training, **streaming)
            return tf.gather(self(inputs[0], plan.levels, training), plan.places), plan.lengths

        return Patch(self._layer, "call", call)

    def __call__(self, features: tf.Tensor, levels: Sequence[Level], training: bool) -> tf.Tensor:
        """Returns a row for each frame of the last level."""
        features = tf.stop_gradient(tf.cast(features, tf.float32))
        values = tf.reshape(features, [-1, *features.shape[2:]])
        for convolution, level in zip(self._convolutions, levels):
            values = convolution(values, level, training)
        return tf.reshape(values, [-1, values.shape[1] * values.shape[2]])


class _Convolution:
    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        convolution, *norms, activation = layers
        self.kernel_size, self.strides = convolution.kernel_size, convolution.strides
        self._variables = convolution.kernel.value, convolution.bias.value
        self._norm = FrameNorm(norms[0]) if norms else None
        is_swish = activation.activation is keras.activations.silu
        self._activation = swish if is_swish else activation.activation

    def __call__(self, values: tf.Tensor, level: Level, training: bool) -> tf.Tensor:
        """Takes and returns [frame, frequency, channel]."""
        sources = tf.pad(tf.reshape(values, [-1, values.shape[2]]), [[1, 0], [0, 0]])
        places, bins = self._places(values.shape[1], level.windows)
        kernel, bias = map(tf.convert_to_tensor, self._variables)
        kernel, norm = tf.reshape(kernel, [-1, bias.shape[0]]), self._norm
        counts = tf.reshape(tf.tile(level.counts[:, None], [1, bins]), [-1, 1])
        needs_moments = norm is not None and norm.needs_moments(training)
        if norm and norm.is_by_batch and values.shape[2] == 1:
            # The first layer's output is far larger than its input, so its norm goes in the kernel.
            patches = _patches(sources, places)
            mine = _moments_of_product(patches, (kernel, bias), counts) if needs_moments else None
            scale, shift = norm.weights(mine)
            rows = dense(patches, (kernel * scale, bias * scale + shift))
        else:
            rows = tf.nn.bias_add(_product(sources, places, kernel), bias)
            if norm:
                mine = moments(rows, counts) if needs_moments else None
                rows = norm.apply(rows, norm.weights(mine))
        return tf.reshape(self._activation(rows), [-1, bins, bias.shape[0]])

    def _places(self, bins: int, windows: tf.Tensor) -> tuple[tf.Tensor, int]:
        """The sources that each output frame and frequency reads, and the number of frequencies."""
        taps, stride = self.kernel_size[1], self.strides[1]
        read = np.arange(0, bins, stride)[:, None, None] + np.arange(1 - taps, 1)
        # A place that is negative in time or in frequency becomes 0, which is the row of zeros.
        read = np.where(read < 0, -(1 << 62), read + 1)
        places = tf.maximum(windows[:, None, :, None] * bins + read, 0)
        return tf.reshape(places, [-1, self.kernel_size[0] * taps]), len(read)


def _patches(sources: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.gather(sources, places), [-1, places.shape[1] * sources.shape[1]])


def _product(sources: tf.Tensor, places: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Of the patches and the kernel. The patches are large, so one part is made at a time."""
    count = tf.shape(places)[0]
    parts = [places[count * at // _PARTS : count * (at + 1) // _PARTS] for at in range(_PARTS)]

    @tf.custom_gradient
    def forward(rows: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            with tf.control_dependencies([upstream]):
                of_rows, of_weights = tf.zeros_like(rows), tf.zeros_like(weights)
            sizes = tf.stack([tf.shape(part)[0] for part in parts])
            for part, given in zip(parts, tf.split(upstream, sizes, num=_PARTS)):
                with tf.control_dependencies([given, of_rows, of_weights]):
                    of_weights += tf.matmul(_patches(rows, part), given, True)
                    of_patches = tf.matmul(given, weights, transpose_b=True)
                of_patches = tf.reshape(of_patches, [-1, rows.shape[1]])
                of_rows = tf.tensor_scatter_nd_add(of_rows, tf.reshape(part, [-1, 1]), of_patches)
            return [of_rows, of_weights]

        products: list[tf.Tensor] = []
        for part in parts:
            with tf.control_dependencies(products[-1:]):
                products.append(tf.matmul(_patches(rows, part), weights))
        return tf.concat(products, 0), backward

    return forward(sources, kernel)


def _moments_of_product(rows: tf.Tensor, weights: Pair, counts: tf.Tensor) -> Moments:
    """Those of a dense layer's outputs, from the covariance of its inputs."""
    rows, counts, kernel, bias = (tf.cast(x, tf.float64) for x in (rows, counts, *weights))
    count = tf.reduce_sum(counts)
    mean = tf.math.divide_no_nan(tf.matmul(counts, rows, True), count)
    centred = rows - mean
    scatter = tf.matmul(centred * counts, centred, True)
    spread = tf.reduce_sum(kernel * tf.matmul(scatter, kernel), 0)
    found = count, tf.matmul(mean, kernel)[0] + bias, spread
    return Moments(*(tf.cast(x, tf.float32) for x in found))
