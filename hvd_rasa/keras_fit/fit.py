"""What `model.fit` gains from a distributed optimizer, with no callback given."""

from __future__ import annotations

import contextlib
import inspect
from typing import Callable, Mapping, Sequence

import tensorflow as tf

from hvd_rasa.callbacks import ExactMetrics, MetricAverageCallback, Progress, Snapshots
from hvd_rasa.callbacks.writers import without_writers
from hvd_rasa.cluster.collectives.graph_calls import refuse_strategy
from hvd_rasa.cluster.ranks import rank, size, world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import Callback, Logs, loss_weights_of
from hvd_rasa.compat.layers import declared_inputs, layers_of, settings_of, weights_of
from hvd_rasa.compat.optimizers import OPTIMIZER_TYPES, inner_optimizer
from hvd_rasa.data_parallel.agreement.broadcasting import broadcast
from hvd_rasa.data_parallel.agreement.comparison import first_difference
from hvd_rasa.data_parallel.batch_norm import synchronise_batch_norm
from hvd_rasa.data_parallel.distributed_optimizer import DistributedOptimizer
from hvd_rasa.data_parallel.input.shard import Sharding, epoch_sharding_of, sharding_of
from hvd_rasa.data_parallel.input.shares import division_of, in_shares
from hvd_rasa.data_parallel.update.sharded import refuse_with_shards
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.data_parallel.user_code import describe_code
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_fit.together import KeepTogether
from hvd_rasa.keras_fit.train_step import step_wrapper
from hvd_rasa.snapshots.callback_state import callback_digests
from hvd_rasa.snapshots.keras_model import connections, describe_data, starting_weights
from hvd_rasa.snapshots.store import Identity, digest
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import attach, replaced


def distributed_fit(
    fit: Callable[..., keras.callbacks.History],
    model: keras.Model,
    *arguments: object,
    **options: object,
) -> keras.callbacks.History:
    call = inspect.signature(fit).bind(model, *arguments, **options)
    given = callbacks_in(call)
    sharding = sharding_of(call.arguments.get("x"))
    if sharding:
        _refuse_batches_of_batches(model, call.arguments["x"])
        if synchronisers_of(model):
            require_same_passes(model, sharding)
        elif size() > 1 or sharding.micro_batches > 1:
            is_distributed = _distribute_optimizer(model, sharding)
            if size() > 1 and not is_distributed:
                call.arguments["callbacks"] = [*without_writers(given), _RequireOneModel()]
    regroup(call, "validation_data", "validation_steps")
    if not (synchronisers := synchronisers_of(model)):
        return fit(*call.args, **call.kwargs)
    with model.distribute_strategy.scope() if _has_strategy(model) else contextlib.nullcontext():
        refuse_strategy()
    as_given, step = dict(call.arguments), step_wrapper(model)
    regroup(call, "x", "steps_per_epoch")
    division = division_of(call.arguments.get("x"))

    given = without_writers(given, backups_too=True)
    progress = [callback for callback in given if isinstance(callback, Progress)]
    if rank() > 0 or progress:
        call.arguments["verbose"] = 0
    for callback in progress:
        attach(callback, "examples", step.examples)

    snapshots = [callback for callback in given if isinstance(callback, Snapshots)][:1]
    if snapshots and any(each.options.shard_update for each in synchronisers):
        raise refuse_with_shards("Snapshots")
    others = [callback for callback in given if not isinstance(callback, (ExactMetrics, Snapshots))]
    together = KeepTogether(
        model,
        others,
        _broadcast_when_built(model),
        epoch_sharding_of(as_given.get("x")),
        call.arguments.get("initial_epoch", 0) if snapshots else None,
        _validation_of(call.arguments),
    )
    # Keras would add its own, but after the callback that saves and restores it.
    has_history = any(isinstance(callback, keras.callbacks.History) for callback in others)
    history = [] if has_history else [keras.callbacks.History()]
    # Horovod's callback asks for the plain mean of the ranks' logs.
    is_averaged = not division and any(isinstance(x, MetricAverageCallback) for x in others)
    # Epochs are closed and their metrics made exact before any other callback looks at them.
    call.arguments["callbacks"] = [
        together.first,
        *([] if is_averaged else [ExactMetrics()]),
        *others,
        together,
        *history,
        *snapshots,
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(together.release)
        stack.enter_context(step.given(division))
        for synchroniser in synchronisers if division else ():
            synchroniser.discard()  # What an earlier fit has left is of no batch of this one.
            stack.enter_context(replaced(synchroniser, "batches_per_update", 1))
        for callback in snapshots:
            resuming = callback.around_fit(
                model,
                step,
                lambda: identity_of(model, as_given, others),
                [as_given.get(name) for name in ("x", "y", "sample_weight", "validation_data")],
                [*others, *history],
            )
            if (epoch := stack.enter_context(resuming)) is not None:
                call.arguments["initial_epoch"] = epoch
        return fit(*call.args, **call.kwargs)


def callbacks_in(call: inspect.BoundArguments) -> list[keras.callbacks.Callback]:
    given = call.arguments.get("callbacks") or []
    return tf.nest.flatten(getattr(given, "callbacks", given))


def regroup(call: inspect.BoundArguments, data: str, steps: str) -> None:
    """A collective, if the argument that is named `data` is from `shard`."""
    if sharding_of(call.arguments.get(data)):
        regrouped = in_shares(call.arguments[data], call.arguments.get(steps))
        call.arguments[data], call.arguments[steps] = regrouped


def _distribute_optimizer(model: keras.Model, sharding: Sharding) -> bool:
    """After `load_model` or another `compile`, each micro-batch would make an update of its own.

    Returns False if the user's own step or optimizer may be reducing the gradients already.
    """
    optimizer = getattr(model, "optimizer", None)
    has_own_step = type(model).train_step is not keras.Model.train_step
    if has_own_step or not isinstance(optimizer, OPTIMIZER_TYPES):
        return False
    kind = type(inner_optimizer(optimizer))
    if not all(base.__module__.startswith(("keras.", "hvd_rasa.")) for base in kind.__mro__[:2]):
        return False
    if hasattr(kind, "register_local_var"):  # Horovod's wrapper takes the name of Keras's class.
        return False
    DistributedOptimizer(optimizer, sharding.micro_batches)
    model.train_function = None
    if rank() == 0:
        logger.info("the input is sharded, so the optimizer is now a hvd_rasa.DistributedOptimizer")
    return True


def require_same_passes(model: keras.Model, sharding: Sharding) -> None:
    for synchroniser in synchronisers_of(model):
        if synchroniser.micro_batches != sharding.micro_batches:
            raise HvdRasaError(
                f"backward_passes_per_step is {sharding.micro_batches} in shard() and "
                f"{synchroniser.micro_batches} in DistributedOptimizer, so an update would not "
                "cover global_batch_size examples. Give both the same."
            )


class _RequireOneModel(Callback):
    """For sharded input with no distributed optimizer, after the first batch and each epoch."""

    def on_train_begin(self, logs: Logs = None) -> None:
        self._is_checked = False

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self._is_checked:
            self._is_checked = True
            self.on_epoch_end(0)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        variables = self.model.trainable_variables
        if difference := first_difference(world(), variables):
            raise HvdRasaError(
                f"Each rank is training alone on its share: {difference}. Wrap the optimizer in "
                "hvd_rasa.DistributedOptimizer, also after load_model or another compile."
            )


def _refuse_batches_of_batches(model: keras.Model, data: tf.data.Dataset) -> None:
    """A generator may yield whole batches, and Keras 2 would only warn of the extra axis."""
    spec = data.element_spec
    given = tf.nest.flatten(spec[0] if isinstance(spec, tuple) else spec)
    wanted = declared_inputs(model)
    if not len(given) == len(wanted) == 1:
        return
    if given[0].shape.rank == len(wanted[0].shape) + 1 and given[0].shape[-1] != 1:
        raise HvdRasaError(
            f"The model takes batches of shape {tuple(wanted[0].shape)}, and shard() gives "
            f"{given[0].shape}. shard() makes the batches, so give it single examples."
        )


def _validation_of(arguments: dict[str, object]) -> str | None:
    """After which epochs this rank validates, as text to compare with the other ranks'."""
    validates = arguments.get("validation_data") is not None or arguments.get("validation_split")
    return str(arguments.get("validation_freq", 1)) if validates else None


def _has_strategy(model: keras.Model) -> bool:
    return model.distribute_strategy is not tf.distribute.get_strategy()


def _broadcast_when_built(model: keras.Model) -> bool:
    """If a rank has weights still to make, leaves the broadcast to the first step and says so."""
    step = step_wrapper(model)
    unbuilt = not int(step.examples) and not all(layer.built for layer in layers_of(model))
    synchronise_batch_norm(model)
    if world().size == 1 or not any(world().allgather("starting to fit", unbuilt)):
        return False
    step.once_built = lambda: broadcast(model)
    model.train_function = None
    return True


def identity_of(
    model: keras.Model,
    arguments: Mapping[str, object],
    callbacks: Sequence[keras.callbacks.Callback],
) -> Identity:
    """`arguments` are those of `fit`."""
    by_epoch, sharding = epoch_sharding_of(arguments.get("x")), sharding_of(arguments.get("x"))
    data = by_epoch.identity if by_epoch else describe_data(arguments, "x", "y", "batch_size")
    names = {
        "model or optimizer": _model_digest(model),
        "data or number of epochs": digest([data, arguments.get("epochs")]),
    }
    more = describe_data(arguments, "sample_weight", "steps_per_epoch", "shuffle")
    code = describe_code(*layers_of(model), loss_weights_of(model))
    details = {
        "code or loss": digest([code, connections(model)]),
        "starting weights": digest(starting_weights(model)),
        "data": digest(
            [sharding and sharding.source.contents(), more, str(arguments.get("class_weight"))]
        ),
    }
    return Identity(names, {**details, **callback_digests(callbacks)})


def _model_digest(model: keras.Model) -> str:
    synchronisers = synchronisers_of(model)
    optimizers = [(x.optimizer.get_config(), int(x.optimizer.iterations)) for x in synchronisers]
    layers = [settings_of(layer) for layer in layers_of(model)]
    state = weights_of(model) + [v for x in synchronisers for v in x.state()]
    return digest([optimizers, layers, [list(variable.shape) for variable in state]])
