"""`DistributedOptimizer`, `shard` and `load_model` as scripts call them, and what they patch.

Each patch of Keras's models acts only on what is distributed or sharded.
"""

from __future__ import annotations

import functools
import inspect
import os
from typing import Callable, Iterable, Mapping, TypeVar

from hvd_rasa.callbacks.metrics import MetricState, combine_logs
from hvd_rasa.cluster.devices.onednn import avoid_reference_kernels
from hvd_rasa.cluster.ranks import size
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import AUTO_JIT, logs_in_order
from hvd_rasa.data_parallel import distributed_optimizer
from hvd_rasa.data_parallel.agreement.rendezvous import rendezvous
from hvd_rasa.data_parallel.input.shard import Sharding, sharding_of
from hvd_rasa.data_parallel.input.shard import shard as plain_shard
from hvd_rasa.data_parallel.input.shares import Division
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_fit.fit import distributed_fit
from hvd_rasa.keras_fit.inference import evaluate, predict
from hvd_rasa.keras_fit.train_step import is_wrapped, step_wrapper
from hvd_rasa.optimizers.lars import LARS
from hvd_rasa.optimizers.schedules import PolynomialDecayWithWarmup
from hvd_rasa.util.patching import Patch, install, install_in_place

T = TypeVar("T")
_COMBINING = "combining the logs of train_on_batch"


def _extending_keras(make: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(make)
    def make_and_extend(*arguments: object, **options: object) -> T:
        made = make(*arguments, **options)
        extend_keras()
        return made

    return make_and_extend


DistributedOptimizer = _extending_keras(distributed_optimizer.DistributedOptimizer)
# `fit` and `adapt` must know a share when they get one, even with no distributed optimizer.
shard = _extending_keras(plain_shard)


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, object] | None = None,
    compression: str | None = None,
    legacy_opts: bool = False,
    *,
    backward_passes_per_step: int = 1,
) -> keras.Model:
    """Keras's `load_model`, and then `DistributedOptimizer` on the optimizer, with its state.

    `legacy_opts` is Horovod's. Here the file says which kind of optimizer it holds.
    """
    kinds = [LARS, PolynomialDecayWithWarmup, *(custom_optimizers or ())]
    known = {**{kind.__name__: kind for kind in kinds}, **(custom_objects or {})}
    model = keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(
            model.optimizer,
            backward_passes_per_step,
            compression,
            average_aggregated_gradients=True,
        )
        if size() > 1:  # Keras 3 saves the choice that "auto" made on one GPU.
            model.jit_compile = False
    return model


@functools.lru_cache(maxsize=None)
def extend_keras() -> None:
    avoid_reference_kernels()
    wrappers: dict[str, Callable[..., object]] = {
        "train_on_batch": _train_on_batch,
        "make_train_function": functools.partial(_make_function, "train"),
        "make_test_function": functools.partial(_make_function, "test"),
        AUTO_JIT: _resolve_auto_jit_compile,
    }
    install(
        Patch(keras.Model, x, wrapper) for x, wrapper in wrappers.items() if hasattr(keras.Model, x)
    )
    layers = {x for x in vars(keras.layers).values() if isinstance(x, type)}
    # In `model.predict(shard(x))`, Python has found `predict` before the first `shard` gets here.
    install_in_place(
        [
            Patch(keras.Model, "fit", distributed_fit),
            Patch(keras.Model, "evaluate", evaluate),
            Patch(keras.Model, "predict", predict),
            *(Patch(kind, "adapt", _adapt) for kind in layers if hasattr(kind, "adapt")),
        ]
    )


def _make_function(
    phase: str, stock: Callable[..., object], model: keras.Model, force: bool = False
) -> object:
    if is_wrapped(model, phase) or (phase == "train" and synchronisers_of(model)):
        step_wrapper(model, phase).select_function(force)
    return stock(model, force)


def _resolve_auto_jit_compile(stock: Callable[..., bool], model: keras.Model) -> bool:
    """Keras 3 would choose XLA on a GPU, and XLA cannot hold a collective."""
    has_collective = any(size() > 1 or x.options.shard_update for x in synchronisers_of(model))
    return not has_collective and stock(model)


def _train_on_batch(
    stock: Callable[..., dict[str, object]], model: keras.Model, *args: object, **kwargs: object
) -> object:
    """Returns the figures of all ranks' batches together."""
    synchronisers = synchronisers_of(model)
    if not any(each.divides_batches for each in synchronisers):
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    as_dict, call.arguments["return_dict"] = call.arguments.get("return_dict", False), True
    division = None
    if sharding := Sharding.latest:
        passes = synchronisers[0].micro_batches
        division = Division(passes, sharding.local_statistics, is_piecemeal=True)
    # It stays on the agenda, for a rank that has run out of batches and waits in `flush`.
    if size() > 1:
        rendezvous().add(_COMBINING, lambda: combine_logs({}, {}))
    with step_wrapper(model).given(division):
        logs = dict(stock(*call.args, **call.kwargs))
        states = {"": MetricState(model, model.train_step)} if size() > 1 else {}
    rendezvous().run(_COMBINING, lambda: combine_logs(logs, states))
    return logs if as_dict else logs_in_order(model, logs)


def _adapt(
    stock: Callable[..., None],
    layer: keras.layers.Layer,
    data: object,
    *args: object,
    **kwargs: object,
) -> None:
    if size() > 1 and sharding_of(data):
        raise HvdRasaError(
            f"{type(layer).__name__}.adapt would see only this rank's share of the examples. Give "
            "it the whole data, without hvd_rasa.shard."
        )
    stock(layer, data, *args, **kwargs)
