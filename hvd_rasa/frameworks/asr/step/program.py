"""Traces a model's forward and backward pass: once for all shapes, or with XLA for each of a few.

XLA compiles a Conformer in parts, between which batch norm is synchronised, and any other model
as a whole, which it can only if the ranks need not meet in it.
"""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow_asr.schemas import PredictInput, TrainInput, TrainLabel, TrainOutput

from hvd_rasa.compat.layers import WEIGHT_PENALTIES, layers_of
from hvd_rasa.data_parallel.batch_norm import moving_statistics, normalising_locally
from hvd_rasa.data_parallel.randomness import Draws, key_of
from hvd_rasa.data_parallel.weighting import micro_batch_weight
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.conformer.encoder import Encoder, Frames, is_supported
from hvd_rasa.frameworks.asr.data.corpus import Batch
from hvd_rasa.frameworks.asr.step import front_end
from hvd_rasa.frameworks.asr.step.convolutions import stand_in_for
from hvd_rasa.frameworks.asr.step.front_end import FramePlan, Subsampling, causal_subsampling
from hvd_rasa.frameworks.asr.step.joint import FusedJoint, can_fuse, deferring_logits
from hvd_rasa.frameworks.asr.step.losses import clip_losses, penalties_of
from hvd_rasa.frameworks.asr.step.recurrent import RECURRENT, recurring
from hvd_rasa.frameworks.asr.step.stock_layers import (
    KINDS,
    is_stock,
    optimising_graphs,
    tracing_once,
)
from hvd_rasa.util.patching import installed, replaced

_ANY_KEY = key_of(0)


class Inputs(NamedTuple):
    batch: Batch
    key: np.ndarray
    sound: front_end.Sound | None
    frames: Frames | FramePlan | None


class PassResult(NamedTuple):
    loss: tf.Tensor  # The mean over the clips that are present, with the regularisers.
    clip_losses: tf.Tensor
    gradients: Sequence[tf.Tensor | None] = ()


def can_compile(model: tf.keras.Model, ranks: int) -> bool:
    return is_supported(model) or ranks == 1 or not moving_statistics(model)


class SpeechPass:
    def __init__(self, model: tf.keras.Model, training: bool, xla: bool, on_cpu: bool) -> None:
        self._model, self._training, self._xla, self._draws = model, training, xla, Draws()
        self._encoder = Encoder(model, xla) if is_supported(model) else None
        self.is_one_program = xla and not self._encoder
        self._joint = FusedJoint(model.joint_net, on_cpu, xla) if can_fuse(model) else None
        self._losses = clip_losses(model.tfasr_loss, on_cpu and not self.is_one_program)
        layer = None if self._encoder or xla else causal_subsampling(model)
        self._subsampling = layer and Subsampling(layer, model.feature_extraction)
        names = ["predict_net"] if self._encoder else ["predict_net", "encoder"]
        parts = [getattr(model, name) for name in names if hasattr(model, name)]
        # The layers that may get a stand-in. A GPU has cuDNN for what those do.
        stock = [part for part in parts if on_cpu and not xla and is_stock(part)]
        self._layers = [layer for part in stock for layer in layers_of(part)]
        self._skips_silence = (
            front_end.has_stock_front_end(model)
            and not model.feature_extraction.augmentations.signal_augmentations
            and not self.is_one_program
        )
        self._traced: dict[object, Callable[[Inputs], PassResult]] = {}
        self._searches: dict[object, Callable[[Inputs], Any]] = {}

    def run(self, batch: Batch, key: np.ndarray = _ANY_KEY) -> PassResult:
        inputs = self.inputs_for(batch, key)
        try:
            return self.function_for(inputs)(inputs)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not self._xla:
                raise
            raise HvdRasaError(
                f"XLA cannot compile {_culprit(error.message)}. Train without --jit-compile, or "
                "replace that operation with one that has static shapes and no strings."
            ) from error

    def decode(self, batch: Batch) -> np.ndarray:
        """The tokens of the model's own greedy search."""
        return self._search(self._greedy, batch).numpy()

    def predict(self, batch: Batch) -> dict[str, tf.Tensor]:
        """What the model's `predict_step` gives, with any beam search."""
        return self._search(self._predict_step, batch)

    def inputs_for(self, batch: Batch, key: np.ndarray = _ANY_KEY) -> Inputs:
        front, sound = self._model.feature_extraction, None
        if self._skips_silence:
            sound = front_end.sound_in(front, batch.audio_lengths, int(batch.width))
        planner = self._encoder or self._subsampling
        inputs = Inputs(batch, key, sound, planner.plan(batch) if planner else None)
        return tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), inputs)

    def function_for(self, inputs: Inputs) -> tf.types.experimental.ConcreteFunction:
        shapes = (inputs.batch.audio.shape, inputs.batch.labels.shape) if self._xla else None
        if shapes not in self._traced:
            # AutoGraph is off, as it is in stock TensorFlowASR.
            function = tf.function(self.step, autograph=False, jit_compile=self.is_one_program)
            with optimising_graphs(True):
                self._traced[shapes] = function.get_concrete_function(self._signature(inputs))
        return self._traced[shapes]

    def step(self, inputs: Inputs) -> PassResult:
        if not self._training:
            return self._forward(inputs)
        model, present = self._model, inputs.batch.present
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._draws.keyed(inputs.key))
            stack.enter_context(installed(front_end.only_set_augmentations()))
            if self.is_one_program:
                stack.enter_context(normalising_locally(model, present))
            else:
                stack.enter_context(micro_batch_weight().of(tf.math.count_nonzero(present)))
            with tf.GradientTape() as tape:
                outcome = self._forward(inputs)
                scaled = model.optimizer.scale_loss(outcome.loss)
            sparse = tape.gradient(scaled, model.trainable_weights)
        gradients = [None if x is None else tf.convert_to_tensor(x) for x in sparse]
        return outcome._replace(gradients=gradients)

    def _signature(self, inputs: Inputs) -> Inputs:
        def spec(is_static: bool, tensor: tf.Tensor | None) -> tf.TensorSpec | None:
            if tensor is None:
                return None
            return tf.TensorSpec(tensor.shape if is_static else [None] * tensor.ndim, tensor.dtype)

        static, loose = (
            tf.nest.map_structure(functools.partial(spec, x), inputs) for x in (True, False)
        )
        if not self._xla:
            return loose._replace(key=static.key)
        # The front end and the subsampling are not compiled, and follow the clips' lengths.
        frames = static.frames and static.frames._replace(levels=loose.frames.levels)
        return static._replace(sound=loose.sound, frames=frames)

    def _forward(self, given: Inputs) -> PassResult:
        model, batch, by_clip = self._model, given.batch, []
        audio = batch.audio[:, : batch.width] if self._xla and self._encoder else batch.audio
        previous = tf.pad(batch.labels, [[0, 0], [1, 0]])  # The blank is always label 0.
        inputs = TrainInput(audio, batch.audio_lengths, previous, batch.label_lengths + 1)
        losses_of = self._joint.losses if self._joint else self._losses

        def mean_loss(targets: TrainLabel, outputs: TrainOutput) -> tf.Tensor:
            logits = tf.nest.map_structure(lambda x: tf.cast(x, tf.float32), outputs.logits)
            losses = losses_of(targets, outputs._replace(logits=logits))
            by_clip.append(tf.where(batch.present, losses, 0.0))
            count = tf.math.count_nonzero(batch.present, dtype=tf.float32)
            return tf.math.divide_no_nan(tf.reduce_sum(by_clip[-1]), count)

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._encoding(given))
            stack.enter_context(replaced(model, "tfasr_loss", mean_loss))
            stack.enter_context(replaced(model, WEIGHT_PENALTIES, lambda: penalties_of(model)))
            if self._joint:
                stack.enter_context(deferring_logits(model.joint_net))
            outputs = model(inputs, training=self._training)
            targets = TrainLabel(batch.labels, batch.label_lengths)
            loss = model.tfasr_compute_loss(inputs, targets, outputs, training=self._training)
        return PassResult(loss, by_clip[0] if by_clip else tf.where(batch.present, loss, 0.0))

    def _search(self, search: Callable[[Batch], Any], batch: Batch) -> Any:
        def run(given: Inputs) -> Any:
            with self._encoding(given):
                return search(given.batch)

        inputs = self.inputs_for(batch)
        with optimising_graphs(True):
            if search not in self._searches:
                function = tf.function(run, autograph=False)
                self._searches[search] = function.get_concrete_function(self._signature(inputs))
            return self._searches[search](inputs)

    def _greedy(self, batch: Batch) -> tf.Tensor:
        model = self._model
        starts = (
            model.get_initial_tokens,
            model.get_initial_encoder_states,
            model.get_initial_decoder_states,
        )
        rows = tf.shape(batch.audio)[0]
        inputs = PredictInput(batch.audio, batch.audio_lengths, *(make(rows) for make in starts))
        return model.recognize(inputs=inputs).tokens

    def _predict_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        inputs = TrainInput(batch.audio, batch.audio_lengths, None, None)
        return self._model.predict_step((inputs, TrainLabel(batch.labels, batch.label_lengths)))

    @contextlib.contextmanager
    def _encoding(self, inputs: Inputs) -> Iterator[None]:
        """Has faster equivalents stand in for stock's layers, by the plans in `inputs`."""
        patches = [recurring(x) for x in self._layers if type(x) in RECURRENT]
        patches += filter(None, map(stand_in_for, self._layers))
        patches += tracing_once([x for x in self._layers if type(x) in KINDS])
        if inputs.sound:
            patches.append(front_end.skipping_silence(self._model.feature_extraction, inputs.sound))
        if self._subsampling and isinstance(inputs.frames, FramePlan):
            patches.append(self._subsampling.standing_in(inputs.frames))
        with installed(patches), contextlib.ExitStack() as stack:
            if self._encoder and isinstance(inputs.frames, Frames):
                stack.enter_context(self._encoder.standing_in(inputs.frames, inputs.key))
            yield


def _culprit(message: str) -> str:
    """TensorFlow names the operation in the midst of a long traceback."""
    unsupported = re.search(r"Detected unsupported operations.*? on XLA_\w+: (\w+)", message)
    node = re.search(r"\{\{node ([^}]+)\}\}|Detected at node '?([^' ]+)", message)
    place = f" at {node[1] or node[2]}" if node else ""
    if unsupported:
        return f"the operation {unsupported[1]}{place}"
    return f"the operation{place} ({message.strip().splitlines()[-1][:300]})"
