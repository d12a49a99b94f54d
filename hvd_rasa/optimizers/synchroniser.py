"""Adds up weighted passes, sums them over ranks, and gives the mean to a Keras optimizer.

With the gradients goes a tally: for each variable, how many passes had a gradient for it, and then
the five numbers of `Tally`. A rank that has run out of batches goes on adding zeros until the tally
shows that all have.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa import keras_compat
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_compat import tf_variable
from hvd_rasa.optimizers.layout import Layout
from hvd_rasa.optimizers.update import RateRamp, apply_update
from hvd_rasa.replicas.collectives import (
    collectives,
    inside_xla,
    on_host,
    refuse_strategy,
    refuse_xla,
)
from hvd_rasa.replicas.state import first_difference
from hvd_rasa.replicas.weighting import pass_weight
from hvd_rasa.skips import Skips, not_finite_on

ATTRIBUTE = "_hvd_rasa"
_numbers = itertools.count(1)


class Tally(NamedTuple):
    weight: Any = 0
    training: Any = 0  # Ranks that have not reached `flush`.
    stopping: Any = 0  # Ranks that want training to end.
    waited: Any = 0  # Ranks that made an update in `flush` while another was still training.
    broken: Any = 0  # Ranks whose gradient is not finite.


def synchroniser_of(optimizer: Any) -> Synchroniser | None:
    if not isinstance(optimizer, keras_compat.OPTIMIZER_TYPES):
        return None
    return vars(keras_compat.inner_optimizer(optimizer)).get(ATTRIBUTE)


def synchronisers_of(model: Any) -> list[Synchroniser]:
    """Those of the model's optimizer, and of any others that it holds, in order of first use."""
    members = [getattr(model, "optimizer", None)]
    for member in vars(model).values():
        if isinstance(member, dict):
            member = list(member.values())
        members += member if isinstance(member, (list, tuple)) else [member]
    found = dict.fromkeys(filter(None, map(synchroniser_of, members)))
    return sorted(found, key=lambda synchroniser: synchroniser.number)


class Synchroniser:
    def __init__(self, optimizer: Any, passes: int, compression: tf.DType | None) -> None:
        self.optimizer = optimizer
        self.passes = passes
        self.ramp = RateRamp()
        self.number = 0  # Tells optimizers apart in collectives. 0 until first used.
        self.built_for: list[Any] = []
        self.updating = False  # True while the plain optimizer is at work.
        self.adjust: Callable[[Sequence[Any]], list[Any]] = list  # Acts on the mean gradient.
        self._ranks = world()
        self.replicas = self._ranks.size
        self._skips = Skips(self._ranks.rank == 0)
        self._compression = compression if self._ranks.size > 1 else None
        with tf.init_scope():
            self.stop_requested = tf.Variable(False, trainable=False)
            self._compared = tf.Variable(False, trainable=False)
            self._passes_done = tf.Variable(0, dtype=tf.int64, trainable=False)

    def add_pass(
        self, gradients: Sequence[Any], variables: Sequence[Any], is_last: Any = False
    ) -> None:
        """`is_last` closes the group early. It must be the same on all ranks."""
        refuse_strategy()
        if self._ranks.size > 1:
            refuse_xla()
        self._prepare(variables)
        weight = pass_weight().for_optimizer()
        if self._ranks.size == self.passes == 1:
            # Dense, as on several ranks: Keras 3 squares a repeated row's parts one by one.
            dense = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
            broken = self._is_broken([g for g in dense if g is not None])
            self._apply_unless(broken, broken, weight, lambda: self._apply(dense, variables, {}))
            return

        arranged = self._layout.arrange(gradients, variables)
        present = [gradient is not None for gradient in arranged]
        weight = tf.cast(weight, self._layout.dtype)
        # An empty batch may well give NaN, and must count for nothing.
        part = tf.math.multiply_no_nan(self._layout.join(arranged), weight)
        tally = self._tally(present, Tally(weight))
        signals = self._tally([], Tally(training=1))
        if self.passes == 1:
            self._update(part, tally + signals, present)
            return

        def close_group() -> None:
            self._update(*self._take_pending(signals), present)

        self._pending.assign_add(part, read_value=False)
        self._pending_tally.assign_add(tally, read_value=False)
        is_full = self._passes_done.assign_add(1) >= self.passes
        tf.cond(is_full | is_last, close_group, lambda: None)

    def discard(self) -> None:
        """Forgets the passes since the last update."""
        if self.number:
            self._take_pending(tf.zeros((), self._layout.dtype))

    def state(self) -> list[Any]:
        """What a snapshot between two updates must hold."""
        return [*keras_compat.optimizer_state(self.optimizer), self.ramp.line]

    def expect_same_weights(self) -> None:
        """Has the next update check that ranks start from the same weights."""
        self._compared.assign(False)

    def _prepare(self, variables: Sequence[Any]) -> None:
        if self.number:
            return
        keras_compat.build_optimizer(self.optimizer, variables)
        self._layout = Layout(self.built_for or variables)
        self.number = next(_numbers)
        if self.passes > 1:
            with tf.init_scope():
                gradients, tally = self._nothing()
                self._pending = tf.Variable(gradients, trainable=False)
                self._pending_tally = tf.Variable(tally, trainable=False)

    def _tally(self, present: Sequence[bool], tally: Tally) -> tf.Tensor:
        dtype = self._layout.dtype
        flags = tf.constant(
            np.array(present or [False] * len(self._layout.variables), float), dtype
        )
        return tf.concat([flags, tf.stack([tf.cast(number, dtype) for number in tally])], 0)

    def _nothing(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.zeros([self._layout.length], self._layout.dtype), self._tally([], Tally())

    def _take_pending(self, signals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        gradients, tally = zeros = self._nothing()
        if self.passes > 1:
            gradients, tally = self._pending.read_value(), self._pending_tally.read_value()
            self._pending.assign(zeros[0])
            self._pending_tally.assign(zeros[1])
            self._passes_done.assign(0)
        return gradients, tally + signals

    def _update(self, gradients: tf.Tensor, tally: tf.Tensor, present: Sequence[bool]) -> Tally:
        """`present` marks the variables that are known, while tracing, to have a gradient."""
        doing = f"summing the gradients of optimizer {self.number}"
        broken = self._is_broken([gradients])
        tally += self._tally([], Tally(broken=broken))
        if self._ranks.size > 1:
            tf.cond(self._compared, lambda: None, self._compare_at_start)
            if self._compression:
                (tally,) = collectives().sum(doing, tally)
            else:
                gradients, tally = collectives().sum(doing, gradients, tally)
        uses, rest = tf.split(tally, [len(present), len(Tally._fields)])
        total = Tally(*tf.unstack(rest))
        self.stop_requested.assign(total.stopping > 0)

        def apply_mean() -> None:
            mean = gradients / total.weight
            if self._compression:  # After the division, since a sum could overflow 16 bits.
                mean = collectives().sum_compressed(doing, mean, self._compression)
            if not any(present):
                tf.debugging.Assert(tf.reduce_any(uses > 0), ["No rank gave any gradient."])
            used = {place: uses[place] > 0 for place, known in enumerate(present) if not known}
            self._apply(self._layout.split(mean), self._layout.variables, used)

        self._apply_unless(total.broken > 0, broken, total.weight, apply_mean)
        return total

    def _is_broken(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        if keras_compat.inner_optimizer(self.optimizer) is not self.optimizer:
            return tf.constant(False)  # An overflow is the loss scaler's business.
        return ~tf.math.is_finite(
            sum((tf.reduce_sum(tf.cast(g, tf.float32)) for g in gradients), 0.0)
        )

    def _apply_unless(self, anywhere: Any, here: Any, weight: Any, apply: Any) -> None:
        """`anywhere` and `here` say where the gradient is not finite."""

        def note(is_broken: np.ndarray, updates: np.ndarray) -> list[Any]:
            everyones = self._ranks.allgather("skipping an update", bool(is_broken))
            self._skips.note(not_finite_on(np.flatnonzero(everyones).tolist()), int(updates))
            return [np.True_]

        def skip() -> None:
            if not inside_xla():
                on_host(note, [here, tf.convert_to_tensor(self.optimizer.iterations)], [tf.bool])

        tf.cond((weight > 0) & ~anywhere, apply, lambda: None)
        tf.cond((weight > 0) & anywhere, skip, lambda: None)

    def _apply(self, gradients: Sequence[Any], variables: Sequence[Any], used: Any) -> None:
        self.ramp.set_rate(self.optimizer)
        self.updating = True
        try:
            apply_update(self.optimizer, self.adjust(gradients), variables, used)
        finally:
            self.updating = False

    def _compare_at_start(self) -> None:
        self._compare(
            "Ranks start from different weights: {}. Call hvd_rasa.broadcast(model, optimizer) "
            "after the model is built and before the first step."
        )
        self._compared.assign(True)

    def _compare(self, complaint: str) -> None:
        variables = [*self._layout.variables, self.optimizer.iterations]

        def compare(*values: np.ndarray) -> list[Any]:
            if difference := first_difference(self._ranks, variables, values):
                raise HvdRasaError(complaint.format(difference))
            return [np.True_]

        on_host(compare, [tf_variable(v).read_value() for v in variables], [tf.bool])

    def _flush_once(self, stopping: bool, waited: Any) -> Tally:
        signals = self._tally([], Tally(stopping=stopping, waited=waited))
        return self._update(*self._take_pending(signals), [False] * len(self._layout.variables))

    def _realign(self) -> None:
        """An update made in `flush` ran in another graph, which may have rounded differently."""
        self._compare("Ranks have drifted apart: {}. Change weights and rates on all ranks alike.")
        state = [*self._layout.variables, *keras_compat.optimizer_state(self.optimizer)]
        layout = Layout([v for v in state if tf_variable(v).dtype.is_floating])
        mine = [None] * len(layout.variables)
        if self._ranks.rank == 0:
            mine = layout.arrange([tf_variable(v) for v in layout.variables], layout.variables)
        (agreed,) = collectives().sum("aligning weights", layout.join(mine))
        for variable, value in zip(layout.variables, layout.split(agreed)):
            variable.assign(value)


def flush(synchronisers: Sequence[Synchroniser], stopping: bool = False) -> None:
    """Applies incomplete groups, and takes part in the others' updates until all ranks are here."""
    for synchroniser in synchronisers:
        if synchroniser.built_for:
            synchroniser._prepare(synchroniser.built_for)
    used = [s for s in synchronisers if s.number and (s.passes > 1 or world().size > 1)]
    if not used:
        if tf.executing_eagerly():
            world().meet("flushing before any step (call optimizer.build(variables) first)")
        return

    def one_round(going: Any, waited: Any, anyone_waited: Any) -> list[Any]:
        totals = [synchroniser._flush_once(stopping, waited) for synchroniser in used]
        going = tf.reduce_any([total.training > 0 for total in totals])
        return [going, waited | going, totals[0].waited > 0]

    def realign() -> None:
        for synchroniser in used:
            synchroniser._realign()

    start = [tf.constant(True), tf.constant(False), tf.constant(False)]
    *_, anyone_waited = tf.while_loop(lambda going, *_: going, one_round, start)
    if world().size > 1:
        tf.cond(anyone_waited, realign, lambda: None)
