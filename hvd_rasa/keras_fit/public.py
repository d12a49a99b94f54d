"""`DistributedOptimizer`, `shard` and `load_model` as scripts call them: each extends `fit`."""

from __future__ import annotations

import functools
import os
from typing import Callable, Iterable, Mapping, TypeVar

from hvd_rasa.cluster.ranks import size
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel import distributed_optimizer
from hvd_rasa.data_parallel.input.shard import shard as plain_shard
from hvd_rasa.keras_fit.patches import extend_keras
from hvd_rasa.optimizers.lars import LARS
from hvd_rasa.optimizers.schedules import PolynomialDecayWithWarmup

T = TypeVar("T")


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
