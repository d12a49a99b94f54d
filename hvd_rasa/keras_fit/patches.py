"""What is replaced in Keras's models. Each patch acts only on what is distributed or sharded."""

from __future__ import annotations

import functools
import inspect
from typing import Callable

from hvd_rasa.callbacks.metrics import MetricState, combine_logs
from hvd_rasa.cluster.devices.onednn import avoid_reference_kernels
from hvd_rasa.cluster.ranks import size
from hvd_rasa.compat.fitting import AUTO_JIT, logs_in_order
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.agreement.rendezvous import rendezvous
from hvd_rasa.data_parallel.input.shard import Sharding, sharding_of
from hvd_rasa.data_parallel.input.shares import Division
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_fit.fit import distributed_fit
from hvd_rasa.keras_fit.inference import evaluate, predict
from hvd_rasa.keras_fit.train_step import is_wrapped, step_wrapper
from hvd_rasa.util.patching import Patch, install

_COMBINING = "combining the logs of train_on_batch"


@functools.lru_cache(maxsize=None)
def extend_keras() -> None:
    avoid_reference_kernels()
    wrappers: dict[str, Callable[..., object]] = {
        "fit": distributed_fit,
        "evaluate": evaluate,
        "predict": predict,
        "train_on_batch": _train_on_batch,
        "make_train_function": functools.partial(_make_function, "train"),
        "make_test_function": functools.partial(_make_function, "test"),
        AUTO_JIT: _resolve_auto_jit_compile,
    }
    install(
        Patch(keras.Model, x, wrapper) for x, wrapper in wrappers.items() if hasattr(keras.Model, x)
    )
    layers = {x for x in vars(keras.layers).values() if isinstance(x, type)}
    install(Patch(kind, "adapt", _adapt) for kind in layers if hasattr(kind, "adapt"))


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
