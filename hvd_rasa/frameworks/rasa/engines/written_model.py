"""Runs one of the models of `models/` on a device: its programs, their shapes and its gradient.

A packed micro-batch is uploaded end to end in one buffer, which the device takes apart again.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.batching.plan import plan_step
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.data_parallel.update.compiled import Packed
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.frameworks.rasa.data.dataset import Dataset
from hvd_rasa.frameworks.rasa.engines.device_ops import DeviceOps, Entries, TraceSettings, take
from hvd_rasa.frameworks.rasa.engines.program import Call, Exchange, Program, Traced
from hvd_rasa.frameworks.rasa.engines.weights import Weights
from hvd_rasa.frameworks.rasa.fit.task import Task
from hvd_rasa.frameworks.rasa.models.inputs import Size, Step, leaves
from hvd_rasa.frameworks.rasa.models.losses import Part
from hvd_rasa.frameworks.rasa.models.ops import Lookup, Weight
from hvd_rasa.util.console import counted, logger

_SAMPLE = 64  # The steps from which a shape is found.
_PENALTY_ROW = 2048
_LARGE_TABLE = 1 << 16  # Below this, sending all weights is cheaper than finding the rows in use.
# Each size costs its own compilations. Fewer would mean more filler in a step.
_MOST_SIZES = 3
_LEAST_GROWTH = 1.5


class WrittenModel:
    def __init__(self, task: Task, keras_model: RasaModel, ranks: int, speaks: bool) -> None:
        self._task, self._ranks, self._weights = task, ranks, Weights(keras_model)
        self._model, self._keras = self._weights.read(), keras_model
        self.programs: dict[object, Program] = {}
        # Between ranks, the gradient has only the connected weights, and a large table's rows that
        # the batch uses. A user's callback might change the connections.
        self._packs = ranks > 1 and task.adam is not None
        large = [
            x for x in self._weights.tables if x.is_trainable and np.prod(x.shape) >= _LARGE_TABLE
        ]
        self._rooms: dict[Weight, int] = dict.fromkeys(large if self._packs else (), 0)
        if self._rooms:
            sample = self._sample(
                task.training, max(map(task.training.sampler.size, range(task.epochs))), True
            )
            used = (
                self._in_use(self._model.pack(task.training.inputs, x, np.arange(0)))
                for x in sample
            )
            self._rooms.update(
                zip(large, room_for(np.array(list(map(len, x))) for x in used).tolist())
            )
        self._shape_for = functools.lru_cache(None)(self._find_shape)
        if speaks and task.options.engine == "xla":
            shapes = counted(len(self._sizes(task.training)), "shape")
            logger.info(f"{task.name} is compiled for {shapes}. The first step of each is slow.")

    def calls(self, data: Dataset, step: Step, plan: Sequence[np.ndarray]) -> list[Call]:
        """A micro-batch that does not fit the compiled shape runs as it would with `graph`."""
        calls, room = [], None
        if self._task.options.engine == "xla":
            sizes = self._sizes(data) if step.training else self._sizes(data)[-1:]
            size = sizes[np.searchsorted(sizes[:-1], len(step.examples))]
            room = self._shape_for(data, size, step.training)
        for feed in self._feeds(data, step, plan):
            shape, fits = feed.shape, np.zeros(1, bool) if room is None else feed.shape <= room
            if room is not None and fits[: feed.common].all():  # All ranks agree on that.
                shape = (
                    room
                    if fits.all()
                    else np.concatenate([room[: feed.common], shape[feed.common :]])
                )
            is_alone, fixed = (
                len(plan) == self._ranks == 1,
                tuple(shape.tolist()) if fits.all() else None,
            )
            rows = tuple(len(rows) for rows, _ in feed.parts[0][1])
            if (key := (step.training, is_alone, fixed, rows)) not in self.programs:
                self.programs[key] = self._program(feed, step.training, is_alone, fixed)
            sizes_on_host = [] if fixed else [shape.astype(np.int32)]
            calls.append(Call(self.programs[key], [feed.buffer(shape), *sizes_on_host]))
        return calls

    def packed(self, traced: Traced) -> tf.Tensor | Packed:
        return (
            Packed(traced.gradient, self._unpack, traced.row_starts)
            if self._packs
            else traced.gradient
        )

    def penalty(self) -> tf.Tensor:
        """The sum of the Keras model's `losses`, in two launches and not two for each weight."""
        rows, factors = [tf.zeros([1, _PENALTY_ROW])], [0.0]
        for weight, sources in self._weights.sources.items():
            for source in sources if weight.l2 else ():
                flat = tf.reshape(source.variable, [-1])
                whole = tf.pad(flat, [[0, -flat.shape[0] % _PENALTY_ROW]])
                rows.append(tf.reshape(whole, [-1, _PENALTY_ROW]))
                factors += [weight.l2] * rows[-1].shape[0]
        return tf.reduce_sum(tf.reduce_sum(tf.square(tf.concat(rows, axis=0)), axis=1) * factors)

    def _feeds(self, data: Dataset, step: Step, plan: Sequence[np.ndarray]) -> Iterator[Feed]:
        terms, tables = self._model.terms(data.inputs, step, Part()), None
        for own in plan:
            batch = self._model.pack(data.inputs, step, own)
            if tables is None:
                tables = (
                    list(map(self._with_room, self._rooms, self._in_use(batch)))
                    if step.training
                    else []
                )
            header = np.array([[step.key, len(own) / len(step.examples)]], np.float32)
            yield Feed((list(terms.items()), tables), (header, batch))

    def _in_use(self, batch: Iterable[object]) -> list[np.ndarray]:
        """The rows of each large table that the whole batch uses."""
        is_used = {table: np.zeros(table.shape[0], bool) for table in self._rooms}
        for each in leaves(batch):
            if isinstance(each, Lookup) and each.table.kernel in is_used:
                is_used[each.table.kernel][
                    each.matrix.columns[each.matrix.entries(each.picks.whole)]
                ] = True
        return list(map(np.flatnonzero, is_used.values()))

    def _with_room(self, table: Weight, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows with filler, since each new length compiles the update, and each row's place."""
        room = self._rooms[table] if len(rows) <= self._rooms[table] else table.shape[0]
        padded, places = np.full(room, -1), np.full(table.shape[0], -1)
        padded[: len(rows)], places[rows] = rows, np.arange(len(rows))
        return padded, places

    def _sizes(self, data: Dataset) -> np.ndarray:
        sampler, count = data.sampler, data.examples.count
        return ladder_sizes(*(min(sampler.size(x), 2 * count) for x in (0, self._task.epochs - 1)))

    def _sample(self, data: Dataset, size: int, training: bool) -> Iterator[Step]:
        """Steps like those of the real run. They do not depend on where that was resumed."""
        batches = (
            batch for epoch in itertools.count() for batch in data.sampler.batches(epoch, int(size))
        )
        return (
            Step.of(batch, 0, number, training) for number, batch in zip(range(_SAMPLE), batches)
        )

    def _find_shape(self, data: Dataset, size: int, training: bool) -> np.ndarray:
        def shapes(step: Step) -> Iterator[np.ndarray]:
            lengths, batcher = data.lengths[step.examples], self._task.batcher
            # The first rank gets the longest example, and the last two of the next longest.
            plans = (
                plan_step(lengths, rank, self._ranks, batcher) for rank in {0, self._ranks - 1}
            )
            usual = [
                own for plan in plans for own in plan if lengths[own].max() <= batcher.alone_above
            ]
            return (feed.shape for feed in self._feeds(data, step, usual or [np.arange(0)]))

        with stopwatch.phase("preparation"):
            return room_for(
                itertools.chain.from_iterable(map(shapes, self._sample(data, size, training)))
            )

    def _program(
        self, feed: Feed, training: bool, is_alone: bool, fixed: Sequence[int] | None
    ) -> Program:
        options = self._task.options
        stays_masked = self._task.adam is not None
        settings = TraceSettings(
            training, bool(fixed), options.on_gpu, options.bfloat16, stays_masked
        )

        def trace(exchange: Exchange, arguments: Sequence[tf.Tensor]) -> Traced:
            (terms, tables), (header, batch) = feed.unpack(
                arguments[0], fixed or tf.unstack(arguments[1])
            )
            ops, weight = DeviceOps(self._weights, header[0, 0], settings), header[0, 1]
            figures: dict[str, tf.Tensor] = {}
            total = 0.0
            ops.in_use = {
                x: (take(ops.weight(x), rows), places)
                for x, (rows, places) in zip(self._rooms, tables)
            }
            encoded = self._model.encode(ops, batch)
            for name, term in terms:
                rows, slots = (tf.concat(list(x), axis=0) for x in zip(*encoded[name]))
                loss, more = term.descend(ops, exchange.whole(rows, slots, term.height))
                total, figures = total + loss, {**figures, **more}
            figures = {
                name: tf.stack(x) * weight
                for name, x in {**figures, "t_loss": (total, 1.0)}.items()
            }
            gradient = self._gradient(ops) if training else tf.zeros([0])
            return Traced(gradient, figures, ops.taggings, self._row_starts(tables))

        if not fixed:
            specs = [tf.TensorSpec([None]), tf.TensorSpec(feed.shape.shape, tf.int32)]
            return Program(trace, specs, None, is_alone, False)
        (terms, _), _ = feed.with_sizes(fixed)
        length = sum(term.height * term.width for _, term in terms)
        return Program(
            trace, [tf.TensorSpec(feed.buffer(np.array(fixed)).shape)], length, is_alone, True
        )

    @functools.cached_property
    def _dense(self) -> tuple[Layout, tf.Tensor, tf.Tensor]:
        """The variables other than large tables, the places of their connected weights among them
        all, and the reverse of that. It is first read once all ranks have the same connections."""
        large = {self._weights.sources[x][0].variable.ref() for x in self._rooms}
        layout = Layout([x for x in self._keras.trainable_variables if x.ref() not in large])
        sources = itertools.chain.from_iterable(self._weights.sources.values())
        masks = {x.variable.ref(): x.mask for x in sources if x.mask is not None}
        with tf.init_scope():
            parts = (
                np.array(masks[x.ref()]) if x.ref() in masks else np.ones(x.shape)
                for x in layout.variables
            )
            exists = np.concatenate([part.ravel() != 0 for part in parts])
            return (
                layout,
                tf.constant(np.flatnonzero(exists)),
                tf.constant(np.where(exists, exists.cumsum() - 1, -1)),
            )

    def _gradient(self, ops: DeviceOps) -> tf.Tensor:
        layout, connected, _ = self._dense
        results, slopes = map(list, zip(*ops.slopes))
        tables = [rows for rows, _ in ops.in_use.values()]
        gradients = tf.gradients(results, [*layout.variables, *tables], slopes)
        dense = layout.join(layout.arrange(gradients, layout.variables))
        if not self._packs:
            return dense
        of_tables = (tf.reshape(x, [-1]) for x in gradients[len(layout.variables) :])
        return tf.concat([tf.gather(dense, connected), *of_tables], axis=0)

    def _row_starts(self, tables: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
        """One vector for all large tables, or none. A row that is not in use has -1."""
        start, starts = self._dense[1].shape[0], []
        for table, (rows, places) in zip(self._rooms, tables):
            places = places[: table.shape[0]]  # Without its filler.
            starts.append(tf.where(places < 0, places, start + places * table.shape[1]))
            start += (rows.shape[0] or tf.reduce_sum(tf.ones_like(rows))) * table.shape[1]
        return [tf.concat(starts, axis=0)] if starts else []

    def _unpack(self, summed: tf.Tensor, row_starts: tf.Tensor | None = None) -> list[tf.Tensor]:
        """A gradient for each of the model's variables. XLA fuses each with its update."""
        layout, _, places = self._dense
        found = {
            x.ref(): part for x, part in zip(layout.variables, layout.split(take(summed, places)))
        }
        for table in self._rooms:
            assert row_starts is not None
            starts, row_starts = row_starts[: table.shape[0], None], row_starts[table.shape[0] :]
            elements = tf.where(starts < 0, starts, starts + np.arange(table.shape[1]))
            found[self._weights.sources[table][0].variable.ref()] = take(summed, elements)
        return [found[x.ref()] for x in self._keras.trainable_variables]


class Feed:
    def __init__(self, common: object, own: object) -> None:
        """Both are nested tuples. What is `common` has the same shape in every micro-batch."""
        self.parts = _mapped((common, own), lambda x: _entries(x) if type(x) is Lookup else x)
        self._sized = [x for x in leaves(self.parts) if isinstance(x, (np.ndarray, Size))]
        self.common = sum(isinstance(x, (np.ndarray, Size)) for x in leaves(self.parts[0]))
        # No tensor is left empty, since many operations cannot take that.
        self.shape = np.maximum([x if type(x) is Size else len(x) for x in self._sized], 1)  # type: ignore[arg-type]

    def buffer(self, shape: np.ndarray) -> np.ndarray:
        lengths = self._lengths(shape.tolist())
        buffer, start = np.empty(sum(lengths), np.float32), 0
        for array, length in zip((x for x in self._sized if isinstance(x, np.ndarray)), lengths):
            buffer[start : start + array.size] = array.ravel()
            buffer[start + array.size : start + length] = -(array.dtype.kind == "i")
            start += length
        return buffer

    def unpack(self, buffer: tf.Tensor, shape: Sequence[Any]) -> Any:
        """Returns `parts` with tensors in it. `shape` has numbers, or else int32 scalars."""
        pieces, sizes = iter(tf.split(buffer, self._lengths(shape))), iter(shape)

        def restore(leaf: object) -> object:
            if not isinstance(leaf, np.ndarray):
                return next(sizes) if type(leaf) is Size else leaf
            rows = next(sizes)
            tensor = tf.reshape(
                next(pieces), [rows if isinstance(rows, int) else -1, *leaf.shape[1:]]
            )
            return tf.cast(tensor, tf.int64) if leaf.dtype.kind == "i" else tensor

        return _mapped(self.parts, restore)

    def with_sizes(self, shape: Sequence[int]) -> Any:
        """Returns `parts` with the room for each in its place."""
        sizes = iter(shape)
        return _mapped(
            self.parts, lambda x: next(sizes) if isinstance(x, (np.ndarray, Size)) else x
        )

    def _lengths(self, shape: Sequence[Any]) -> list[Any]:
        pairs = zip(self._sized, shape)
        return [rows * math.prod(x.shape[1:]) for x, rows in pairs if isinstance(x, np.ndarray)]


def _mapped(parts: Any, change: Any) -> Any:
    if not isinstance(parts, (tuple, list)):
        return change(parts)
    members = [_mapped(member, change) for member in parts]
    return parts._make(members) if hasattr(parts, "_make") else members


def _entries(lookup: Lookup) -> Entries:
    matrix, ids = lookup.matrix, lookup.picks.chosen
    sizes = matrix.starts[ids + 1] - matrix.starts[ids]
    entries, rows = matrix.entries(ids), np.arange(len(ids)).repeat(sizes)
    return Entries(
        lookup.table, lookup.picks.own, rows, matrix.columns[entries], matrix.values[entries]
    )


def ladder_sizes(first: int, last: int) -> np.ndarray:
    """The sizes that a batch which grows from `first` to `last` examples is compiled for."""
    low, high = sorted((first, last))
    count = min(_MOST_SIZES, max(1, math.ceil(math.log(high / low, _LEAST_GROWTH))))
    return np.geomspace(low, high, count + 1)[1:].round()


def room_for(shapes: Iterable[np.ndarray]) -> np.ndarray:
    """A shape that holds this sample of micro-batches, and so nearly all others like them."""
    largest = np.max(list(shapes), axis=0)
    return largest + largest // 32
