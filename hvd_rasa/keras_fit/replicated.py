"""Runs any step exactly: every rank runs it on the whole batch, and only its layers are divided.

A step may compare examples, keep a state, read its gradients or make several updates. None of that
needs to be understood, since each rank does all of it, once, as one process would. The time goes
into the calls of layers, and each of those that takes its examples one by one is divided: a rank
computes its own rows, and the ranks add up their outputs.

That sum has a gradient like any other operation's. So a rank's gradient of anything is right on
average over the ranks, and each tape takes that mean before the step sees it.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.cluster.ranks import rank, size, world
from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import draw_functions, in_control_flow, tracing_afresh
from hvd_rasa.compat.layers import (
    layers_of,
    losses_of_last_call,
    reattached,
    weights_of,
    with_attachments,
)
from hvd_rasa.data_parallel import collectives
from hvd_rasa.data_parallel.batch_norm import keeping_statistics_if, normalising_together
from hvd_rasa.data_parallel.collectives import sum_over_ranks, widened
from hvd_rasa.data_parallel.input.shares import (
    Division,
    count_rows,
    cut,
    cut_or_filler,
    has_rows,
    padded,
    part_of,
)
from hvd_rasa.data_parallel.options import COMPRESSIONS
from hvd_rasa.data_parallel.randomness import Draws
from hvd_rasa.data_parallel.separability import Analysis
from hvd_rasa.data_parallel.tape import summed_gradients
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.data_parallel.user_code import describe_code
from hvd_rasa.data_parallel.weighting import micro_batch_weight
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch, installed, replaced

Tensors = Sequence[tf.Tensor]  # Some may be None.
_APART = (
    "The ranks computed different losses from the same whole batch. Each runs all of the step, so "
    "it must not depend on the rank, and must draw with TensorFlow or Keras, not NumPy or Python."
)


@contextlib.contextmanager
def one_pass(layer: keras.layers.Layer, rows: tf.Tensor, division: Division) -> Iterator[None]:
    """For a micro-batch whose weight is `rows`. With none, its filler changes nothing."""
    is_local = division.local_statistics
    statistics = keeping_statistics_if(tf.equal(rows, 0) & (is_local or size() == 1), layer)
    together = contextlib.nullcontext() if is_local else normalising_together(layer)
    with micro_batch_weight().of(rows), statistics, together:
        yield


@contextlib.contextmanager
def given_whole_gradients(model: keras.Model) -> Iterator[None]:
    """Meanwhile the model's optimizers neither accumulate nor reduce."""
    with contextlib.ExitStack() as stack:
        for synchroniser in synchronisers_of(model):
            stack.enter_context(replaced(synchroniser, "gets_whole_batch", True))
        yield


class Replicated:
    def __init__(self, model: keras.Model, division: Division, keys: Draws) -> None:
        """`keys` gives each divided call the key of its random draws."""
        self._model, self._division, self._keys = model, division, keys
        self._draws = Draws()
        self._analyses: dict[str, Analysis] = {}
        self.is_dividing = False
        # TensorFlow can neither vectorise a collective nor differentiate one within a loop.
        self._has_jacobian = any("jacobian'" in x for x in describe_code(*layers_of(model)))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For the step, on the whole batch."""
        self._synchronisers = synchronisers_of(self._model)
        self._is_eager, self._graph = tf.executing_eagerly(), tf.compat.v1.get_default_graph()
        patches = [self._patch(keras.layers.Layer, "__call__", self._call)]
        if size() > 1:
            patches += [
                self._patch(tf.GradientTape, "gradient", functools.partial(self._gradient, 1)),
                self._patch(tf, "gradients", functools.partial(self._gradient, 0)),
                self._patch(tf.GradientTape, "jacobian", self._jacobian),
                self._patch(tf.GradientTape, "batch_jacobian", self._jacobian),
                self._patch(collectives, "label_of", _refuse_collective),
                *(self._patch(*place, self._draw) for place in draw_functions()),
            ]
        statistics = keeping_statistics_if(tf.constant(False), self._model)
        afresh, whole = tracing_afresh(), given_whole_gradients(self._model)
        with afresh, whole, statistics, installed(patches):
            yield

    def _patch(self, owner: object, name: str, wrapper: Callable[..., object]) -> Patch:
        """It is off within a divided call, an update, and the making of a variable."""

        def patched(stock: Callable[..., object], *args: object, **kw: object) -> object:
            is_lifted = tf.executing_eagerly() and not self._is_eager
            if self.is_dividing or is_lifted or any(x.updating for x in self._synchronisers):
                return stock(*args, **kw)
            return wrapper(stock, *args, **kw)

        return Patch(owner, name, patched)

    def _draw(self, stock: Callable[..., tf.Tensor], *args: object, **kw: object) -> tf.Tensor:
        """Rank 0's draw holds on all ranks, so a seed gives what it gives in one process."""
        drawn, doing = stock(*args, **kw), "sharing a random draw"
        if drawn.dtype.is_floating:  # It may have a gradient.
            return tf.cast(sum_over_ranks(doing, widened(drawn) * (rank() == 0)), drawn.dtype)
        (shared,) = call_numpy(lambda x: [world().broadcast(doing, x)], [drawn], [drawn.dtype])
        return tf.ensure_shape(shared, drawn.shape)

    def _gradient(self, first: int, stock: Callable[..., object], *args: object, **kw: Any) -> Any:
        """The target is the argument at `first`, and the sources come next."""
        named = [kw[name] for name in ("target", "ys", "sources", "xs") if name in kw]
        target, sources = [*args[first:], *named][:2]
        own = stock(*args, **kw)
        losses = [tf.cast(x, tf.float32) for x in tf.nest.flatten(target) if x is not None]
        mine = tf.stop_gradient(tf.add_n([tf.reduce_mean(tf.abs(x)) for x in losses]))
        mean = sum_over_ranks("comparing losses", mine) / size()
        is_close = tf.abs(mine - mean) <= 1e-3 * mean + 1e-5
        tf.debugging.Assert(is_close | ~tf.math.is_finite(mean), [_APART])
        compression = self._synchronisers[0].options.compression if self._synchronisers else "none"
        flat = tf.nest.flatten(sources)
        means = summed_gradients(tf.nest.flatten(own), flat, 1 / size(), COMPRESSIONS[compression])
        return tf.nest.pack_sequence_as(own, means)

    def _jacobian(self, stock: Callable[..., object], *args: object, **kw: object) -> object:
        """No call was divided, so each rank's own gradients are the right ones."""
        if not self._has_jacobian:
            raise HvdRasaError("On input from shard(), take a Jacobian in the model's own code.")
        with replaced(self, "is_dividing", True):
            return stock(*args, **kw)

    def _call(
        self, stock: Callable[..., object], layer: keras.layers.Layer, *args: object, **kw: object
    ) -> object:
        leaves = tf.nest.flatten([args, kw])
        places = [place for place, x in enumerate(leaves) if _is_tensor(x)]
        given = with_attachments([leaves[place] for place in places])
        first = next(filter(has_rows, given), None)
        # A layer without weights costs less than sending its outputs would.
        if first is None or not (isinstance(layer, keras.Model) or weights_of(layer)):
            return stock(layer, *args, **kw)
        if self._has_jacobian or in_control_flow(self._graph):
            _tell_of_whole_batch(layer, "is called in a loop, a branch or a step with a Jacobian")
            return stock(layer, *args, **kw)
        batched = [has_rows(x) and x.shape[:1].as_list() == first.shape[:1] for x in given]
        outlines = []

        def call(tensors: Tensors) -> Tensors:
            values = dict(zip(places, reattached(places, tensors)))
            flat = [values.get(place, leaf) for place, leaf in enumerate(leaves)]
            arguments, options = tf.nest.pack_sequence_as([args, kw], flat)
            outputs = stock(layer, *arguments, **options)
            outlines.append(tf.nest.map_structure(lambda _: 0, outputs))
            return with_attachments(outputs)

        kinds = [(x.dtype, x.shape.rank) if _is_tensor(x) else x for x in (*leaves, *given)]
        key = repr([id(layer), batched, kinds])
        with replaced(self, "is_dividing", True):
            if key not in self._analyses:
                self._analyses[key] = self._analyse(layer, call, given, batched)
            if (analysis := self._analyses[key]).gives_rows:
                outputs = self._divided(layer, call, given, batched, analysis)
                return reattached(outlines[-1], outputs)
        return stock(layer, *args, **kw)

    def _analyse(
        self,
        layer: keras.layers.Layer,
        call: Callable[[Tensors], Tensors],
        given: Tensors,
        batched: Sequence[bool],
    ) -> Analysis:
        def without_losses(tensors: Tensors) -> Tensors:
            outputs = call(tensors)  # An added loss has no rows, and so rules the division out.
            return [*outputs, *losses_of_last_call(layer)]

        analysis = Analysis(without_losses, given, layer, self._division.local_statistics, batched)
        if not analysis.gives_rows:
            _tell_of_whole_batch(layer, "may not take its examples one by one")
        return analysis

    def _divided(
        self,
        layer: keras.layers.Layer,
        call: Callable[[Tensors], Tensors],
        given: Tensors,
        batched: Sequence[bool],
        analysis: Analysis,
    ) -> Tensors:
        count, *others = (count_rows(x) for x, is_cut in zip(given, batched) if is_cut)
        for other in others:
            tf.debugging.assert_equal(other, count, f"The inputs of {layer.name} differ in rows.")
        start, mine = part_of(count, size(), rank())
        passes = tf.clip_by_value(-(-count // size()), 1, self._division.micro_batches)
        key = self._keys.new_key()
        dividing = functools.partial(replaced, self, "is_dividing", True)

        def micro_batch(tensors: Tensors, number: int | tf.Tensor) -> Tensors:
            offset, rows = part_of(mine, passes, number)
            part = [
                cut_or_filler(x, start + offset, rows) if is_cut else x
                for x, is_cut in zip(tensors, batched)
            ]
            draws = self._draws.keyed(key + tf.cast([number, 0], tf.int64))
            with dividing(), draws, one_pass(layer, tf.sign(rows), self._division):
                return cut(call(part), 0, rows)

        if self._division.micro_batches == 1:
            outputs = micro_batch(given, 0)
        else:
            outputs = _recomputed(micro_batch, given, mine, passes, analysis, dividing)

        def whole(part: tf.Tensor) -> tf.Tensor:
            spread = padded(widened(part), start, count - start - mine)
            total = tf.cast(sum_over_ranks("gathering a layer's outputs", spread), part.dtype)
            rows = next(x.shape[0] for x, is_cut in zip(given, batched) if is_cut)
            return tf.ensure_shape(total, [rows, *part.shape[1:]])

        return [None if part is None else whole(part) for part in outputs]


def _recomputed(
    micro_batch: Callable[[Tensors, tf.Tensor], Tensors],
    given: Tensors,
    rows: tf.Tensor,
    passes: tf.Tensor,
    analysis: Analysis,
    dividing: Callable[[], ContextManager[None]],
) -> Tensors:
    """Gradient caching: no activations are kept, and the backward pass computes each again."""
    variables, shapes = analysis.variables, {}
    before = [variable.read_value() for variable in variables]
    trained = [place for place, x in enumerate(variables) if x.dtype.is_floating]
    inputs = [x for x in tf.nest.flatten(given, expand_composites=True) if _is_float(x)]

    def forward(number: tf.Tensor, arrays: dict[int, tf.TensorArray]) -> list[object]:
        outputs = micro_batch(given, number)
        shapes.update({place: [None, *outputs[place].shape[1:]] for place in arrays})
        return [number + 1, {place: x.write(number, outputs[place]) for place, x in arrays.items()}]

    arrays = {
        place: tf.TensorArray(x.dtype, passes, infer_shape=False)
        for place, x in enumerate(analysis.outputs)
        if x is not None
    }
    # An eager tape would keep the activations, and this pauses it.
    with tf.init_scope() if tf.executing_eagerly() else contextlib.nullcontext():
        arrays = _loop(forward, passes, arrays)
        results = {place: tf.ensure_shape(x.concat(), shapes[place]) for place, x in arrays.items()}
    floats = [place for place, x in results.items() if _is_float(x)]

    def backward(*upstream: tf.Tensor) -> Tensors:
        sources = [*inputs, *(variables[place] for place in trained)]
        used: set[int] = set()

        def add(number: tf.Tensor, totals: list[tf.Tensor]) -> list[object]:
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs = micro_batch(given, number)
            seeds = cut(list(map(tf.convert_to_tensor, upstream)), *part_of(rows, passes, number))
            with dividing():
                found = tape.gradient([outputs[place] for place in floats], sources, seeds)
            used.update(place for place, x in enumerate(found) if x is not None)
            return [number + 1, list(map(_added, totals, found))]

        # The step may have changed a weight since, and statistics must not move a second time.
        now = [variable.read_value() for variable in variables]
        _assign(variables, before)
        totals = _loop(add, passes, list(map(tf.zeros_like, sources)))
        _assign(variables, now)
        return [total if place in used else None for place, total in enumerate(totals)]

    values = [tf.stop_gradient(results[place]) for place in floats]
    link = tf.custom_gradient(lambda *_: (list(map(tf.identity, values)), backward))
    results.update(zip(floats, link(*inputs, *(before[place] for place in trained))))
    return [results.get(place) for place in range(len(analysis.outputs))]


def _loop(body: Callable[..., list[object]], passes: tf.Tensor, state: object) -> Any:
    return tf.while_loop(lambda n, _: n < passes, body, [0, state], parallel_iterations=1)[1]


def _added(total: tf.Tensor, gradient: tf.Tensor | tf.IndexedSlices | None) -> tf.Tensor:
    if gradient is None:
        return total
    return tf.ensure_shape(total + tf.convert_to_tensor(gradient), total.shape)


def _assign(variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value, read_value=False)


def _is_tensor(thing: object) -> bool:
    return isinstance(thing, (tf.Tensor, tf.RaggedTensor, tf.SparseTensor))


def _is_float(tensor: tf.Tensor | None) -> bool:
    return tensor is not None and tensor.dtype.is_floating


def _refuse_collective(stock: object, operation: str, *_: object) -> None:
    raise HvdRasaError(
        f"The step calls {operation}, but on input from shard() it has the whole batch already. "
        "Remove that call."
    )


def _tell_of_whole_batch(layer: keras.layers.Layer, cause: str) -> None:
    if rank() == 0:
        _tell_once(f"{type(layer).__name__} {cause}, so every rank runs it on the whole batch")


_tell_once = functools.lru_cache(maxsize=None)(logger.info)
