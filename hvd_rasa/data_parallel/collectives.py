"""Horovod's collectives for a user's own tensors and objects, eagerly or in a `tf.function`."""

from __future__ import annotations

from typing import Callable, Iterable, TypeVar

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import world_backend
from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.cluster.ranks import rank, size, world
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.compat.layers import is_random_state, is_variable, tf_variable
from hvd_rasa.data_parallel.agreement.comparison import require_same_shapes
from hvd_rasa.data_parallel.options import (
    COMPRESSIONS,
    Average,
    Max,
    Min,
    Product,
    Sum,
    checked_compression,
    checked_op,
    ignore_tuning,
)
from hvd_rasa.errors import HvdRasaError, invalid, whole_number

T = TypeVar("T")
_Backward = Callable[[tf.Tensor], tf.Tensor]
_AFTER_GATHERING = {Min: tf.reduce_min, Max: tf.reduce_max, Product: tf.reduce_prod}


@unconverted
def allreduce(
    tensor: object,
    *,
    average: bool | None = None,
    op: str | None = None,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: str = "none",
    **tuning: object,
) -> tf.Tensor | tf.IndexedSlices:
    """The mean of all ranks' `tensor`, or what `op` says. It has the same type and shape."""
    ignore_tuning("allreduce", tuning)
    if average is not None and op is not None:
        raise HvdRasaError("Give allreduce `op` or `average`, but not both.")
    by_default = Average if average is None or average else Sum
    op = checked_op(by_default if op is None else op, *_AFTER_GATHERING)
    narrow = COMPRESSIONS[checked_compression(compression)]
    if isinstance(tensor, tf.IndexedSlices) and tensor.dense_shape is None:
        factor = prescale_factor * postscale_factor / (size() if checked_op(op) == Average else 1)
        values = _scaled(allgather(tensor.values, name=name), factor)
        return tf.IndexedSlices(values, allgather(tensor.indices, name=name))
    mine = _as_numbers("allreduce", tensor)
    values = _scaled(widened(mine), prescale_factor)
    if op in _AFTER_GATHERING:
        total = _AFTER_GATHERING[op](allgather(values[None], name=name), 0)
    else:
        total = sum_over_ranks(label_of("allreduce", name, mine), values, narrow)
    return tf.cast(_scaled(total, postscale_factor, size() if op == Average else 1), mine.dtype)


def sum_over_ranks(doing: str, tensor: tf.Tensor, narrow: tf.DType | None = None) -> tf.Tensor:
    """`narrow` is the 16-bit type in which floats of a static shape travel."""
    if size() == 1:
        return tensor
    backend = world_backend()

    @tf.custom_gradient
    def summed(values: tf.Tensor) -> tuple[tf.Tensor, _Backward]:
        vector = tf.reshape(values, [-1])
        if narrow and values.dtype.is_floating and values.shape.num_elements():
            total = backend.allreduce_compressed(doing, vector, narrow)
        else:
            (total,) = backend.allreduce(doing, vector)
        return tf.reshape(total, tf.shape(values)), lambda upstream: _sum_back(doing, upstream)

    return summed(tensor)


@unconverted
def allgather(tensor: object, name: str | None = None, **tuning: object) -> tf.Tensor:
    """All ranks' `tensor`, joined along the first axis, whose length may differ between them."""
    ignore_tuning("allgather", tuning)
    mine = _as_numbers("allgather", tensor)
    if mine.shape.rank == 0:
        mine = mine[None]
    if size() == 1:
        return mine
    doing, backend = label_of("allgather", name, mine), world_backend()

    def count_rows(shape: np.ndarray) -> list[np.ndarray]:
        shapes = world().allgather(doing, shape.tolist())
        if any(theirs[1:] != shapes[0][1:] for theirs in shapes):
            raise HvdRasaError(
                f"allgather needs shapes that differ only in the first axis, but got {shapes}."
            )
        return [np.cumsum([0, *(theirs[0] for theirs in shapes)], dtype=np.int32)]

    (bounds,) = call_numpy(count_rows, [tf.shape(mine)], [tf.int32])
    bounds = tf.ensure_shape(bounds, [size() + 1])

    @tf.custom_gradient
    def gathered(values: tf.Tensor) -> tuple[tf.Tensor, _Backward]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            # Horovod takes the mean here too, and a script may have been tuned to that.
            return _sum_back(doing, upstream)[bounds[rank()] : bounds[rank() + 1]] / size()

        (joined,) = backend.concatenate(doing, tf.reshape(values, [-1]))
        return tf.reshape(joined, tf.concat([bounds[-1:], tf.shape(values)[1:]], 0)), backward

    result = tf.cast(gathered(widened(mine)), mine.dtype)
    return tf.ensure_shape(result, tf.TensorShape([None]).concatenate(mine.shape[1:]))


@unconverted
def broadcast_tensor(tensor: object, root_rank: int, name: str | None) -> tf.Tensor:
    root, mine = checked_root(root_rank), tf.convert_to_tensor(tensor)
    if size() == 1:
        return mine
    doing = label_of(f"broadcast from {root}", name, mine)

    @tf.custom_gradient
    def copied(values: tf.Tensor) -> tuple[tf.Tensor, _Backward]:
        (result,) = call_numpy(
            lambda x: [world().broadcast(doing, x, root)], [values], [mine.dtype]
        )
        share = (rank() == root) / size()  # A mean, as in `allgather`.
        return tf.ensure_shape(result, values.shape), lambda x: _sum_back(doing, x) * share

    return copied(mine)


@unconverted
def broadcast_variables(
    variables: Iterable[tf.Variable], root_rank: int = 0, **tuning: object
) -> None:
    """Gives the variables the root's values. Each rank keeps its own state for dropout."""
    ignore_tuning("broadcast_variables", tuning)
    root = checked_root(root_rank)
    given = list(variables) if isinstance(variables, Iterable) else [None]
    if is_variable(variables) or not all(map(is_variable, given)):
        raise invalid("variables", variables, "a list of variables")
    if size() == 1:
        return
    chosen = [variable for variable in given if not is_random_state(variable)]

    def exchange(*arrays: np.ndarray) -> list[np.ndarray | np.bool_]:
        require_same_shapes(world(), chosen)
        # A graph's call needs a result, even on a rank that has no variables yet.
        return [*world().broadcast(f"broadcasting variables from {root}", arrays, root), np.True_]

    mine = [tf_variable(variable).read_value() for variable in chosen]
    values = call_numpy(exchange, mine, [*(value.dtype for value in mine), tf.bool])
    for variable, value in zip(map(tf_variable, chosen), values):
        variable.assign(tf.ensure_shape(value, variable.shape))


def broadcast_object(obj: T, root_rank: int = 0, **tuning: object) -> T:
    """The root's `obj`, which may be anything that pickle takes."""
    ignore_tuning("broadcast_object", tuning)
    root = checked_root(root_rank)
    return world().broadcast(f"broadcasting an object from {root}", obj, root)


def allgather_object(obj: T, **tuning: object) -> list[T]:
    """Every rank's `obj`, in rank order."""
    ignore_tuning("allgather_object", tuning)
    # Unlike MPI's allgather, its broadcast carries objects of any size.
    return [world().broadcast("gathering objects", obj, root) for root in range(size())]


def checked_root(root_rank: int) -> int:
    if whole_number("root_rank", root_rank, 0) >= size():
        raise invalid("root_rank", root_rank, f"a rank below {size()}")
    return int(root_rank)


def _sum_back(doing: str, upstream: tf.Tensor) -> tf.Tensor:
    return sum_over_ranks(f"{doing}, going backward", tf.convert_to_tensor(upstream))


def label_of(operation: str, name: str | None, tensor: tf.Tensor) -> str:
    """A label is short and ASCII, and must have room left for the tensor's size."""
    return f"in {operation} of {tensor.dtype.name}" + (f" {ascii(name)[-30:]}" if name else "")


def _as_numbers(function: str, value: object) -> tf.Tensor:
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        tensor = tf.constant("")
    is_mask = function == "allgather" and tensor.dtype.is_bool
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or is_mask):
        raise HvdRasaError(f"{function} needs numbers. For anything else, use allgather_object.")
    return tensor


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """In a type that MPI and NCCL both have."""
    if tensor.dtype.is_floating:
        return tensor if tensor.dtype.size > 2 else tf.cast(tensor, tf.float32)
    return tf.cast(tensor, tf.int64)


def _scaled(values: tf.Tensor, factor: float, divisor: int = 1) -> tf.Tensor:
    """Integers stay integers, and lose their fraction, as in Horovod."""
    if factor == divisor == 1:
        return values
    exact = values if values.dtype.is_floating else tf.cast(values, tf.float64)
    return tf.cast(exact * factor / divisor, values.dtype)
