"""Joins the links of the update chain for one Keras optimizer, and keeps the ranks in step.

With the gradients go the numbers of `RankCounts`, and any new learning rate. A rank that has run
out of batches goes on adding zeros until those show that all have, as with Horovod's `join`.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import backend_for, world_backend
from hvd_rasa.cluster.collectives.graph_calls import refuse_strategy, refuse_xla
from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.devices.allocator import keep_huge_blocks
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import inside_xla
from hvd_rasa.compat.layers import stop_copying_on_read, tf_variable
from hvd_rasa.compat.optimizers import (
    OPTIMIZER_TYPES,
    build_optimizer,
    inner_optimizer,
    is_plain_sgd,
    optimizer_state,
    rate_variable,
    scales_loss,
)
from hvd_rasa.data_parallel.agreement.comparison import DriftGuard
from hvd_rasa.data_parallel.agreement.rendezvous import rendezvous
from hvd_rasa.data_parallel.options import COMPRESSIONS, Options
from hvd_rasa.data_parallel.update.chain import (
    Gradient,
    IfFinite,
    RateRamp,
    Reduced,
    apply_update,
    hooked,
    is_not_finite,
)
from hvd_rasa.data_parallel.update.compiled import Compiled, Packed
from hvd_rasa.data_parallel.update.layout import BUCKET, Layout, may_travel_as_rows
from hvd_rasa.data_parallel.update.reduction import Accumulator, Allreduce, Sums
from hvd_rasa.data_parallel.update.sharded import ShardedAdam, refuse_with_shards
from hvd_rasa.data_parallel.weighting import micro_batch_weight
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.patching import replaced

ATTRIBUTE = "_hvd_rasa"
_DRIFT_REMEDY = (
    "Call hvd_rasa.broadcast(model, optimizer) once the model is built, and after any change to "
    "its weights that is not made by a callback."
)
_numbers = itertools.count(1)


class RankCounts(NamedTuple):
    training: float | tf.Tensor = 0  # Ranks that have not reached `flush`.
    stopping: float | tf.Tensor = 0  # Ranks that want training to end.
    waited: tf.Tensor = 0  # Ranks that made an update in `flush` while another was still training.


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
        self.optimizer, self.options = optimizer, options
        self.micro_batches, self.ramp = options.backward_passes_per_step, RateRamp()
        self.updating = False  # Whether the hook or the plain optimizer is at work.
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
        self.is_worldwide, self._ranks = ranks is None, ranks or world()
        self._backend = world_backend() if ranks is None else backend_for(ranks)
        self.replicas = self._ranks.size
        self.guard = IfFinite(self._apply, lambda: self.optimizer.iterations, self._ranks.rank == 0)
        self._sharded: ShardedAdam | None = None
        self._own_reduce: Callable[[Any], Reduced] | None = None
        self._drift, self._rate = DriftGuard(self._ranks, _DRIFT_REMEDY), SharedRate(self._ranks)
        with tf.init_scope():
            self.stop_requested = tf.Variable(False, trainable=False)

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
            self._apply_as_given(Gradient(gradients, variables), weight)
            return
        sums = Sums.of(self._layout.arrange(gradients, variables), weight, self._layout)

        def update(total: Sums) -> None:
            self._update(total._replace(certain=sums.certain), RankCounts(training=1))

        if is_whole or self.micro_batches == 1:
            update(sums)
        else:
            is_due = self._accumulator.add(sums, is_last | self.gets_last)
            tf.cond(is_due, lambda: update(self._accumulator.take()), lambda: None)

    def _update(self, sums: Sums, signals: RankCounts) -> RankCounts:
        """The chain after the accumulation: it reduces, and the guard goes on to `_apply`."""
        if self.is_worldwide and self._ranks.size > 1:
            rendezvous().before_reduction(waiting=not signals.training)
        self._check_drift()
        dtype, is_compiled = self._layout.dtype, self.options.jit_compile
        numbers = tf.stack([tf.cast(x, dtype) for x in signals])
        checks = self._checks() and not is_compiled
        offer = self._rate.offer(self.optimizer, dtype)
        reduced, (totals, offers) = self._allreduce(sums, checks, numbers, offer)
        total = RankCounts(*tf.unstack(totals))
        self.stop_requested.assign(total.stopping > 0)
        self._rate.take(self.optimizer, offers)
        if not sums.certain:
            given = tf.reduce_any(reduced.gradient.uses > 0) | (reduced.weight <= 0)
            tf.debugging.Assert(given, ["No rank gave any gradient."])
        if is_compiled:
            self._compiled.of_sums(*reduced.gradient[:3])
        else:
            self.guard(reduced)
        self._rate.remember(self.optimizer)
        return total

    def _apply_as_given(self, gradient: Gradient, weight: tf.Tensor) -> None:
        """For a gradient that is the whole batch's already."""
        self._check_drift()
        given = [x for x in gradient.values if x is not None]
        values = [x.values if isinstance(x, tf.IndexedSlices) else x for x in given]
        not_finite = self._checks() and is_not_finite(list(map(tf.convert_to_tensor, values)))
        self.guard(Reduced(gradient, tf.fill([self._ranks.size], not_finite), weight))

    def _apply(self, given: Sums | Gradient) -> None:
        """The chain after the guard: the warm-up's rate, the hook, and the optimizer."""
        optimizer, hook = self.optimizer, self.options.after_reduction
        if isinstance(given, Sums):
            gradient = given.mean(self._layout)
        else:  # Keras needs all of them in the graph of the guard's branch.
            copies = [x if x is None else tf.identity(x) for x in given.values]
            gradient = given._replace(values=copies)
        # Keras 3 would square a repeated row's parts one by one.
        dense = [
            x if x is None or self._takes_rows(variable) else tf.convert_to_tensor(x)
            for x, variable in zip(gradient.values, gradient.variables)
        ]
        gradient = gradient._replace(values=dense)
        self.ramp.set_rate(optimizer)
        with replaced(self, "updating", True):
            if hook:
                gradient = hooked(hook, optimizer, gradient)
            if self._sharded:
                self._sharded(gradient)
            else:
                apply_update(optimizer, gradient)
        for place in () if inside_xla() else self._layout.apart:
            stop_copying_on_read(self._layout.variables[place])

    def apply_summed(self, gradient: Any) -> None:
        """Updates at once, for a caller that accumulates by itself. A collective.

        After `use_links`, it takes what the caller's own `reduce` does. Otherwise it takes a
        `Packed` or a tensor in the order of `Layout.join`, whose plain sum over ranks is the mean.
        """
        if self._own_reduce:
            self.guard(self._own_reduce(gradient))
            return
        compiled = self.compiled_update
        self._check_drift()
        if isinstance(gradient, Packed):
            summed = self._allreduce.of_vector(gradient.vector)
            self._compiled.of_packed(gradient.unpack)(summed, *gradient.arguments)
        else:
            compiled(self._allreduce.of_vector(gradient))

    def use_links(
        self,
        reduce: Callable[[Any], Reduced],
        apply: Callable[[Any], None],
        updates: Callable[[], int],
    ) -> None:
        """For an engine whose weights are in no variables. `apply_summed` then runs these."""
        self._own_reduce, self.guard = reduce, IfFinite(apply, updates, self.guard.shown)

    @functools.cached_property
    def compiled_update(self) -> tf.types.experimental.GenericFunction:
        """What `apply_summed` calls with the sum over ranks."""
        if self.options.shard_update:
            raise refuse_with_shards("a compiled update")
        if not self.built_for:
            raise HvdRasaError("Call optimizer.build(variables) first.")
        self.prepare(self.built_for)
        return self._compiled.of_mean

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

    def prepare(self, variables: Sequence[tf.Variable]) -> None:
        """Makes its variables. TensorFlow would trace a function twice if they were made in it."""
        if self.number:
            return
        build_optimizer(self.optimizer, variables)
        options = self.options
        self._layout = layout = Layout(self.built_for or variables, self._sends_rows)
        weights = sum(math.prod(variable.shape) for variable in layout.variables)
        if weights >= BUCKET and current_job().device.gpu is None:
            keep_huge_blocks()  # Or else each step would page-fault whole buckets or tables in.
        self._accumulator = Accumulator(layout, self.micro_batches, self._ranks.size)
        self._compiled = Compiled(self.guard, layout, self._checks, options.jit_compile)
        if options.shard_update:
            self._sharded = ShardedAdam(self.optimizer, layout, self._backend)
        # The ranks of a subgroup may each have made any number of optimizers before.
        self.number = next(_numbers) if self.is_worldwide else 1
        doing = f"summing the gradients of optimizer {self.number}"
        compression = COMPRESSIONS[options.compression]
        self._allreduce = Allreduce(self._backend, doing, layout, compression, options.sparse_rows)

    def _sends_rows(self, variable: tf.Variable) -> bool:
        options = self.options
        if options.jit_compile or options.shard_update or options.sparse_rows:
            return False
        is_plain = self.micro_batches == 1 and options.compression == "none"
        return is_plain and may_travel_as_rows(variable, self._backend)

    def _takes_rows(self, variable: tf.Variable) -> bool:
        """Whether the optimizer gets rows. Only for plain SGD are repeated ones their sum."""
        is_plain = is_plain_sgd(self.optimizer) and not self.options.after_reduction
        return is_plain and self._sends_rows(variable)

    def _checks(self) -> bool:
        """With a loss scale, a gradient that is not finite is the scaler's business."""
        return not scales_loss(self.optimizer)

    def _check_drift(self) -> None:
        if self._ranks.size > 1:
            self._drift.before_update(self._compared())

    def _compared(self) -> list[tf.Variable]:
        return [*self._layout.variables, self.optimizer.iterations]

    def _flush_once(self, stopping: bool, waited: tf.Tensor, keeps: bool) -> RankCounts:
        sums = Sums.zeros(self._layout) if keeps else self._accumulator.take()
        return self._update(sums, RankCounts(stopping=stopping, waited=waited))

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
        if tf.executing_eagerly() or (synchroniser.options.jit_compile and not inside_xla()):
            synchroniser.guard.report()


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


class SharedRate:
    """A learning rate that is set on one rank travels with the next gradient, and holds on all."""

    def __init__(self, ranks: Lockstep) -> None:
        self._rank, self._size = ranks.rank, ranks.size
        with tf.init_scope():
            self._last = tf.Variable(-1, dtype=tf.float64, trainable=False)

    def offer(self, optimizer: keras.optimizers.Optimizer, dtype: tf.DType) -> tf.Tensor:
        """A vector to sum over ranks. This rank's place has its new rate, or else -1."""
        rate = self._variable(optimizer)
        if rate is None:
            return tf.zeros([0], dtype)
        is_new = tf.cast(rate, tf.float64) != self._last
        return tf.one_hot(self._rank, self._size, dtype=dtype) * tf.where(
            is_new, tf.cast(rate, dtype), -1
        )

    def take(self, optimizer: keras.optimizers.Optimizer, offers: tf.Tensor) -> None:
        """Where several ranks have a new rate, that of the lowest-numbered rank holds."""
        if (rate := self._variable(optimizer)) is not None:
            first = tf.gather(offers, tf.argmax(tf.cast(offers >= 0, tf.float32)))
            rate.assign(tf.where(first >= 0, tf.cast(first, rate.dtype), rate))

    def remember(self, optimizer: keras.optimizers.Optimizer) -> None:
        if (rate := self._variable(optimizer)) is not None:
            self._last.assign(tf.cast(rate, tf.float64))

    def _variable(self, optimizer: keras.optimizers.Optimizer) -> tf.Variable | None:
        rate = rate_variable(optimizer) if self._size > 1 else None
        return None if rate is None else tf_variable(rate)
