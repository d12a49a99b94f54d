"""The arguments of `DistributedOptimizer`, checked, and those that a Horovod script passes."""

from __future__ import annotations

from typing import Mapping, NamedTuple

import tensorflow as tf

from hvd_rasa.cluster.job import current_job
from hvd_rasa.data_parallel.update.chain import Hook
from hvd_rasa.data_parallel.update.sharded import refuse_with_shards
from hvd_rasa.errors import HvdRasaError, invalid, whole_number

COMPRESSIONS = {"none": None, "float16": tf.float16, "bfloat16": tf.bfloat16}
Average, Sum, Min, Max, Product = "Average", "Sum", "Min", "Max", "Product"
# These say how Horovod carries a tensor, and leave the result as it is.
_WITHOUT_EFFECT = {
    *("name", "ignore_name_scope", "device_dense", "device_sparse", "sparse_as_dense"),
    *("gradient_predivide_factor", "groups", "num_groups", "scale_local_gradients"),
    *("inplace", "session"),
}


class AdamSettings(NamedTuple):
    rate: float
    beta_1: float
    beta_2: float
    epsilon: float
    updates: int


class Options(NamedTuple):
    backward_passes_per_step: int
    compression: str
    after_reduction: Hook | None
    jit_compile: bool
    sparse_rows: bool
    shard_update: bool

    def comparable(self) -> dict[str, object]:
        """What must be equal on all ranks."""
        return {**self._asdict(), "after_reduction": "given" if self.after_reduction else None}


def checked_compression(compression: str | None) -> str:
    if compression is None:
        return current_job().settings.compression
    if not isinstance(compression, str) or compression not in COMPRESSIONS:
        raise invalid("compression", compression, f"one of {', '.join(COMPRESSIONS)}")
    return compression


def checked_options(
    passes: int, compression: str | None, after_reduction: Hook | None, *switches: bool
) -> Options:
    passes = whole_number("backward_passes_per_step", passes, 1)
    compression = checked_compression(compression)
    if after_reduction is not None and not callable(after_reduction):
        raise invalid("after_reduction", after_reduction, "a function of (gradients, variables)")
    options = Options(passes, compression, after_reduction, *switches)
    for name in ("jit_compile", "sparse_rows", "shard_update"):
        if not isinstance(getattr(options, name), bool):
            raise invalid(name, getattr(options, name), "True or False")
    if options.shard_update and options.jit_compile:
        raise refuse_with_shards("jit_compile")
    return options


class Compression:
    """Values for `compression=`."""

    none = "none"
    fp16 = "float16"


def checked_op(op: object, *others: str) -> str:
    allowed = (Average, Sum, *others)
    if not isinstance(op, str) or op not in allowed:
        raise invalid("op", op, " or ".join(f"hvd_rasa.{name}" for name in allowed))
    return op


def ignore_tuning(function: str, keywords: Mapping[str, object]) -> None:
    """Refuses any keyword that is not one of Horovod's for tuning the transport."""
    if unknown := sorted(keywords.keys() - _WITHOUT_EFFECT):
        raise HvdRasaError(f"{function} has no argument `{unknown[0]}`. See docs/horovod.md.")
