"""Measures a model's memory use and frame rate on small inputs, for planning its batches."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import Any, Callable

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr.schemas import TrainInput, TrainOutput

from hvd_rasa.frameworks.asr.step.joint import can_fuse, deferring_logits
from hvd_rasa.frameworks.asr.step.recurrent import RECURRENT
from hvd_rasa.frameworks.asr.step.stock_layers import KINDS, likeness, optimising_graphs
from hvd_rasa.util.patching import Patch, installed

# Seconds and labels of the trial clips, which determine the memory model's four coefficients.
_TRIALS = ((0.64, 8), (1.28, 8), (1.92, 8), (0.64, 24))
# Copies that a backward pass keeps of a layer's output, and that a loss adds of the logits.
_KEPT_BY_LAYER, _KEPT_BY_LOSS = 3, 6
_KEPT_BY_STEP = 4  # Outputs that a recurrent layer's gates and state are worth.
_BYTES_FOR_A_NODE = 200  # Of a lattice whose logits are not kept.


class Probe:
    def __init__(self, model: keras.Model) -> None:
        self._model, self._is_fused = model, can_fuse(model)
        rate = model.feature_extraction.sample_rate
        self._shortest = int(_TRIALS[0][0] * rate)
        samples = np.array([int(seconds * rate) for seconds, _ in _TRIALS])
        labels = np.array([labels for _, labels in _TRIALS])
        sizes, outputs = zip(*map(self._measure, samples, labels))
        self._coefficients = np.linalg.solve(self._terms(samples, labels), sizes).clip(0)
        logits = outputs[0].logits
        self.vocabulary: int = model.joint_net.ffn_out.units if self._is_fused else logits.shape[-1]
        self._is_ctc = not self._is_fused and logits.shape.rank == 3
        frames = [int(output.logits_length[0]) for output in outputs]
        self._frames_per_sample = (frames[2] - frames[0]) / (samples[2] - samples[0])
        self._first_frames = frames[0] - samples[0] * self._frames_per_sample

    def footprint(self, samples: Any, labels: Any) -> Any:
        """The bytes that a row of this padded size takes in a forward and backward pass."""
        return self._terms(samples, labels) @ self._coefficients

    def frames_needed(self, labels: np.ndarray) -> int:
        """CTC gives each label a frame, and puts a blank between two that are the same."""
        return len(labels) + int((labels[1:] == labels[:-1]).sum()) if self._is_ctc else 1

    def frames_up_to(self, samples: np.ndarray, enough: np.ndarray) -> np.ndarray:
        """Each clip's number of frames: exact if near or below `enough`, and else an estimate."""
        frames = (self._first_frames + samples * self._frames_per_sample).astype(int)
        close = np.flatnonzero(frames < 1.05 * enough + 3)
        if len(close):
            with optimising_graphs(True):
                frames[close] = self._exact_frames(tf.constant(samples[close], tf.int32))
        return np.where(samples > 0, frames, 0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    def _exact_frames(self, samples: tf.Tensor) -> tf.Tensor:
        """Output lengths depend only on input lengths, so TensorFlow prunes the other work."""
        rows = tf.size(samples)
        labels = tf.zeros([rows, 2], tf.int32)
        inputs = TrainInput(tf.zeros([rows, self._shortest]), samples, labels, labels[:, 0] + 2)
        return self._model(inputs, training=False).logits_length

    def _terms(self, samples: np.ndarray | int, labels: np.ndarray | int) -> np.ndarray:
        time, labels = np.broadcast_arrays(samples / self._shortest, labels + 1.0)
        return np.stack([np.ones_like(time), time, time * time, time * labels], -1)

    def _measure(self, samples: int, labels: int) -> tuple[int, TrainOutput]:
        seen: dict[int, tf.Tensor] = {}
        sizes: list[int] = []
        known: dict[object, tuple[object, int]] = {}

        def record(
            stock: Callable[..., object], layer: keras.Layer, *given: Any, **options: Any
        ) -> Any:
            start = len(sizes)
            key = None
            if type(layer) in KINDS:  # Only shapes matter, so a layer stands for those like it.
                shapes = [getattr(x, "shape", x) for x in tf.nest.flatten(given)]
                key = likeness(layer), repr(shapes)
            if key in known:
                sizes.append(known[key][1])
                return known[key][0]
            shortcuts = []
            if type(layer) in RECURRENT and layer.return_sequences:
                shortcuts.append(Patch(layer, "call", functools.partial(_zeros, layer)))
                sizes.append(_KEPT_BY_STEP * 4 * given[0].shape[1] * layer.units)
            with installed(shortcuts):
                results = stock(layer, *given, **options)
            new = {
                id(x): x for x in tf.nest.flatten(results) if tf.is_tensor(x) and id(x) not in seen
            }
            seen.update(new)
            sizes.extend(x.shape.num_elements() * x.dtype.size for x in new.values())
            if key:
                known[key] = results, sum(sizes[start:])
            return results

        audio, predictions = tf.zeros([1, samples]), tf.ones([1, labels + 1], tf.int32)
        inputs = TrainInput(audio, tf.shape(audio)[1:], predictions, tf.shape(predictions)[1:])
        joint = deferring_logits(self._model.joint_net) if self._is_fused else nullcontext()
        with joint, installed([Patch(keras.layers.Layer, "__call__", record)]):
            outputs = self._model(inputs, training=False)
        size = _KEPT_BY_LAYER * sum(sizes)
        if self._is_fused:
            return size + _BYTES_FOR_A_NODE * int(outputs.logits_length[0]) * (labels + 1), outputs
        return size + _KEPT_BY_LOSS * 4 * outputs.logits.shape.num_elements(), outputs


def _zeros(layer: keras.layers.RNN, stock: object, sequences: tf.Tensor, **_: object) -> object:
    """A recurrent layer's results by their shapes alone, since its loop is slow in eager mode."""
    outputs = tf.zeros([*sequences.shape[:2], layer.units])
    return (outputs, *layer.get_initial_state(len(sequences))) if layer.return_state else outputs
