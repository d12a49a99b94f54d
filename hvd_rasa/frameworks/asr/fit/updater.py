"""One update: gives a rank's micro-batches to the update chain, and names the clips of a skip.

The Gaussian noise on the weights and on the reduced gradient is the same on all ranks.
"""

from __future__ import annotations

import contextlib
import gc
import math
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.buckets import BucketPlan, MicroBatch
from hvd_rasa.cluster.collectives.graph_calls import ordering_counter
from hvd_rasa.cluster.devices.allocator import return_freed_memory
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat.graphs import call_on_tensors
from hvd_rasa.data_parallel import batch_norm
from hvd_rasa.data_parallel.randomness import key_of
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.data_parallel.weighting import micro_batch_weight
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.data.corpus import Batch, Corpus
from hvd_rasa.frameworks.asr.project import SEED, Project, config_errors
from hvd_rasa.frameworks.asr.step.program import SpeechPass
from hvd_rasa.keras_fit.public import DistributedOptimizer

_MOST_NAMED = 10
Step = Sequence[tuple[MicroBatch, Batch]]
_SUBNETS = ("encoder", "decoder", "predict_net", "joint_net")
_WEIGHTS, _GRADIENTS = 1, 2


class Loss(NamedTuple):
    total: float = 0.0
    clips: int = 0

    def plus(self, *others: Loss) -> Loss:
        return Loss(*map(sum, zip(self, *others)))

    @property
    def mean(self) -> float:
        return self.total / self.clips if self.clips else math.nan


class SpeechUpdater:
    def __init__(self, project: Project, corpus: Corpus, plan: BucketPlan) -> None:
        model, learning = project.model, project.config.learning_config
        self._model, self._corpus = model, corpus
        on_cpu = current_job().device.gpu is None
        self.program = SpeechPass(model, training=True, xla=bool(plan.static_shapes), on_cpu=on_cpu)
        self.evaluation = SpeechPass(model, training=False, xla=False, on_cpu=on_cpu)
        noise = None
        if learning.gradn_config:
            with config_errors(
                project.flags.config_path, "learning_config.gradn_config needs step and stddev"
            ):
                noise = GradientNoise(model.optimizer, learning.gradn_config)
        optimizer = DistributedOptimizer(model.optimizer, plan.micro_batches, after_reduction=noise)
        optimizer.build(model.trainable_weights)
        (self._synchroniser,) = synchronisers_of(model)
        self._synchroniser.prepare(model.trainable_weights)
        # TensorFlow would trace the step twice if these variables were made in it.
        micro_batch_weight()
        ordering_counter()
        self._has_updated = False
        self._traced: tf.types.experimental.ConcreteFunction | None = None
        with config_errors(project.flags.config_path, "learning_config.gwn_config"):
            self._weight_noise = WeightNoise(model, learning.gwn_config)
        self._statistics = [x.value for x in batch_norm.moving_statistics(model)]
        batch_norm.synchronise_batch_norm(model)
        self._weights = [(weight, weight.trainable) for weight in model.weights]
        self.guard, self._is_skipped = self._synchroniser.guard, False
        # The clips at fault are looked for afterwards, outside the update's graph.
        self.guard.on_skip = lambda *_: setattr(self, "_is_skipped", True)

    def dry_run(self, batch: Batch) -> None:
        """Traces or compiles for this batch's shape, and leaves the model unchanged."""
        statistics = self._read_statistics()
        self.program.run(batch)
        self._write_statistics(statistics)

    def update(self, step: Step, position: Sequence[int]) -> Loss:
        """Returns all ranks' loss, which is empty after a skip. `position` keys the randomness."""
        if changed := [x.path for x, was in self._weights if x.trainable != was]:
            raise HvdRasaError(
                f"A callback has changed whether {changed[0]} is trainable. Use the config."
            )
        statistics = self._read_statistics()
        counts, means = [], []
        phase = "compute" if self._has_updated else "preparation"  # The first has the tracing.
        with stopwatch.phase(phase), self._weight_noise.added():
            for number, (micro_batch, batch) in enumerate(step):
                clips = len(micro_batch.clips)
                outcome = self.program.run(batch, _key(*position, number))
                if clips:
                    counts.append(clips)
                    means.append(tf.cast(outcome.loss, tf.float32))
                if number + 1 < len(step):
                    self._add(outcome.gradients, clips, is_last=False)
            # One download serves all micro-batches, so that none waits for the one before it.
            mine = Loss(float(np.dot(tf.stack(means), np.array(counts, float))), sum(counts))
        with stopwatch.phase("waiting"):
            loss = Loss().plus(*world().allgather("adding up losses", mine))
        self._is_skipped = not math.isfinite(loss.total)
        if not self._is_skipped:
            with stopwatch.phase("communication" if self._has_updated else phase):
                self._add(outcome.gradients, clips, is_last=True)
        if self._is_skipped:
            self._write_statistics(statistics)
            self._skip(step)
            return Loss()
        if not self._has_updated:
            self._has_updated = True
            if not gc.isenabled():
                gc.freeze()  # The graphs stay, and each pass over them would take half a second.
                gc.enable()
            return_freed_memory()  # What optimising the graphs took.
        return loss

    def _skip(self, step: Step) -> None:
        self._synchroniser.discard()
        everyones = world().allgather("naming clips", list(self._suspects(step)))
        suspects = [suspect for theirs in everyones for suspect in theirs]
        guilty = [clip for clip, is_bad in suspects if is_bad] or [clip for clip, _ in suspects]
        clips = [self._corpus.clips[number] for number in sorted(guilty)]
        names = [f"{clip.place} ({clip.path})" for clip in clips[:_MOST_NAMED]]
        if len(clips) > _MOST_NAMED:
            names.append(f"and {len(clips) - _MOST_NAMED} more")
        cause = f"the loss or its gradient is not finite, on {', '.join(names)}"
        self.guard.note(cause, int(self._model.optimizer.iterations))

    def _suspects(self, step: Step) -> Iterable[tuple[int, bool]]:
        """Finds the bad clips in inference mode, since batch norm spreads one's NaN to all."""
        for micro_batch, batch in step:
            losses = self.evaluation.run(batch).clip_losses
            yield from zip(map(int, micro_batch.clips), ~np.isfinite(losses))

    def _add(self, gradients: Sequence[tf.Tensor | None], clips: int, is_last: bool) -> None:
        """Checking a call's arguments would take a fifth of the time of a deep model's update."""
        arguments = [gradients, tf.constant(clips), tf.constant(is_last)]
        self._traced = self._traced or self._add_micro_batch.get_concrete_function(*arguments)
        call_on_tensors(self._traced, [x for x in tf.nest.flatten(arguments) if x is not None])

    @tf.function(autograph=False)
    def _add_micro_batch(
        self, gradients: Sequence[tf.Tensor | None], clips: tf.Tensor, is_last: tf.Tensor
    ) -> None:
        with micro_batch_weight().of(clips):
            self._synchroniser.add_micro_batch(gradients, self._model.trainable_weights, is_last)

    @tf.function(autograph=False)
    def _read_statistics(self) -> list[tf.Tensor]:
        return [variable.read_value() for variable in self._statistics]

    def _write_statistics(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self._statistics, values):
            variable.assign(value)


def _key(*position: int) -> np.ndarray:
    return key_of(SEED, world().rank, *position)


def _noise(like: tf.Tensor, stddev: float, kind: int, number: int, step: tf.Tensor) -> tf.Tensor:
    seed = tf.stack([tf.constant((SEED << 40) + (kind << 32) + number, tf.int64), step])
    return tf.random.stateless_normal(like.shape, seed, stddev=stddev, dtype=like.dtype)


class WeightNoise:
    def __init__(self, model: tf.keras.Model, config: Mapping[str, Any] | None) -> None:
        self._optimizer = model.optimizer
        self._noisy = []  # Variable, first update and standard deviation.
        for name in _SUBNETS:
            first, stddev = ((config or {}).get(f"{name}_{key}") for key in ("step", "stddev"))
            if hasattr(model, name) and first is not None and stddev is not None:
                weights = getattr(model, name).trainable_weights
                self._noisy += [(weight.value, int(first), float(stddev)) for weight in weights]

    @contextlib.contextmanager
    def added(self) -> Iterator[None]:
        clean = self._add() if self._noisy else None
        yield
        if clean:
            self._restore(clean)

    @tf.function(autograph=False)
    def _add(self) -> list[tf.Tensor]:
        step = tf.cast(self._optimizer.iterations, tf.int64)
        clean = [weight.read_value() for weight, *_ in self._noisy]
        for number, (weight, first, stddev) in enumerate(self._noisy):
            noisy = clean[number] + _noise(weight, stddev, _WEIGHTS, number, step)
            weight.assign(tf.where(step >= first, noisy, clean[number]))
        return clean

    @tf.function(autograph=False)
    def _restore(self, clean: Sequence[tf.Tensor]) -> None:
        for (weight, *_), value in zip(self._noisy, clean):
            weight.assign(value)


class GradientNoise:
    def __init__(self, optimizer: tf.keras.Optimizer, config: Mapping[str, Any]) -> None:
        self._optimizer = optimizer
        self._first, self._stddev = int(config["step"]), float(config["stddev"])

    def __call__(self, gradients: Sequence[tf.Tensor], _: Sequence[tf.Variable]) -> list[tf.Tensor]:
        step = tf.cast(self._optimizer.iterations, tf.int64)
        is_on = tf.cast(step >= self._first, tf.float32)
        return [
            x + is_on * _noise(x, self._stddev, _GRADIENTS, number, step)
            for number, x in enumerate(gradients)
        ]
