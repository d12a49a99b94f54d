"""This rank's share of every global batch, as a `tf.data.Dataset`."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import ClassVar, Iterator

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.plan import EpochPlan
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.data_parallel.input.arrays import Arrays, Batches
from hvd_rasa.data_parallel.input.source import IN_ORDER, Source
from hvd_rasa.data_parallel.input.stream import Reader, Stream, from_files, stages_of
from hvd_rasa.errors import HvdRasaError, whole_number
from hvd_rasa.util.patching import attach, replaced

_SHARDING = "_hvd_rasa_epochs"


class Sharding:
    """What `fit` must know of a sharded dataset, and the count of its epochs.

    Each iteration over the dataset is the next epoch, unless `fit` says which it is.
    """

    # A script's own loop hands over bare tensors. Only this tells that they are shares.
    latest: ClassVar[Sharding | None] = None

    def __init__(self, first: int, source: Source, local_statistics: bool) -> None:
        self.next, self.micro_batches, self.source = first, source.plan.micro_batches, source
        self.local_statistics = local_statistics
        # Of the data and its batches, whatever the number of ranks.
        self.identity: list[object] = []
        self._held: int | None = None
        self._lock = threading.Lock()

    def begin(self) -> int:
        with self._lock:
            epoch = self.next if self._held is None else self._held
            if epoch != IN_ORDER:
                self.next = epoch + 1
            return epoch

    def hold_at(self, epoch: int) -> None:
        self._held = epoch

    def release(self) -> None:
        self._held = None

    def holding(self, epoch: int) -> contextlib.AbstractContextManager[None]:
        return replaced(self, "_held", epoch)


def shard(
    data: object,
    global_batch_size: int,
    backward_passes_per_step: int = 1,
    *,
    shuffle: bool = True,
    seed: int = 0,
    initial_epoch: int = 0,
    even: bool = False,
    read: Reader | None = None,
    local_statistics: bool = False,
) -> tf.data.Dataset:
    """This rank's batches of `data`, which must be the same on all ranks.

    `data` is an unbatched `tf.data.Dataset`, a Keras `Sequence`, arrays and lists of examples in
    tuples and dicts, or a list of files if `read(path)` gives a dataset of each one's examples.
    Each update's `global_batch_size` examples are divided among the ranks and their micro-batches.
    With `local_statistics`, batch norm and the like see only the rank's own micro-batch in `fit`.
    """
    ranks = world()
    micro_batches = whole_number("backward_passes_per_step", backward_passes_per_step, 1)
    if whole_number("global_batch_size", global_batch_size, 1) < ranks.size * micro_batches:
        raise HvdRasaError(
            f"global_batch_size={global_batch_size} is too small: {ranks.size} ranks with "
            f"backward_passes_per_step={micro_batches} need at least {ranks.size * micro_batches}."
        )
    # Shares are runs of the global batch, so that joining them gives its rows in order.
    plan = EpochPlan(
        ranks.rank, ranks.size, int(global_batch_size), micro_batches, bool(even), consecutive=True
    )
    first = whole_number("initial_epoch", initial_epoch, 0)
    seed = whole_number("seed", seed, 0)
    source = _source_of(data, read, plan, seed if shuffle else None)
    sharding = Sharding(first, source, bool(local_statistics))
    ranks.require_same(
        "sharding data",
        global_batch_size=global_batch_size,
        backward_passes_per_step=micro_batches,
        shuffle=bool(shuffle),
        seed=seed,
        initial_epoch=initial_epoch,
        even=bool(even),
        local_statistics=bool(local_statistics),
        examples=source.examples,
        data=source.fingerprint,
    )
    if source.examples is not None and source.examples < (1 if even else ranks.size):
        raise HvdRasaError(f"{source.examples} examples are too few for {ranks.size} ranks.")

    sharding.identity = [global_batch_size, shuffle, seed, source.examples, source.fingerprint]

    def one_epoch(_: tf.Tensor) -> tf.data.Dataset:
        epoch = tf.numpy_function(lambda: np.int64(sharding.begin()), [], tf.int64)
        return source.batches(tf.ensure_shape(epoch, []))

    dataset = tf.data.Dataset.range(1).flat_map(unconverted(one_epoch))
    if source.examples is not None:
        dataset = dataset.apply(
            tf.data.experimental.assert_cardinality(source.plan.count(source.examples))
        )
    if isinstance(source, (Arrays, Batches)):
        # There is nothing to autotune, and an epoch's end would wait for the tuning thread to wake.
        options = tf.data.Options()
        options.autotune.enabled = False
        dataset = dataset.with_options(options)
    attach(dataset, _SHARDING, sharding)
    source.given, Sharding.latest = data, sharding
    return dataset


def _source_of(data: object, read: Reader | None, plan: EpochPlan, seed: int | None) -> Source:
    if read is not None:
        return from_files(data, read, plan, seed)
    if isinstance(data, tf.data.Dataset):
        return Stream(data, plan, seed)
    return (Batches if isinstance(data, keras.utils.Sequence) else Arrays)(data, plan, seed)


@contextlib.contextmanager
def in_order(data: tf.data.Dataset) -> Iterator[None]:
    """Meanwhile each sharded dataset within `data` is read unshuffled, and counts no epoch."""
    with contextlib.ExitStack() as stack:
        for stage in stages_of(data):
            if hasattr(stage, _SHARDING):
                stack.enter_context(getattr(stage, _SHARDING).holding(IN_ORDER))
        yield


def stages_after_shard(data: tf.data.Dataset) -> list[tf.data.Dataset]:
    """What the user has added to a sharded dataset."""
    return list(itertools.takewhile(lambda x: not hasattr(x, _SHARDING), stages_of(data)))


def sharding_of(data: object) -> Sharding | None:
    """Of the sharded dataset that `data` is made from, if there is one."""
    stages = stages_of(data) if isinstance(data, tf.data.Dataset) else ()
    return next((getattr(stage, _SHARDING) for stage in stages if hasattr(stage, _SHARDING)), None)


def epoch_sharding_of(data: object) -> Sharding | None:
    """As `sharding_of`, but only if one iteration over `data` is one epoch."""
    stages = stages_of(data) if isinstance(data, tf.data.Dataset) else ()
    last = next((x for x in stages if hasattr(x, _SHARDING) or "Repeat" in type(x).__name__), None)
    return getattr(last, _SHARDING, None)
