"""The collectives that carry gradients and weights: by Horovod on GPUs, and by MPI on CPUs.

Every call has a label, `doing`, which completes the phrase "rank 0 is ...". Ranks compare their
labels, so that a mismatch is an error and not a hang: before a call that goes through the host, and
otherwise while they wait in it (see `deadlock.py`).
"""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import re
from typing import Callable, ContextManager, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import HOST, call_numpy, host_integer, in_order
from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.control.deadlock import activity, turns
from hvd_rasa.cluster.devices.allotment import have_own_cards
from hvd_rasa.cluster.installation import BUILD_ADVICE
from hvd_rasa.cluster.job import current_job, horovod
from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat.graphs import horovod_sum
from hvd_rasa.kernels.arrays import empty
from hvd_rasa.util.console import logger

_PIECE = 1 << 19  # Values.


class Backend(abc.ABC):
    """The collectives. Their tensors are vectors, eager or in a graph."""

    def __init__(self, ranks: Lockstep) -> None:
        self.ranks = ranks

    @abc.abstractmethod
    def allreduce(self, doing: str, *vectors: tf.Tensor) -> list[tf.Tensor]:
        """Returns the sum of each vector over all ranks."""

    @abc.abstractmethod
    def concatenate(self, doing: str, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """Allgathers tensors whose first axis, which they share, differs between ranks."""

    def allreduce_compressed(self, doing: str, vector: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Sends 16-bit floats but adds in full precision: alltoall, local sum, then allgather.

        The length of `vector` must be static.
        """
        length, ranks = vector.shape[0], self.ranks.size
        padded = tf.pad(vector, [[0, -length % ranks]])

        def packed(values: tf.Tensor) -> tf.Tensor:
            # Horovod has no bfloat16, and TensorFlow would keep int32 in host memory.
            return tf.bitcast(tf.cast(values, dtype), tf.float16)

        def unpacked(words: tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.bitcast(words, dtype), vector.dtype)

        slices = tf.reshape(unpacked(self._alltoall(doing, packed(padded))), [ranks, -1])
        total = unpacked(self._allgather(doing, packed(tf.reduce_sum(slices, 0))))
        total = tf.reshape(total, padded.shape)[:length]
        if dtype != tf.float16:
            return total
        # float16 overflows past 65,504. All ranks see the same total, so all resend or none does.
        fits = tf.math.is_finite(tf.reduce_sum(total))
        return tf.cond(fits, lambda: total, lambda: self.allreduce(doing, vector)[0])

    def add_up(self, doing: str, array: np.ndarray, in_bfloat16: bool = False) -> None:
        """Allreduces a vector in the host's memory, in place."""
        stopwatch.account.bytes_sent += array.nbytes >> in_bfloat16
        if in_bfloat16:
            array[:] = self.allreduce_compressed(doing, tf.constant(array), tf.bfloat16)
        else:
            self._add_up(doing, array)

    def _add_up(self, doing: str, array: np.ndarray) -> None:
        (array[:],) = self.allreduce(doing, tf.constant(array))

    def broadcast(self, doing: str, variables: Sequence[tf.Variable], root: int) -> None:
        """Gives the variables the values of rank `root`. That is rare, so MPI always does it."""
        is_root = self.ranks.rank == root
        values = self.ranks.broadcast(
            doing, [v.numpy() for v in variables] if is_root else [], root
        )
        if not is_root:
            for variable, value in zip(variables, values):
                variable.assign(value)

    @abc.abstractmethod
    def _alltoall(self, doing: str, vector: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def _allgather(self, doing: str, vector: tf.Tensor) -> tf.Tensor: ...


class MpiBackend(Backend):
    """Calls MPI on the step's own thread, without Horovod's negotiation and polling thread."""

    def allreduce(self, doing: str, *vectors: tf.Tensor) -> list[tf.Tensor]:
        return self._call(doing, self._in_pieces, vectors)

    def _add_up(self, doing: str, array: np.ndarray) -> None:
        self.ranks.barrier(doing)
        self._in_pieces(array.copy(), array)

    def _in_pieces(self, mine: np.ndarray, total: np.ndarray) -> None:
        """On a whole model at once, MPI's own buffers leave the cache, and it takes far longer."""
        for at in range(0, len(mine), _PIECE):
            self.ranks.comm.Allreduce(mine[at : at + _PIECE], total[at : at + _PIECE])

    def concatenate(self, doing: str, *tensors: tf.Tensor) -> list[tf.Tensor]:
        def exchange(*arrays: np.ndarray) -> list[np.ndarray]:
            counts = np.array(self.ranks.allgather(doing, len(arrays[0])))
            results = [empty(int(counts.sum()), *x.shape[1:], dtype=x.dtype) for x in arrays]
            for array, result in zip(arrays, results):
                self.ranks.comm.Allgatherv(array, (result, counts * math.prod(array.shape[1:])))
            return results

        results = call_numpy(exchange, tensors, [tensor.dtype for tensor in tensors])
        return [tf.ensure_shape(y, [None, *x.shape[1:]]) for x, y in zip(tensors, results)]

    def _alltoall(self, doing: str, vector: tf.Tensor) -> tf.Tensor:
        return self._call(doing, _on_bytes(self.ranks.comm.Alltoall), [vector])[0]

    def _allgather(self, doing: str, vector: tf.Tensor) -> tf.Tensor:
        return self._call(doing, _on_bytes(self.ranks.comm.Allgather), [vector], self.ranks.size)[0]

    def _call(
        self,
        doing: str,
        operation: Callable[[np.ndarray, np.ndarray], None],
        vectors: Sequence[tf.Tensor],
        growth: int = 1,
    ) -> list[tf.Tensor]:
        def exchange(*arrays: np.ndarray) -> list[np.ndarray]:
            self.ranks.barrier(f"{doing} ({arrays[0].size:,} values)")
            # TensorFlow takes an aligned array over without a copy.
            results = [empty(array.size * growth, dtype=array.dtype) for array in arrays]
            for array, result in zip(arrays, results):
                operation(array, result)
            return results

        results = call_numpy(exchange, vectors, [vector.dtype for vector in vectors])
        for vector, result in zip(vectors, results):
            result.set_shape([vector.shape[0] and vector.shape[0] * growth])
        return list(results)


def _on_bytes(
    operation: Callable[[np.ndarray, np.ndarray], None],
) -> Callable[[np.ndarray, np.ndarray], None]:
    """MPI has no 16-bit floats, and an operation that only copies needs no type."""
    return lambda sent, received: operation(sent.view(np.uint8), received.view(np.uint8))


class HorovodCalls:
    """Makes Horovod's calls alike eagerly and in graphs, and tracks the one in progress."""

    def __init__(self, members: Sequence[int] = ()) -> None:
        """A collective of the whole job, even if the calls are among some `members` only."""
        hvd = horovod()
        self._among = hvd.add_process_set(list(members)) if members else hvd.global_process_set
        self._operations = {
            "Allreduce": horovod_sum(hvd),
            "Alltoall": hvd.alltoall,
            "Allgather": hvd.allgather,
        }
        self._on_host = not have_own_cards(current_job().devices)
        self._labels: list[str | None] = [None]
        self._begun, self._label = host_integer(), host_integer()
        self._functions: dict[tuple[str, str, tf.DType], Callable[[tf.Tensor], tf.Tensor]] = {}

    def __call__(self, operation: str, doing: str, vector: tf.Tensor) -> tf.Tensor:
        if not tf.executing_eagerly():
            return in_order(lambda: self._trace(operation, doing, vector))[0]
        # An eager operation cannot be given a name, so it runs in a function.
        key = (operation, doing, vector.dtype)
        if key not in self._functions:
            function = tf.function(lambda x: self(operation, doing, x), autograph=False)
            self._functions[key] = function.get_concrete_function(tf.TensorSpec([None], key[2]))
        return self._functions[key](tf.stop_gradient(vector))

    def placement(self) -> ContextManager[object]:
        """Horovod uses NCCL only for an operation on a GPU, so on the host it uses MPI."""
        return tf.device(HOST) if self._on_host else contextlib.nullcontext()

    def progress(self) -> tuple[int, str | None]:
        """Returns the number of calls that have begun, and the label of one in progress."""
        with tf.device(HOST):
            return int(self._begun), self._labels[int(self._label)]

    def call_in_progress(self) -> int:
        """Returns the call's number, or 0 between calls."""
        begun, doing = self.progress()
        return begun if doing else 0

    def _trace(self, operation: str, doing: str, vector: tf.Tensor) -> list[tf.Tensor]:
        """Returns the result, and the note that the call has ended, which the next one awaits."""
        if doing not in self._labels:
            self._labels.append(doing)
        with tf.device(HOST):
            begun = self._begun.assign_add(1)
            with tf.control_dependencies([self._label.assign(self._labels.index(doing))]):
                zero = tf.minimum(begun, tf.zeros([1], tf.int64))
        # Given a constant, the graph optimiser would run the op itself, on this rank alone. A slice
        # reads its bounds from host memory, and one of the whole vector copies nothing.
        opaque = tf.slice(vector, zero, tf.constant([-1], tf.int64))
        # Horovod matches calls by name, so calls with different labels never meet.
        name = f"Horovod{operation}_{re.sub('[^A-Za-z0-9]+', '_', doing)}"
        with self.placement(), tf.name_scope("collective"):
            result = self._operations[operation](
                opaque, name=name, ignore_name_scope=True, process_set=self._among
            )
        with tf.device(HOST), tf.control_dependencies([result]):
            return [result, self._label.assign(0)]


@functools.lru_cache(maxsize=None)
def horovod_calls(members: tuple[int, ...]) -> HorovodCalls:
    """All ranks must make the first call together. With no `members`, it is for the whole job."""
    calls = HorovodCalls(members)
    if not members:
        turns.horovod = calls.progress
    activity.unpolled.append(calls.call_in_progress)
    return calls


class HorovodBackend(Backend):
    """Keeps tensors on their device, and uses NCCL if Horovod was built with it."""

    def __init__(self, ranks: Lockstep, members: tuple[int, ...] = ()) -> None:
        super().__init__(ranks)
        ranks.barrier("starting Horovod")
        self._call = horovod_calls(members)

    def allreduce(self, doing: str, *vectors: tf.Tensor) -> list[tf.Tensor]:
        total = self._call("Allreduce", doing, tf.concat(list(vectors), 0))
        if len(vectors) == 1:  # Its length need not be static.
            return [tf.ensure_shape(total, vectors[0].shape)]
        return tf.split(total, [vector.shape[0] for vector in vectors])

    def concatenate(self, doing: str, *tensors: tf.Tensor) -> list[tf.Tensor]:
        joined = [self._call("Allgather", doing, tf.reshape(x, [-1])) for x in tensors]
        return [tf.reshape(y, [-1, *x.shape[1:]]) for x, y in zip(tensors, joined)]

    def _alltoall(self, doing: str, vector: tf.Tensor) -> tf.Tensor:
        result = self._call("Alltoall", doing, vector)
        return tf.ensure_shape(result, vector.shape)

    def _allgather(self, doing: str, vector: tf.Tensor) -> tf.Tensor:
        result = self._call("Allgather", doing, vector)
        return tf.ensure_shape(result, [vector.shape[0] * self.ranks.size])


def backend_for(ranks: Lockstep) -> Backend:
    """All `ranks` must call this. Starting Horovod takes the whole job, so a subgroup uses MPI."""
    job = current_job()
    if not 1 < ranks.size == job.world.size or job.settings.transport == "mpi":
        return MpiBackend(ranks)
    suits_nccl = have_own_cards(job.devices)
    backend = HorovodBackend(ranks) if job.uses_horovod else MpiBackend(ranks)
    if suits_nccl and not horovod().nccl_built():
        _warn_of_host(f"Horovod has no NCCL. {BUILD_ADVICE} --device cuda")
    elif not suits_nccl and any(device.gpu for device in job.devices):
        _warn_of_host(
            "NCCL needs a card for every rank. Start one rank for each, and in your own script "
            "call hvd_rasa.init() before TensorFlow computes anything."
        )
    return backend


def backend_among(members: tuple[int, ...]) -> Backend:
    """A collective of the whole job, so it can use Horovod. Only `members` may use the result."""
    job = current_job()
    ranks = Lockstep(job.world.subgroup(members))
    if job.uses_horovod and 1 < len(members) < job.world.size:
        return HorovodBackend(ranks, members)
    return backend_for(ranks)


@functools.lru_cache(maxsize=None)
def _warn_of_host(reason: str) -> None:
    """The cache makes this warn only once."""
    if current_job().world.rank == 0:
        logger.warning(f"gradients will go through the CPU, which is slower. {reason}")


@functools.lru_cache(maxsize=None)
def world_backend() -> Backend:
    """All ranks must make the first call together."""
    return backend_for(world())
