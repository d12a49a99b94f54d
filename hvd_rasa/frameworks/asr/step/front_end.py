"""Savings in a model's feature extraction. The spectrum of padding is not computed."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_asr.augmentations.augmentation import Augmentation
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.models.ctc.base_ctc import CtcModel
from tensorflow_asr.models.layers.feature_extraction import FeatureExtraction
from tensorflow_asr.models.transducer.base_transducer import Transducer

from hvd_rasa.frameworks.asr.step.stock_parts import keeps_methods
from hvd_rasa.util.patching import Patch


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
