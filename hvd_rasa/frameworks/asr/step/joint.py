"""A transducer's joint network and its loss in one, so that the logits never exist as a whole.

Both passes work through a list of the lattice's nodes in chunks, and the backward pass computes a
chunk's logits again.
"""

from __future__ import annotations

from typing import Callable, ContextManager, NamedTuple, Sequence

import tensorflow as tf
from tensorflow_asr.losses.rnnt_loss import RnntLoss
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.models.transducer.base_transducer import Transducer, TransducerJoint
from tensorflow_asr.schemas import TrainLabel, TrainOutput

from hvd_rasa.frameworks.asr.step.losses import Paths, first, paths_through, real_nodes
from hvd_rasa.frameworks.asr.step.stock_layers import is_stock, keeps_methods, kept_apart
from hvd_rasa.util.patching import replaced

# The most logits and nodes in a chunk. A CPU wants them in its cache, and a GPU wants few kernels.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = (1 << 19, 1 << 10), (1 << 25, 1 << 14)
# Every path visits each frame and each label, so a node less likely than this is lost in the
# rounding of their sums.
_UNLIKELY = 1e-7


class _Lattice(NamedTuple):
    encoded: tf.Tensor  # As [clip, frame, unit].
    predicted: tf.Tensor  # As [clip, labels emitted so far, unit].
    weights: Sequence[tf.Tensor]  # The last two are the vocabulary's kernel and bias.
    labels: tf.Tensor  # The next label, in each column.
    frames: tf.Tensor
    label_counts: tf.Tensor


class _Chunk(NamedTuple):
    nodes: tf.Tensor
    frames: tf.Tensor  # These two count on from one clip to the next.
    columns: tf.Tensor
    encoded: tf.Tensor
    predicted: tf.Tensor
    moves: tf.Tensor  # The places of the blank and of the next label in the flattened logits.


def can_fuse(model: BaseModel) -> bool:
    """A subclass that has its own loss, or its own forward pass, may need the logits."""
    return (
        isinstance(model, Transducer)
        and keeps_methods(model, Transducer, "call", "tfasr_compute_loss", "compute_loss")
        and type(model.tfasr_loss) is RnntLoss
        and type(model.joint_net) is TransducerJoint
        and is_stock(model.joint_net)
    )


def deferring_logits(joint: TransducerJoint) -> ContextManager[None]:
    """Meanwhile, the model's `logits` are the two tensors that its joint would merge."""

    def project(inputs: Sequence[tf.Tensor], training: bool = False) -> Sequence[tf.Tensor]:
        encoded, predicted = inputs
        return (
            joint.ffn_enc(encoded) if joint.prejoint_encoder_linear else encoded,
            joint.ffn_pred(predicted) if joint.prejoint_prediction_linear else predicted,
        )

    return replaced(joint, "call", project)


class FusedJoint:
    def __init__(self, joint: TransducerJoint, on_cpu: bool, xla: bool) -> None:
        self._joint, vocabulary = joint, joint.ffn_out.units
        layers = [joint.ffn, joint.ffn_out] if joint.postjoint_linear else [joint.ffn_out]
        self._variables = [x.value for layer in layers for x in (layer.kernel, layer.bias)]
        logits, most_nodes = _CHUNK_ON_CPU if on_cpu else _CHUNK_ON_GPU
        self._nodes = max(64, min(logits // vocabulary, most_nodes))
        # Outside XLA, a GPU would have to send the number of likely nodes to the host.
        self._skips_unlikely = on_cpu or xla
        compiled = tf.function(autograph=False, jit_compile=True) if xla else kept_apart
        self._passes = compiled(self._forward), compiled(self._backward)

    def losses(self, targets: TrainLabel, outputs: TrainOutput) -> tf.Tensor:
        """`outputs` are those of `deferring_logits`."""
        forward, backward = self._passes
        labels = tf.cast(tf.pad(targets.labels, [[0, 0], [0, 1]]), tf.int64)
        sizes = labels, outputs.logits_length, targets.labels_length

        @tf.custom_gradient
        def fused(
            encoded: tf.Tensor, predicted: tf.Tensor, *weights: tf.Tensor
        ) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
            # Or else the tape would have the loop keep every chunk's logits.
            given = tf.nest.map_structure(tf.stop_gradient, (encoded, predicted, weights))
            lattice = _Lattice._make((*given, *sizes))
            paths = forward(lattice)
            return paths.losses, lambda upstream: backward(lattice, paths, upstream)

        return fused(*outputs.logits, *map(tf.convert_to_tensor, self._variables))

    def _forward(self, lattice: _Lattice) -> Paths:
        real, count = _real(lattice)
        nodes, places = self._listed(real)

        def score(number: tf.Tensor, found: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            chunk = self._chunk(lattice, nodes[number])
            hidden = self._hidden(chunk.encoded, chunk.predicted, lattice.weights)
            logits = _dense(hidden, *lattice.weights[-2:])
            moves = tf.gather(tf.reshape(logits, [-1]), chunk.moves)
            # A move's own softmax may underflow, but that of the likeliest token cannot.
            top, share = (tf.reduce_max(x, 1, True) for x in (logits, tf.nn.softmax(logits)))
            return number + 1, found.write(number, moves - top + tf.math.log(share))

        start = tf.TensorArray(tf.float32, tf.shape(nodes)[0], element_shape=[self._nodes, 2])
        _, found = self._loop(score, count, start)
        blank, label = tf.unstack(tf.gather(tf.reshape(found.stack(), [-1, 2]), places), axis=-1)
        return paths_through(blank, label, lattice.frames, lattice.label_counts)

    def _backward(self, lattice: _Lattice, paths: Paths, upstream: tf.Tensor) -> list[tf.Tensor]:
        wanted, count = _real(lattice)
        if self._skips_unlikely:
            # A NaN must reach the gradient. TensorFlow's optimiser would lose it from `~(a < b)`.
            visits = paths.by_blank + paths.by_label
            wanted &= (visits >= _UNLIKELY) | tf.math.is_nan(visits)
            count = tf.reduce_sum(tf.cast(wanted, tf.int32))
        nodes, _ = self._listed(wanted)
        taken = tf.stack([paths.by_blank, paths.by_label], -1) * upstream[:, None, None, None]
        taken = tf.reshape(taken, [-1, 2])
        *inner, kernel, bias = lattice.weights

        def add(number: tf.Tensor, sums: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            chunk = self._chunk(lattice, nodes[number])
            sources = [chunk.encoded, chunk.predicted, *inner]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                hidden = self._hidden(chunk.encoded, chunk.predicted, inner)
            listed = tf.cast(first(count - number * self._nodes, self._nodes), tf.float32)
            moves = tf.gather(taken, chunk.nodes) * listed[:, None]
            softmax = tf.nn.softmax(_dense(hidden, kernel, bias))
            flat = tf.reshape(softmax * tf.reduce_sum(moves, 1, keepdims=True), [-1])
            flat = tf.tensor_scatter_nd_sub(flat, chunk.moves[..., None], moves)
            of_logits = tf.reshape(flat, softmax.shape)
            of_hidden = tf.matmul(of_logits, kernel, transpose_b=True)
            of_encoded, of_predicted, *of_weights = tape.gradient(hidden, sources, of_hidden)
            of_weights += [tf.matmul(hidden, of_logits, True), tf.reduce_sum(of_logits, 0)]
            return number + 1, [
                tf.tensor_scatter_nd_add(sums[0], chunk.frames[:, None], of_encoded),
                tf.tensor_scatter_nd_add(sums[1], chunk.columns[:, None], of_predicted),
                *map(tf.add, sums[2:], of_weights),
            ]

        given = [lattice.encoded, lattice.predicted, *lattice.weights]
        zeros = [tf.zeros_like(x) for x in (*map(_as_rows, given[:2]), *given[2:])]
        _, sums = self._loop(add, count, zeros)
        return [tf.reshape(total, tf.shape(x)) for total, x in zip(sums, given)]

    def _loop(self, body: Callable[..., object], count: tf.Tensor, start: object) -> tf.Tensor:
        chunks = (count + self._nodes - 1) // self._nodes
        # One chunk at a time, or several chunks' logits would be in memory.
        return tf.while_loop(lambda at, _: at < chunks, body, (0, start), parallel_iterations=1)

    def _listed(self, marked: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The marked nodes' numbers, as [chunk, node], and each one's place in that list.

        The list has room for all nodes, since XLA needs shapes that do not depend on values.
        """
        flags = tf.cast(tf.reshape(marked, [-1]), tf.int64)
        size, places = tf.size(flags, tf.int64), tf.cumsum(flags, exclusive=True)
        room = size + -size % self._nodes
        nodes = tf.scatter_nd(places[:, None], tf.range(size) * flags, [room])
        return tf.reshape(nodes, [-1, self._nodes]), tf.reshape(places, tf.shape(marked))

    def _chunk(self, lattice: _Lattice, nodes: tf.Tensor) -> _Chunk:
        length, width = (tf.shape(x, tf.int64)[1] for x in (lattice.encoded, lattice.predicted))
        frames = nodes // width
        columns = frames // length * width + nodes % width
        blanks = tf.range(self._nodes, dtype=tf.int64) * self._joint.ffn_out.units
        labels = blanks + tf.gather(tf.reshape(lattice.labels, [-1]), columns)
        encoded = tf.gather(_as_rows(lattice.encoded), frames)
        predicted = tf.gather(_as_rows(lattice.predicted), columns)
        return _Chunk(nodes, frames, columns, encoded, predicted, tf.stack([blanks, labels], 1))

    def _hidden(
        self, encoded: tf.Tensor, predicted: tf.Tensor, weights: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        joint = self._joint
        merged = encoded + predicted if joint.joint.joint_mode == "add" else encoded * predicted
        if joint.postjoint_linear:
            merged = _dense(merged, *weights[:2])
        return joint.activation.activation(merged)


def _real(lattice: _Lattice) -> tuple[tf.Tensor, tf.Tensor]:
    """Marks the real nodes, and counts them from the lengths, which the host has."""
    like = lattice.encoded[:, :, None, 0] + lattice.predicted[:, None, :, 0]
    count = tf.reduce_sum(lattice.frames * (lattice.label_counts + 1))
    return real_nodes(like, lattice.frames, lattice.label_counts), count


def _dense(rows: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(tf.matmul(rows, kernel), bias)


def _as_rows(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, values.shape[-1]])
