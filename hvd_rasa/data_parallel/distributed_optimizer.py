"""Makes a Keras optimizer distributed, in place. Its class stays, so it is saved as a plain one."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import refuse_strategy
from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.compat.graphs import passing_on, unconverted
from hvd_rasa.compat.optimizers import (
    OPTIMIZER_TYPES,
    build_method,
    inner_optimizer,
    keep_loss_scale_live,
    loss_scale_optimizer_types,
    own_gradients,
    plain_apply,
    trained_by,
)
from hvd_rasa.data_parallel.input.shard import Sharding
from hvd_rasa.data_parallel.input.source import compare_orders
from hvd_rasa.data_parallel.options import (
    COMPRESSIONS,
    Average,
    Sum,
    checked_op,
    checked_options,
    ignore_tuning,
)
from hvd_rasa.data_parallel.tape import reduced_gradients, were_reduced
from hvd_rasa.data_parallel.update.chain import Hook
from hvd_rasa.data_parallel.update.sharded import refuse_with_shards, require_shardable
from hvd_rasa.data_parallel.update.synchroniser import (
    ATTRIBUTE,
    Synchroniser,
    flush,
    synchroniser_of,
)
from hvd_rasa.data_parallel.weighting import micro_batch_weight, weighted
from hvd_rasa.errors import HvdRasaError, invalid
from hvd_rasa.util.patching import Patch, attach, detach, install, replaced

_ADDED = ("apply", "apply_gradients", "apply_summed", "flush", "gather_state", "after_reduction")
_ADDED_IN_KERAS_2 = ("compute_gradients", "minimize")


def DistributedOptimizer(
    optimizer: keras.optimizers.Optimizer,
    backward_passes_per_step: int = 1,
    compression: str | None = None,
    *,
    after_reduction: Hook | None = None,
    jit_compile: bool = False,
    sparse_rows: bool = False,
    shard_update: bool = False,
    op: object = Average,
    average_aggregated_gradients: bool | None = None,
    ranks: Lockstep | None = None,
    **tuning: object,
) -> keras.optimizers.Optimizer:
    """Returns `optimizer`, which now applies the mean gradient of all ranks' micro-batches.

    It gains `flush()`, a `weight=` argument to `apply_gradients`, and with `shard_update`,
    `gather_state()`. `ranks` is for this package's adapters, which train on some of the job's.
    """
    ignore_tuning("DistributedOptimizer", tuning)
    options = checked_options(
        backward_passes_per_step,
        compression,
        after_reduction,
        jit_compile,
        sparse_rows,
        shard_update,
    )
    factor = (ranks or world()).size if checked_op(op) == Sum else 1
    averages = average_aggregated_gradients is None or bool(average_aggregated_gradients)
    factor *= 1 if averages else options.backward_passes_per_step
    if factor != 1:
        after_reduction = functools.partial(_multiplied, factor, after_reduction)
        options = options._replace(after_reduction=after_reduction)
    refuse_strategy()
    if isinstance(optimizer, str):
        with contextlib.suppress(ValueError):
            optimizer = keras.optimizers.get(optimizer)
    if not isinstance(optimizer, OPTIMIZER_TYPES):
        raise invalid("optimizer", optimizer, "a Keras optimizer, or the name of one")
    inner = inner_optimizer(optimizer)
    if synchroniser_of(optimizer):
        raise HvdRasaError("This optimizer is distributed already. Make a new one.")
    if getattr(inner, "gradient_accumulation_steps", None):
        raise HvdRasaError("Use backward_passes_per_step in place of gradient_accumulation_steps.")
    if shard_update:
        require_shardable(optimizer)
    (ranks or world()).require_same(
        "making a distributed optimizer",
        op=op,
        average_aggregated_gradients=averages,
        **options.comparable(),
    )

    if ranks is None:
        _watch_loss_scalers()
    synchroniser = Synchroniser(optimizer, options, ranks)
    synchroniser.op, synchroniser.averages = checked_op(op), average_aggregated_gradients
    attach(inner, ATTRIBUTE, synchroniser)
    if after_reduction:  # Snapshots and callbacks' changes follow an optimizer's attributes.
        attach(inner, "after_reduction", after_reduction)
    if shard_update:
        attach(inner, "gather_state", lambda: synchroniser.gather_state())
    _note_variables(inner, synchroniser)
    _route(inner, synchroniser)
    if optimizer is not inner:
        _route(optimizer, synchroniser)
    return optimizer


def _multiplied(
    factor: int, hook: Hook | None, means: list[tf.Tensor], variables: list[tf.Variable]
) -> Sequence[tf.Tensor]:
    """Turns the mean over ranks or over micro-batches into their sum."""
    sums = [mean * factor for mean in means]
    return hook(sums, variables) if hook else sums


def undistribute(optimizer: keras.optimizers.Optimizer) -> None:
    """Makes `optimizer` plain again, if it is not. It keeps its slots and its count of updates."""
    if synchroniser := synchroniser_of(optimizer):
        inner = inner_optimizer(optimizer)
        for routed in (inner, synchroniser.optimizer):
            for name in vars(routed).keys() & {*_ADDED, *_ADDED_IN_KERAS_2, ATTRIBUTE}:
                detach(routed, name)
        detach(inner, build_method(inner))


def _note_variables(optimizer: keras.optimizers.Optimizer, synchroniser: Synchroniser) -> None:
    """All that the optimizer is built for are reduced, since ranks may each use a part of them."""
    synchroniser.built_for = trained_by(optimizer)
    method = build_method(optimizer)
    build = getattr(optimizer, method)

    def build_and_note(var_list: Sequence[tf.Variable]) -> None:
        if not (synchroniser.built_for or synchroniser.updating):
            synchroniser.built_for = list(var_list)
        if not synchroniser.options.shard_update:  # Or else every rank would hold all moments.
            build(var_list)

    attach(optimizer, method, build_and_note)


def _route(optimizer: keras.optimizers.Optimizer, synchroniser: Synchroniser) -> None:
    """Sends `optimizer`'s gradients to the synchroniser, which will give it their mean."""
    synchroniser.optimizer = optimizer
    keep_loss_scale_live(optimizer)
    apply_plainly = plain_apply(optimizer)

    @unconverted
    def apply(
        grads: Sequence[tf.Tensor | None],
        trainable_variables: Sequence[tf.Variable] | None = None,
        *,
        weight: float | tf.Tensor | None = None,
    ) -> None:
        variables = synchroniser.built_for if trainable_variables is None else trainable_variables
        grads, variables = list(grads), list(variables)
        if len(grads) != len(variables) or not variables:
            raise HvdRasaError(
                f"The optimizer got {len(grads)} gradients for {len(variables)} variables. "
                "Pass every variable, with None where it has no gradient."
            )
        if synchroniser.updating:  # A LossScaleOptimizer is calling the optimizer within it.
            apply_plainly(grads, variables)
            return
        if were_reduced(variables) and synchroniser.op == Sum and not synchroniser.gets_whole_batch:
            # As in Horovod, they are not added up a second time.
            grads = [g if g is None else tf.scalar_mul(1 / synchroniser.replicas, g) for g in grads]
        with contextlib.nullcontext() if weight is None else weighted(weight):
            _require_one_meaning(synchroniser)
            synchroniser.add_micro_batch(grads, variables)

    @unconverted
    def apply_gradients(
        grads_and_vars: Iterable[tuple[tf.Tensor | None, tf.Variable]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
        *,
        weight: float | tf.Tensor | None = None,
    ) -> tf.Variable | tf.Operation:
        """The middle arguments are Keras 2's, and concern only tf.distribute."""
        pairs = list(grads_and_vars)
        apply([pair[0] for pair in pairs], [pair[1] for pair in pairs], weight=weight)
        return tf.no_op() if synchroniser.updating else optimizer.iterations

    # Snapshots know an optimizer by its attributes, and so hold these functions' names.
    attach(optimizer, "apply", apply)
    attach(optimizer, "apply_summed", lambda gradient: synchroniser.apply_summed(gradient))
    attach(optimizer, "apply_gradients", apply_gradients)
    attach(optimizer, "flush", unconverted(lambda: _end_epoch(synchroniser)))
    if synchroniser.is_worldwide and not KERAS_3:
        _reduce_in_compute_gradients(optimizer, synchroniser)


def _end_epoch(synchroniser: Synchroniser) -> None:
    flush([synchroniser])
    if Sharding.latest and synchroniser.is_worldwide and tf.executing_eagerly():
        compare_orders()


def _require_one_meaning(synchroniser: Synchroniser) -> None:
    """A script that uses `shard` or gives a weight is not Horovod's, and wants the mean."""
    is_ours = Sharding.latest or micro_batch_weight().depth
    if synchroniser.micro_batches > 1 and synchroniser.averages is None and not is_ours:
        raise HvdRasaError(
            f"backward_passes_per_step={synchroniser.micro_batches} adds up the gradients in "
            "Horovod, and averages them here. Give DistributedOptimizer "
            "average_aggregated_gradients=False for Horovod's sum, or True for the mean."
        )


def _reduce_in_compute_gradients(
    optimizer: keras.optimizers.Optimizer, synchroniser: Synchroniser
) -> None:
    """That is where Horovod reduces, so a script may clip what it returns."""
    options = synchroniser.options

    @contextlib.contextmanager
    def unreduced() -> Iterator[None]:
        """A LossScaleOptimizer asks the optimizer within it."""
        inner, own = inner_optimizer(optimizer), own_gradients
        with replaced(inner, "compute_gradients", own(inner)), replaced(
            optimizer, "compute_gradients", own(optimizer)
        ):
            yield

    @passing_on
    def compute_gradients(
        loss: object, var_list: object, tape: tf.GradientTape | None = None
    ) -> list[tuple[object, ...]]:
        with unreduced():
            pairs = optimizer.compute_gradients(loss, var_list, tape=tape)
        if synchroniser.gets_whole_batch:
            return pairs
        if synchroniser.micro_batches > 1:
            raise HvdRasaError(
                "With backward_passes_per_step above 1, compute_gradients has only a part of the "
                "gradient. Call optimizer.minimize, and give DistributedOptimizer "
                "after_reduction= for what you do to the gradients."
            )
        gradients, variables = zip(*pairs)
        narrow = COMPRESSIONS[options.compression]
        return list(
            zip(reduced_gradients(gradients, variables, synchroniser.op, narrow), variables)
        )

    @passing_on
    def minimize(*arguments: object, **keywords: object) -> object:
        """Nothing sees these gradients, so the update alone reduces them."""
        with unreduced():
            return type(optimizer).minimize(optimizer, *arguments, **keywords)

    attach(optimizer, "compute_gradients", compute_gradients)
    attach(optimizer, "minimize", minimize)


def _scale_loss_outside(
    stock: Callable[..., tf.Tensor],
    scaler: keras.optimizers.Optimizer,
    *arguments: object,
    **options: object,
) -> None:
    """A LossScaleOptimizer must see the reduced gradient, or one rank would skip a step alone."""
    stock(scaler, *arguments, **options)
    if synchroniser := synchroniser_of(scaler):
        if synchroniser.options.shard_update:
            raise refuse_with_shards("a LossScaleOptimizer")
        _route(scaler, synchroniser)


@functools.lru_cache(maxsize=None)
def _watch_loss_scalers() -> None:
    kinds = loss_scale_optimizer_types()
    install(Patch(kind, "__init__", _scale_loss_outside) for kind in kinds)
