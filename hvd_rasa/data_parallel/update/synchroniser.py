"""Accumulates weighted gradients, allreduces them, and gives their mean to a Keras optimizer.

With the gradients goes metadata: for each variable, how many micro-batches had a gradient for it,
the numbers of `RankCounts`, and any new learning rate. A rank that has run out of batches goes on
adding zeros until the metadata shows that all have, as with Horovod's `join`.
"""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import backend_for, world_backend
from hvd_rasa.cluster.collectives.graph_calls import call_numpy, refuse_strategy, refuse_xla
from hvd_rasa.cluster.collectives.lockstep import Lockstep
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.graphs import inside_xla
from hvd_rasa.compat.layers import tf_variable
from hvd_rasa.compat.optimizers import (
    OPTIMIZER_TYPES,
    build_optimizer,
    inner_optimizer,
    optimizer_state,
)
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.agreement.comparison import DriftGuard
from hvd_rasa.data_parallel.agreement.rendezvous import rendezvous
from hvd_rasa.data_parallel.options import COMPRESSIONS, Options
from hvd_rasa.data_parallel.update.accumulator import Accumulator, Sums, sums_of
from hvd_rasa.data_parallel.update.compiled import CompiledUpdate, Packed
from hvd_rasa.data_parallel.update.embeddings import Rows, may_travel_as_rows, only_adds_rows
from hvd_rasa.data_parallel.update.keras_adam import ShardedKerasAdam, refuse_with_shards
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.data_parallel.update.plain import PlainUpdate, SharedRate
from hvd_rasa.data_parallel.update.reduction import Reduction
from hvd_rasa.data_parallel.update.skips import SkippedUpdates, not_finite_on
from hvd_rasa.data_parallel.weighting import micro_batch_weight
from hvd_rasa.errors import HvdRasaError

if TYPE_CHECKING:  # Importing the kernels compiles them.
    from hvd_rasa.data_parallel.update.shared_adam import SharedAdam, SharedGradient

ATTRIBUTE = "_hvd_rasa"
_DRIFT_REMEDY = (
    "Call hvd_rasa.broadcast(model, optimizer) once the model is built, and after any change to "
    "its weights that is not made by a callback."
)
_numbers = itertools.count(1)


class RankCounts(NamedTuple):
    weight: float | tf.Tensor = 0
    training: float | tf.Tensor = 0  # Ranks that have not reached `flush`.
    stopping: float | tf.Tensor = 0  # Ranks that want training to end.
    waited: tf.Tensor = 0  # Ranks that made an update in `flush` while another was still training.
    not_finite: float | tf.Tensor = 0  # Ranks whose gradient is not finite.


def synchroniser_of(optimizer: keras.optimizers.Optimizer) -> Synchroniser | None:
    if not isinstance(optimizer, OPTIMIZER_TYPES):
        return None
    return vars(inner_optimizer(optimizer)).get(ATTRIBUTE)


def synchronisers_of(model: keras.Model) -> list[Synchroniser]:
    """Those of the model's optimizer, and of any others that it holds, in order of first use."""
    members = [getattr(model, "optimizer", None)]
    for member in vars(model).values():
        if isinstance(member, dict):
            member = list(member.values())
        members += member if isinstance(member, (list, tuple)) else [member]
    found = dict.fromkeys(filter(None, map(synchroniser_of, members)))
    return sorted(found, key=lambda synchroniser: synchroniser.number)


class Synchroniser:
    def __init__(
        self, optimizer: keras.optimizers.Optimizer, options: Options, ranks: Lockstep | None
    ) -> None:
        """A collective of `ranks`. If they are given, the job's other ranks are never involved."""
        self.plain = PlainUpdate(optimizer, options.after_reduction)
        self.options, self.micro_batches = options, options.backward_passes_per_step
        self.ramp = self.plain.ramp
        self.number = 0  # Tells optimizers apart in collectives. 0 until first used.
        self.built_for: list[tf.Variable] = []
        # As they were given to `DistributedOptimizer`.
        self.op = "Average"
        self.averages: bool | None = None
        # The batches that Keras's callbacks count in one update. On input from `shard`, it is 1.
        self.batches_per_update = self.micro_batches
        # While `fit` traces a step: whether its gradient is that of the whole batch already, and
        # otherwise whether its micro-batch is the last of the update.
        self.gets_whole_batch = False
        self.gets_last: bool | tf.Tensor = False
        # Set it before the first update: it is traced at the end of the compiled one, and is told
        # whether that was applied.
        self.after_update: Callable[[tf.Tensor], object] | None = None
        self.is_worldwide, self._ranks = ranks is None, ranks or world()
        self._backend = world_backend() if ranks is None else backend_for(ranks)
        self.replicas = self._ranks.size
        self.skips = SkippedUpdates(self._ranks.rank == 0)
        self._sharded: ShardedKerasAdam | None = None
        # Set by an engine whose weights are in shared memory, and not in variables.
        self.shared_update: SharedAdam | None = None
        self._drift, self._rate = DriftGuard(self._ranks, _DRIFT_REMEDY), SharedRate(self._ranks)
        with tf.init_scope():
            self.stop_requested = tf.Variable(False, trainable=False)

    @property
    def optimizer(self) -> keras.optimizers.Optimizer:
        return self.plain.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: keras.optimizers.Optimizer) -> None:
        self.plain.optimizer = optimizer

    @property
    def updating(self) -> bool:
        """Whether the plain optimizer is at work."""
        return self.plain.is_running

    @functools.cached_property
    def compiled_update(self) -> tf.types.experimental.GenericFunction:
        """What `apply_summed` calls with the sum over ranks."""
        if self.options.shard_update:
            raise refuse_with_shards("a compiled update")
        if not self.built_for:
            raise HvdRasaError("Call optimizer.build(variables) first.")
        self.prepare(self.built_for)
        return self._compiled.from_mean

    @property
    def divides_batches(self) -> bool:
        return self._ranks.size > 1 or self.micro_batches > 1

    @property
    def pending(self) -> int:
        """The micro-batches that wait for an update."""
        has_any = self.micro_batches > 1 and self.number
        return int(self._accumulator.micro_batches_done) if has_any else 0

    def add_micro_batch(
        self,
        gradients: Sequence[tf.Tensor | None],
        variables: Sequence[tf.Variable],
        is_last: bool | tf.Tensor = False,
    ) -> None:
        """`is_last` makes the update now, however few have come. All ranks must agree on it."""
        refuse_strategy()
        if self._ranks.size > 1 or self.options.shard_update:
            refuse_xla()
        self.prepare(variables)
        is_whole, options = self.gets_whole_batch, self.options
        weight = micro_batch_weight().for_optimizer(is_whole)
        is_complete = is_whole or not self.divides_batches
        if is_complete and not (options.jit_compile or options.shard_update):
            self._apply_as_given(gradients, variables, weight)
            return

        sums, present = sums_of(self._layout.arrange(gradients, variables), weight, self._layout)

        def update(sums: Sums) -> None:
            self._announce(waiting=False)
            self._update(sums, RankCounts(training=1), present)

        if is_whole or self.micro_batches == 1:
            update(sums)
        else:
            is_due = self._accumulator.add(sums, is_last | self.gets_last)
            tf.cond(is_due, lambda: update(self._accumulator.take()), lambda: None)

    def _apply_as_given(
        self,
        gradients: Sequence[tf.Tensor | None],
        variables: Sequence[tf.Variable],
        weight: tf.Tensor,
    ) -> None:
        if self._ranks.size > 1:
            self._drift.before_update(self._compared())
        # Dense, as after a reduction: Keras 3 squares a repeated row's parts one by one.
        dense = [
            g if g is None or self._takes_rows(v) else tf.convert_to_tensor(g)
            for g, v in zip(gradients, variables)
        ]
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in dense]
        not_finite = self._is_not_finite([g for g in values if g is not None])
        self._apply_if_finite(
            not_finite, not_finite, weight, lambda: self.plain.apply(dense, variables, {})
        )

    def apply_summed(self, gradient: tf.Tensor | Packed | SharedGradient) -> bool:
        """Updates at once, for a caller that accumulates by itself. A collective.

        A tensor is in the order of `Layout.join`, and its plain sum over ranks is the mean.
        Returns False if the update is known at once to have been skipped.
        """
        if update := self.shared_update:
            assert not isinstance(gradient, Packed)
            if culprits := update.apply(gradient):
                self.skips.note(not_finite_on(culprits), update.updates)
            return not culprits
        compiled = self.compiled_update
        if self._ranks.size > 1:
            self._drift.before_update(self._compared())
        if isinstance(gradient, Packed):
            summed = self._reduction.of_gradient(gradient.vector)
            self._compiled.from_packed(gradient.unpack)(summed, *gradient.arguments)
        else:
            compiled(self._reduction.of_gradient(gradient))
        return True

    def report_skips(self) -> None:
        """Warns of what the compiled update has skipped, or raises."""

        def note(counts: np.ndarray, updates: np.ndarray) -> list[np.bool_]:
            self.skips.note_counts("the gradient is not finite", int(updates), counts)
            return [np.True_]

        if self.number:
            updates = tf.convert_to_tensor(self.optimizer.iterations)
            call_numpy(note, [self._compiled.skipped.take(), updates], [tf.bool])

    def discard(self) -> None:
        """Forgets the micro-batches since the last update."""
        if self.number:
            self._accumulator.take()

    def state(self) -> list[tf.Variable]:
        """What a snapshot between two updates must hold."""
        return [*optimizer_state(self.optimizer), self.ramp.line]

    def gather_state(self, as_a_copy: bool = False) -> None:
        """A collective. Afterwards, rank 0's optimizer holds all of its state.

        Unless that is `as_a_copy`, the next update shares out what rank 0 then has.
        """
        if self._sharded:
            if not tf.executing_eagerly():
                raise HvdRasaError("Call optimizer.gather_state() outside tf.function.")
            self._ranks.barrier("gathering an optimizer's state")
            self._sharded.gather_state(as_a_copy)

    def expect_same_weights(self) -> None:
        """Has the next update check that ranks start from the same weights."""
        self._drift.restart()

    def end_training(self) -> None:
        """Raises if the last updates were all skipped."""
        self.report_skips()
        self.skips.end_training(int(self.optimizer.iterations))

    def prepare(self, variables: Sequence[tf.Variable]) -> None:
        """Makes its variables. TensorFlow would trace a function twice if they were made in it."""
        if self.number:
            return
        build_optimizer(self.optimizer, variables)
        options = self.options
        self._layout = layout = Layout(self.built_for or variables, self._sends_rows)
        self._accumulator = Accumulator(layout, self.micro_batches, self._ranks.size)
        self._compiled = CompiledUpdate(self.plain, layout, options.jit_compile, self._at_end)
        compression = COMPRESSIONS[options.compression]
        if options.shard_update:
            self._sharded = ShardedKerasAdam(
                self.optimizer, layout, self._ranks, bool(compression), self.skips
            )
        # The ranks of a subgroup may each have made any number of optimizers before.
        self.number = next(_numbers) if self.is_worldwide else 1
        doing = f"summing the gradients of optimizer {self.number}"
        self._reduction = Reduction(self._backend, doing, layout, compression, options.sparse_rows)

    def _sends_rows(self, variable: tf.Variable) -> bool:
        options = self.options
        if options.jit_compile or options.shard_update or options.sparse_rows:
            return False
        is_plain = self.micro_batches == 1 and options.compression == "none"
        return is_plain and may_travel_as_rows(variable, self._backend)

    def _takes_rows(self, variable: tf.Variable) -> bool:
        """Whether the optimizer gets its gradient as rows. Most work on all rows anyway."""
        is_direct = only_adds_rows(self.optimizer) and not self.options.after_reduction
        return is_direct and self._sends_rows(variable)

    def _at_end(self, applied: tf.Tensor) -> None:
        if self.after_update:
            self.after_update(applied)

    def _announce(self, waiting: bool) -> None:
        if self.is_worldwide and self._ranks.size > 1:
            rendezvous().before_reduction(waiting)

    def _update(self, sums: Sums, signals: RankCounts, present: Sequence[bool]) -> RankCounts:
        """`present` marks the variables that are known, while tracing, to have a gradient."""
        reduction, sharded, dtype = self._reduction, self._sharded, self._layout.dtype
        is_compiled = self.options.jit_compile
        gradients = [*(sums.buckets or [sums.gradient]), *(each.values for each in sums.rows)]
        # The compiled and the sharded update make their own checks.
        not_finite = False if is_compiled or sharded else self._is_not_finite(gradients)
        numbers = [
            tf.cast(x, dtype) for x in signals._replace(weight=sums.weight, not_finite=not_finite)
        ]
        parts = [sums.uses, tf.stack(numbers), self._rate.offer(self.optimizer, dtype)]
        parts.append(tf.cast(tf.reshape([tf.size(x.indices) for x in sums.rows], [-1]), dtype))
        metadata = tf.concat(parts, 0)
        # A sum could overflow 16 bits, and rows travel apart. Then the totals go first, and each
        # rank sends its part of the mean.
        divides_first = bool(sharded or not reduction.is_plain)
        if self._ranks.size > 1:
            self._drift.before_update(self._compared())
        if divides_first:
            (metadata,) = reduction.exactly(metadata)
        else:
            buckets = sums.buckets or self._layout.in_buckets(sums.gradient)
            gradient, metadata = reduction.overlapped(buckets, metadata)
            sums = sums._replace(gradient=gradient)
        uses, totals, rates, row_counts = tf.split(metadata, [part.shape[0] for part in parts])
        total = RankCounts(*tf.unstack(totals))
        self.stop_requested.assign(total.stopping > 0)
        self._rate.take(self.optimizer, rates)

        def apply_mean() -> None:
            mean = sums.gradient / total.weight
            if sharded:
                self.ramp.set_rate(self.optimizer)
                sharded.apply(mean, uses, reduction)
                return
            if divides_first:
                mean = reduction.of_gradient(mean)
            used = {place: uses[place] > 0 for place, known in enumerate(present) if not known}
            means = self._layout.split(mean)
            for number, place in enumerate(self._layout.apart):
                mine = sums.rows[number].times(1 / total.weight)
                means[place] = self._of_embedding(place, mine, row_counts[number])
            self.plain.apply(means, self._layout.variables, used)

        if not any(present):
            given = tf.reduce_any(uses > 0) | (total.weight <= 0)
            tf.debugging.Assert(given, ["No rank gave any gradient."])
        if not is_compiled:
            self._apply_if_finite(total.not_finite > 0, not_finite, total.weight, apply_mean)
        elif divides_first:
            mean = reduction.of_gradient(sums.gradient / total.weight)
            self._compiled.from_sums(mean, tf.sign(total.weight), uses)
        else:
            self._compiled.from_sums(sums.gradient, total.weight, uses)
        self._rate.remember(self.optimizer)
        return total

    def _of_embedding(
        self, place: int, mine: Rows, count: tf.Tensor
    ) -> tf.Tensor | tf.IndexedSlices:
        """A collective. The mean gradient of a variable that goes apart."""
        variable = self._layout.variables[place]
        height, dtype = variable.shape[0], tf_variable(variable).dtype
        rows = self._reduction.of_rows(mine, count, height)
        if not self._takes_rows(variable):
            return tf.cast(rows.dense(height), dtype)
        shape = tf.constant(list(variable.shape), tf.int64)
        return tf.IndexedSlices(tf.cast(rows.values, dtype), rows.indices, shape)

    def _is_not_finite(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        if self.plain.scales_loss:
            return tf.constant(False)
        return ~tf.math.is_finite(
            sum((tf.reduce_sum(tf.cast(g, tf.float32)) for g in gradients), 0.0)
        )

    def _apply_if_finite(
        self,
        anywhere: tf.Tensor,
        here: tf.Tensor,
        weight: float | tf.Tensor,
        apply: Callable[[], None],
    ) -> None:
        """`anywhere` and `here` say where the gradient is not finite."""

        def note(is_not_finite: np.ndarray, updates: np.ndarray) -> list[np.bool_]:
            everyones = self._ranks.allgather("skipping an update", bool(is_not_finite))
            self.skips.note(not_finite_on(np.flatnonzero(everyones).tolist()), int(updates))
            return [np.True_]

        def skip() -> None:
            if not inside_xla():
                call_numpy(note, [here, tf.convert_to_tensor(self.optimizer.iterations)], [tf.bool])

        # An ordinary update asks the device only once.
        tf.cond((weight > 0) & ~anywhere, apply, lambda: tf.cond(weight > 0, skip, lambda: None))

    def _compared(self) -> list[tf.Variable]:
        return [*self._layout.variables, self.optimizer.iterations]

    def _flush_once(self, stopping: bool, waited: tf.Tensor, keeps: bool) -> RankCounts:
        self._announce(waiting=True)
        sums = self._accumulator.zeros() if keeps else self._accumulator.take()
        signals = RankCounts(stopping=stopping, waited=waited)
        return self._update(sums, signals, [False] * len(self._layout.variables))

    def _realign(self) -> None:
        """An update made in `flush` ran in another graph, which may have rounded differently."""
        if self._sharded:  # Each weight was computed by only one rank.
            return
        state = [*self._layout.variables, *optimizer_state(self.optimizer)]
        layout = Layout([v for v in state if tf_variable(v).dtype.is_floating])
        mine = [None] * len(layout.variables)
        if self._ranks.rank == 0:
            mine = layout.arrange([tf_variable(v) for v in layout.variables], layout.variables)
        (agreed,) = self._backend.allreduce("aligning weights", layout.join(mine))
        for variable, value in zip(layout.variables, layout.split(agreed)):
            variable.assign(value)


def flush(
    synchronisers: Sequence[Synchroniser], stopping: bool = False, keeps: bool = False
) -> None:
    """Takes part in the others' updates until all ranks are here.

    Micro-batches that wait for an update are applied too, unless it `keeps` them for the next.
    """
    for synchroniser in synchronisers:
        if synchroniser.built_for:
            synchroniser.prepare(synchroniser.built_for)
    ranks = synchronisers[0]._ranks if synchronisers else world()
    if used := [s for s in synchronisers if s.number and s.divides_batches]:
        _join(ranks, used, stopping, keeps)
    elif tf.executing_eagerly():
        ranks.barrier("flushing before any step (call optimizer.build(variables) first)")
    for synchroniser in synchronisers:
        if synchroniser.options.jit_compile and not inside_xla():
            synchroniser.report_skips()


def _join(ranks: Lockstep, used: Sequence[Synchroniser], stopping: bool, keeps: bool) -> None:
    def one_round(going: tf.Tensor, waited: tf.Tensor, anyone_waited: tf.Tensor) -> list[tf.Tensor]:
        totals = [synchroniser._flush_once(stopping, waited, keeps) for synchroniser in used]
        going = tf.reduce_any([total.training > 0 for total in totals])
        return [going, waited | going, totals[0].waited > 0]

    def realign() -> None:
        for synchroniser in used:
            synchroniser._realign()

    start = [tf.constant(True), tf.constant(False), tf.constant(False)]
    *_, anyone_waited = tf.while_loop(lambda going, *_: going, one_round, start)
    if ranks.size > 1:
        for synchroniser in used:
            synchroniser._drift.check(synchroniser._compared())
        tf.cond(anyone_waited, realign, lambda: None)
