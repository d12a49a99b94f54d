"""One training step of the `graph` and `xla` engines. Start reading here.

1. The host packs each of this rank's micro-batches, and uploads it as one buffer.
2. A `Program` encodes it (`models/`, on `device_ops.py`), and an allreduce gives every rank the
   embeddings and likelihoods of the whole batch.
3. The rest of the program computes the loss, and the gradient of the micro-batch's own rows. If the
   share was cut into several, all but the last are first encoded again.
4. The `DistributedOptimizer` allreduces the gradient, and applies it on every rank.

Nothing is downloaded, so on a GPU the host prepares the next step while this one runs.
"""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.batching.plan import plan_step
from hvd_rasa.cluster.collectives.backend import backend_for
from hvd_rasa.cluster.collectives.group import Group, Lockstep
from hvd_rasa.cluster.devices.allocator import keep_huge_blocks
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat.layers import layers_of
from hvd_rasa.compat.optimizers import adam_moments, build_optimizer
from hvd_rasa.data_parallel.agreement.changes import assign_by_name, state_of, values_of
from hvd_rasa.data_parallel.distributed_optimizer import DistributedOptimizer, undistribute
from hvd_rasa.data_parallel.update.synchroniser import synchroniser_of
from hvd_rasa.data_parallel.user_code import is_users
from hvd_rasa.frameworks.rasa.data.dataset import Dataset
from hvd_rasa.frameworks.rasa.engines.device_crf import Tagging, best_tags
from hvd_rasa.frameworks.rasa.engines.device_ops import MATHS
from hvd_rasa.frameworks.rasa.engines.figures import FigureSums, add_to, count_tags
from hvd_rasa.frameworks.rasa.engines.own_model import OwnModel
from hvd_rasa.frameworks.rasa.engines.program import Call, Program, Traced
from hvd_rasa.frameworks.rasa.engines.written_model import WrittenModel
from hvd_rasa.frameworks.rasa.fit.task import Task
from hvd_rasa.frameworks.rasa.models.inputs import Step

_REPORT_EVERY = 64  # Steps between two looks at the device's count of skipped updates.
_STEPS_IN_A_CALL = 5  # On one device. Three such calls lie between two steps that decode tags.


class DeviceEngine:
    def __init__(self, task: Task, model: RasaModel, group: Group, root: int) -> None:
        """A collective. Every rank's `model` starts from that of rank `root`, and stays like it."""
        self._task, self.model, self._root, self._ranks = task, model, root, Lockstep(group)
        self._backend = backend_for(self._ranks)
        if not task.options.on_gpu:
            keep_huge_blocks()
        kind = OwnModel if task.options.is_own_model else WrittenModel
        self.source = kind(task, model, group.size, group.rank == root)
        build_optimizer(model.optimizer, model.trainable_variables)
        self.broadcast_state()
        self._optimizer = DistributedOptimizer(
            model.optimizer,
            after_reduction=self._add_penalty,
            # A user's own optimizer may hold anything, which XLA may not take.
            jit_compile=not is_users(type(model.optimizer)),
            ranks=self._ranks,
        )
        synchroniser = synchroniser_of(self._optimizer)
        assert synchroniser
        self._guard, synchroniser.built_for = synchroniser.guard, model.trainable_variables
        self._guard.name, self._guard.shown = task.name, group.rank == root
        self._penalty = tf.Variable(0.0, trainable=False)
        self._tags: dict[str, tf.Variable] = {}
        self._rate_scale, self._steps = 1.0, 0
        self._waiting: list[Call] = []
        self._several = functools.lru_cache(None)(self._trace_several)
        self._decoder = functools.lru_cache(None)(self._trace_decoder)

    def step(self, data: Dataset, step: Step, decodes: bool, rate_scale: float) -> None:
        """A collective. Outside of training it only counts the figures."""
        ranks, task = self._ranks, self._task
        with stopwatch.phase("input"):
            plan = plan_step(data.lengths[step.examples], ranks.rank, ranks.size, task.batcher)
            calls = self.source.calls(data, step, plan or [np.arange(0)])
        with stopwatch.phase("compute"):
            first = calls[0]
            is_routine = step.training and not (decodes or task.logs_each_step) and task.adam
            may_wait = (
                is_routine and first.program.is_whole_update and rate_scale == self._rate_scale
            )
            if not may_wait or any(x.program is not first.program for x in self._waiting):
                self._run_waiting()
            if may_wait:
                self._waiting.append(first)
                if len(self._waiting) == _STEPS_IN_A_CALL:
                    self._run_waiting()
            else:
                self._run(calls, step.training, decodes, rate_scale)
        self._steps += step.training
        if step.training and self._steps % _REPORT_EVERY == 0:
            self._guard.report()

    def gradient(self, calls: Sequence[Call], decodes: bool) -> Traced:
        """A collective. This rank's part of the whole batch's."""
        summed = total = None
        for call in calls:
            own, kept = call.program.forward(call.arguments)
            summed = own if summed is None else summed + own
        if self._ranks.size > 1:
            with stopwatch.phase("waiting"):
                (summed,) = self._backend.allreduce("gathering embeddings", summed)
        for call in reversed(calls):
            if call is not calls[-1]:
                _, kept = call.program.forward(call.arguments)
            traced, kept = call.program.backward(kept, summed), {}
            total = traced.gradient if total is None else total + traced.gradient
            for name, tagging in traced.taggings.items() if decodes else ():
                self._decoder(name, tagging.logits.shape[-1])(*tagging)
        return traced._replace(gradient=total)

    def take_sums(self) -> FigureSums:
        """This rank's part of the figures since the last call."""
        self._run_waiting()
        self._guard.report()
        sums: FigureSums = {"t_loss": np.array([float(self._penalty) / self._ranks.size, 0])}
        add_to(sums, {name: counts.numpy() for name, counts in self._tags.items()})
        for variable in (self._penalty, *self._tags.values()):
            variable.assign(tf.zeros_like(variable))
        for program in self.source.programs.values():
            add_to(sums, program.take_sums())
        return sums

    def state(self) -> dict[str, tf.Variable]:
        """The variables of which every rank has a copy."""
        return state_of(self.model, [self.model.optimizer])

    def broadcast_state(self) -> None:
        """A collective."""
        if self._ranks.size > 1:
            state, is_root = self.state(), self._ranks.rank == self._root
            values = values_of(state) if is_root else {}
            assign_by_name(state, self._ranks.broadcast("broadcasting", values, self._root))
        for layer in layers_of(self.model):  # Stock does so in every forward pass.
            if getattr(layer, "kernel_mask", None) is not None:
                masked = [layer.kernel]
                if self._task.adam and layer.trainable:  # Stock's would move the masked weights.
                    masked.append(adam_moments(self.model.optimizer, layer.kernel)[0])
                for variable in masked:
                    variable.assign(variable * layer.kernel_mask)

    def write_back(self) -> None:
        """The model holds its weights all along, but must not be saved with a scaled rate."""
        self._run_waiting()
        self._scale_rate(1.0)

    def end_training(self) -> None:
        """Raises if the last updates were all skipped."""
        self._run_waiting()
        self._guard.end_training()
        undistribute(self._optimizer)

    def _run(self, calls: Sequence[Call], training: bool, decodes: bool, rate_scale: float) -> None:
        traced = self.gradient(calls, decodes)
        if not training:
            self._penalty.assign_add(tf.math.add_n(self.model.losses))
            return
        self._scale_rate(rate_scale)
        with stopwatch.phase("communication"):
            self._optimizer.apply_summed(self.source.packed(traced))

    def _run_waiting(self) -> None:
        """A call from Python takes longer than a GPU's whole update."""
        waiting, self._waiting = self._waiting, []
        if len(waiting) == _STEPS_IN_A_CALL:
            self._several(waiting[0].program)(np.stack([x.arguments[0] for x in waiting]))
            return
        for call in waiting:
            self._run([call], True, False, self._rate_scale)

    def _trace_several(self, program: Program) -> Callable[[np.ndarray], None]:
        @tf.function(autograph=False)
        def run(buffers: tf.Tensor) -> None:
            for buffer in tf.unstack(buffers):
                self._run([Call(program, [buffer])], True, False, self._rate_scale)

        return run

    def _trace_decoder(self, name: str, count: int) -> tf.types.experimental.ConcreteFunction:
        """It runs seldom, so it is not compiled and takes any shape."""
        counts = self._tags[f"{name[0]}_f1"] = tf.Variable([0.0, 0.0], trainable=False)

        def decode(*tensors: tf.Tensor) -> None:
            logits, tags, mask, transitions = Tagging(*tensors)
            (numbers,) = count_tags(
                MATHS, name, tags, best_tags(logits, mask, transitions)
            ).values()
            counts.assign_add(numbers)

        specs = [tf.TensorSpec([None, None], dtype) for dtype in (tf.int64, tf.bool)]
        specs = [tf.TensorSpec([None, None, count]), *specs, tf.TensorSpec([count, count])]
        return tf.function(decode, autograph=False).get_concrete_function(*specs)

    def _add_penalty(
        self, gradients: Sequence[tf.Tensor], variables: Sequence[tf.Variable]
    ) -> list[tf.Tensor]:
        """Adds the regulariser's gradient, as stock does: only where the loss's own is positive."""
        with tf.GradientTape() as tape:
            penalty = tf.math.add_n(self.model.losses)
        slopes, zero = tape.gradient(penalty, list(variables)), 0.0
        if isinstance(self.source, WrittenModel):
            penalty = self.source.penalty()
            zero = tf.minimum(penalty, 0)  # XLA copies the weights unless their update needs this.
        self._penalty.assign_add(penalty)
        return [
            gradient if slope is None else gradient + tf.where(gradient > zero, slope, 0.0)
            for gradient, slope in zip(gradients, slopes)
        ]

    def _scale_rate(self, scale: float) -> None:
        """A user's own optimizer or callbacks set the rate by themselves."""
        if self._task.adam and scale != self._rate_scale:
            self._optimizer.learning_rate.assign(self._task.adam.rate * scale)
            self._rate_scale = scale
