"""Stands in for a model's training or test step, and runs it in one of three ways.

- On a script's own batches, as it is. Ranks then count alike, as they do in Horovod.
- On shares from `shard`, once for each micro-batch, if that is proven to add up to the whole
  batch's result. Ranks meet only for the update.
- Otherwise once, on the whole batch: see `replicated.py`.
"""

from __future__ import annotations

import contextlib
import functools
import random
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.callbacks.metrics import Counted, metric_variables
from hvd_rasa.cluster.collectives.graph_calls import await_batch, on_host
from hvd_rasa.cluster.ranks import rank, size
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import (
    LossValues,
    loss_of,
    loss_trackers,
    watching_reductions,
    without_xla,
)
from hvd_rasa.compat.graphs import as_keras_calls, inside_xla, move_shapes_to_host, passing_on
from hvd_rasa.compat.layers import keeping_losses, layers_of, tf_variable
from hvd_rasa.data_parallel.batch_norm import keeping_statistics_if, moving_statistics
from hvd_rasa.data_parallel.collectives import sum_over_ranks
from hvd_rasa.data_parallel.input.shares import (
    Division,
    allgather_rows,
    count_rows,
    cut,
    cut_or_filler,
    part_of,
    with_a_row,
)
from hvd_rasa.data_parallel.randomness import Draws, key_of
from hvd_rasa.data_parallel.separability import Analysis, Kind, is_all_stock
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.data_parallel.weighting import micro_batch_weight
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_fit.replicated import Replicated, given_whole_gradients, one_pass
from hvd_rasa.util.patching import attach, installed, replaced

Logs = Any
# The weight of a micro-batch whose positions are all masked. Its rows still feed synchronised batch
# norm, and its regularisers still act, so it must not be zero.
_NEARLY_NOTHING = 1e-9


class StepWrapper:
    def __init__(self, model: keras.Model, phase: str) -> None:
        """`phase` is "train" or "test"."""
        self._model, self._is_training = model, phase == "train"
        self._function_name, self._step = f"{phase}_function", getattr(model, f"{phase}_step")
        stock = getattr(keras.Model, f"{phase}_step")
        has_own_logs = type(model).compute_metrics is not keras.Model.compute_metrics
        self._is_stock = getattr(self._step, "__func__", None) is stock and not has_own_logs
        self.examples = tf.Variable(0, dtype=tf.int64, trainable=False)
        # For a model that only makes its weights when it first sees data.
        self.once_built: Callable[[], None] | None = None
        self.earlier_metrics: Sequence[np.ndarray] = ()
        self._division: Division | None = None
        self._is_compiled = False
        # The model's traced functions, by what they were traced for.
        self._selected: object = (None, False)
        self._functions: dict[object, object] = {}
        self._ways: dict[Division, Kind | Replicated] = {}
        self._draws = Draws(self._draws_are_paused)
        self._must_repeat, self._seed = False, random.getrandbits(30) if size() > 1 else 0
        with on_host(size()):
            self._position = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        self.start_epoch(0, 0)

    @property
    def counted(self) -> Counted:
        """What this rank's metrics hold."""
        if self._division is None:
            return Counted.OWN_BATCHES
        is_whole = isinstance(self._ways.get(self._division), Replicated)
        return Counted.WHOLE_BATCHES if is_whole else Counted.SHARES

    @contextlib.contextmanager
    def given(self, division: Division | None) -> Iterator[None]:
        """Meanwhile the steps get shares that are so divided, or with None, a script's batches."""
        model = self._model
        # XLA takes no collective and no loop over parts of a batch, so it gets each pass apart.
        by_pass = bool(division and model.jit_compile and (size() == 1 or not self._is_training))
        plain = without_xla(model) if by_pass else contextlib.nullcontext()
        with replaced(self, "_division", division), replaced(self, "_is_compiled", by_pass), plain:
            yield

    def keyed(self, seed: int) -> ContextManager[None]:
        """Meanwhile, randomness is a function of `seed`, the rank, the epoch and the batch."""
        self._seed = seed
        return replaced(self, "_must_repeat", True)

    def select_function(self, afresh: bool) -> None:
        """Before Keras makes its function: puts in place any that it made for this input."""
        current = None if afresh else getattr(self._model, self._function_name)
        if current is None:  # As after `compile`.
            self._functions, self._ways = {}, {}
        self._functions[self._selected] = current
        self._selected = (self._division, self._must_repeat)
        attach(self._model, self._function_name, self._functions.get(self._selected))

    def start_epoch(self, epoch: int, batch: int) -> None:
        self._position.assign([key_of(self._seed, rank(), epoch)[0], batch])

    def restore_metrics(self, values: Sequence[np.ndarray], adding: bool = False) -> None:
        """For a resumed epoch. If Keras has yet to make the variables, the first step does this."""
        variables = metric_variables(self._model)
        fits = [tuple(x.shape) for x in variables] == [x.shape for x in values]
        self.earlier_metrics = () if fits else values
        for variable, value in zip(variables, values) if fits else ():
            (variable.assign_add if adding else variable.assign)(value)

    @passing_on
    def run(self, data: object) -> Logs:
        division = self._division
        if division is None and not self._is_training:
            return self._call(data)
        if self.once_built or (division and division not in self._ways):
            self._build(data)
        if size() > 1:
            await_batch(data)
        if division and division.is_endless:
            data = _unless_all_are_empty(data)
        self.examples.assign_add(tf.cast(count_rows(data), tf.int64))
        way = self._way(data, division) if division else None
        with self._keyed_draws(is_replicated=isinstance(way, Replicated)):
            if isinstance(way, Replicated):
                whole = allgather_rows(data)
                with way.running():
                    logs = self._call(whole)
            elif division:
                logs = self._on_share(data, division, way is Kind.QUOTIENT)
            else:
                logs = self._on_own_batch(data)
        if self.earlier_metrics:
            is_late = tf.executing_eagerly()  # A graph has not run yet.
            with tf.init_scope():
                self.restore_metrics(self.earlier_metrics, adding=is_late)
        return logs

    def _call(self, data: object) -> Logs:
        logs = as_keras_calls(self._step)(data)
        if not (tf.executing_eagerly() or inside_xla()):
            move_shapes_to_host(tf.compat.v1.get_default_graph())
        return logs

    def _draws_are_paused(self) -> bool:
        """An optimizer's noise is alike on all ranks, and a divided call has its own key."""
        is_dividing = any(isinstance(x, Replicated) and x.is_dividing for x in self._ways.values())
        return is_dividing or any(each.updating for each in synchronisers_of(self._model))

    def _keyed_draws(self, is_replicated: bool) -> ContextManager[None]:
        """Ranks that share a seed must not share their dropout. A replicated step sees to that."""
        if not (is_replicated or self._must_repeat or (size() > 1 and self._is_training)):
            return contextlib.nullcontext()
        with on_host(size()):
            position = self._position.assign_add([0, 1])
            key = tf.random.stateless_uniform([2], position, 0, 1 << 30, tf.int64)
        keyed = self._draws.keyed(key)
        return contextlib.nullcontext() if is_replicated and not self._must_repeat else keyed

    def _build(self, data: object) -> None:
        """Tracing makes the weights, and runs nothing."""
        model, once_built, self.once_built = self._model, self.once_built, None
        if not all(layer.built for layer in layers_of(model)):
            spec = tf.nest.map_structure(lambda x: x if x is None else _spec_of(x), data)
            step = tf.function(passing_on(lambda batch: self._call(batch)))
            try:
                with keeping_losses(model), given_whole_gradients(model):
                    step.get_concrete_function(spec)
            except Exception:
                if not tf.executing_eagerly():
                    raise
                if type(model).call is not keras.Model.call:  # The step needs eager tensors.
                    model(data[0] if isinstance(data, tuple) else data, training=False)
        if once_built:
            with tf.init_scope():
                once_built()

    def _way(self, data: object, division: Division) -> Kind | Replicated:
        """The kind of the loss, if the step may run on each micro-batch."""
        if division not in self._ways:
            kind = self._kind_of_loss(data, division) if self._is_stock else Kind.UNKNOWN
            if kind in (Kind.MEAN, Kind.QUOTIENT):
                self._ways[division] = kind
            elif division.is_piecemeal and division.micro_batches > 1:
                raise HvdRasaError(
                    "This model's step, loss or metrics need the whole batch, and train_on_batch "
                    "gets one micro-batch at a time. Use fit, or backward_passes_per_step=1."
                )
            else:
                self._ways[division] = Replicated(self._model, division, self._draws)
        return self._ways[division]

    def _kind_of_loss(self, data: object, division: Division) -> Kind:
        model = self._model
        is_dense = not any(isinstance(x, tf.RaggedTensor) for x in tf.nest.flatten(data))
        if is_dense and is_all_stock(model):
            return Kind.QUOTIENT  # The step will show whether it has a mask.

        def forward(tensors: list[object]) -> list[object]:
            batch = tf.nest.pack_sequence_as(data, tensors)
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            outputs = model(x, training=self._is_training)
            loss = loss_of(model, x, y, outputs, weights, training=self._is_training)
            model.compute_metrics(x, y, outputs, weights)
            return [loss]

        analysis = Analysis(forward, tf.nest.flatten(data), model, division.local_statistics)
        return analysis.results[0] if analysis.effects is Kind.FREE else Kind.UNKNOWN

    def _on_own_batch(self, data: object) -> Logs:
        empty = tf.equal(count_rows(data), 0)
        # This opens no `weighted` block, since the script has not said what it wants.
        micro_batch_weight().variable.assign(tf.cast(~empty, tf.float32))
        with keeping_statistics_if(empty, self._model), _keeping_metrics_if(empty, self._model):
            logs = self._call(data)
        micro_batch_weight().variable.assign(1.0)
        return logs

    def _on_share(self, share: object, division: Division, is_quotient: bool) -> Logs:
        model, rows = self._model, count_rows(share)
        share, trackers = with_a_row(share), loss_trackers(model)
        by_examples: dict[int, bool] = {}
        weighed: list[LossValues] = []

        @passing_on
        def micro_batch(data: object, rows: tf.Tensor, is_last: tf.Tensor) -> tf.Tensor:
            """Returns each logged loss times the weight, and then the weight."""
            losses, weight = [tf.zeros([])] * len(trackers), micro_batch_weight().variable
            weighed.clear()

            def weigh(loss: LossValues) -> None:
                if loss.has_own_denominator and not weighed:  # Keras 2's metrics come here too.
                    weighed.append(loss)
                    count = tf.maximum(loss.denominator(), _NEARLY_NOTHING)
                    weight.assign(count * tf.cast(rows > 0, tf.float32))

            def track(place: int, value: tf.Tensor, sample_weight: object = None) -> None:
                losses[place], by_examples[place] = value, sample_weight is not None

            with contextlib.ExitStack() as stack:
                stack.enter_context(one_pass(model, rows, division))
                stack.enter_context(_keeping_metrics_if(tf.equal(rows, 0), model))
                if is_quotient:
                    stack.enter_context(installed([watching_reductions(weigh)]))
                for place, tracker in enumerate(trackers):
                    update = functools.partial(track, place)
                    stack.enter_context(replaced(tracker, "update_state", update))
                for synchroniser in synchronisers_of(model):
                    stack.enter_context(replaced(synchroniser, "gets_last", is_last))
                self._call(data)
                values = [tf.reshape(tf.cast(x, tf.float32), []) for x in (*losses, 1)]
                return tf.math.multiply_no_nan(values, weight.read_value())

        if self._is_compiled:
            micro_batch = tf.function(micro_batch, jit_compile=True)
        if division.is_piecemeal or division.micro_batches == 1:
            sums = micro_batch(share, rows, tf.constant(False))
        else:
            passes = tf.clip_by_value(self._most_rows(rows), 1, division.micro_batches)

            def add(number: tf.Tensor, sums: tf.Tensor) -> list[tf.Tensor]:
                start, length = part_of(rows, passes, number)
                data = cut_or_filler(share, start, length)
                return [number + 1, sums + micro_batch(data, length, number + 1 == passes)]

            start = [0, tf.zeros([len(trackers) + 1])]
            sums = tf.while_loop(lambda n, _: n < passes, add, start, parallel_iterations=1)[1]

        # Keras logs a mean over whole batches, so each must be formed first, unless the mean of
        # the shares is the same. `train_on_batch` has only one, and adds up the ranks afterwards.
        counts = tf.cast(rows, tf.float32)
        if division.is_piecemeal:
            counts, by_examples = sums[-1], dict.fromkeys(by_examples, True)
        elif weighed or not all(by_examples.values()):
            totals = sum_over_ranks("adding up losses", tf.concat([sums, [counts]], 0))
            sums, counts = totals[:-1], totals[-1]
        for place, is_weighted in by_examples.items():
            mean = tf.math.divide_no_nan(sums[place], sums[-1])
            trackers[place].update_state(mean, sample_weight=counts if is_weighted else None)
        return model.get_metrics_result()

    def _most_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """With batch norm, all ranks must make as many passes as the one that has most rows."""
        if not (self._is_training and moving_statistics(self._model)):
            return rows
        return tf.reduce_max(_rows_by_rank(rows))


def is_wrapped(model: keras.Model, phase: str) -> bool:
    return isinstance(getattr(getattr(model, f"{phase}_step"), "__self__", None), StepWrapper)


def step_wrapper(model: keras.Model, phase: str = "train") -> StepWrapper:
    if not is_wrapped(model, phase):
        attach(model, f"{phase}_step", StepWrapper(model, phase).run)
        setattr(model, f"{phase}_function", None)
    return getattr(model, f"{phase}_step").__self__


def _rows_by_rank(rows: tf.Tensor) -> tf.Tensor:
    mine = tf.one_hot(rank(), size(), tf.cast(rows, tf.int64), dtype=tf.int64)
    return tf.cast(sum_over_ranks("counting a batch's rows", mine), tf.int32)


def _unless_all_are_empty(share: object) -> object:
    """A collective, which ends the epoch as a dataset does when no rank has rows left."""
    has_any = tf.reduce_any(_rows_by_rank(count_rows(share)) > 0)
    nothing = lambda: iter(tf.data.Dataset.range(0)).get_next()  # noqa: E731
    zero = tf.cond(has_any, lambda: tf.zeros([], tf.int64), nothing)
    await_batch(zero)
    return cut(share, tf.cast(zero, tf.int32), count_rows(share))


@contextlib.contextmanager
def _keeping_metrics_if(empty: tf.Tensor, model: keras.Model) -> Iterator[None]:
    """Filler must not count, and the NaN of an empty batch would stay in a metric."""
    before = {id(x): x.read_value() for x in map(tf_variable, metric_variables(model))}
    yield

    def restore() -> None:
        for variable in map(tf_variable, metric_variables(model)):  # The step may have made more.
            variable.assign(before.get(id(variable), tf.zeros_like(variable)))

    if tf.get_static_value(empty) in (None, True):  # A GPU would send even a constant to the host.
        tf.cond(empty, restore, lambda: None)


def _spec_of(tensor: tf.Tensor) -> tf.TypeSpec:
    """An eager batch's size must not be built into a layer."""
    spec = tf.type_spec_from_value(tensor)
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank and tf.executing_eagerly():
        return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
    return spec
