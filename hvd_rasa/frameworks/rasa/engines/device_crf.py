"""A linear-chain CRF in TensorFlow operations, without a tokens x tags x tags tensor.

A step of the forward-backward algorithm is one matrix product, which serves both directions. It
works on rescaled probabilities, and the same product gives the number to rescale them by.
"""

from __future__ import annotations

import itertools
from typing import Callable, NamedTuple, Tuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import optimization_barrier

# In a compiled loop a GPU waits for the host at each turn, so up to this many are unrolled.
_LONGEST_UNROLLED = 72
# With transitions further apart than this, their exponentials would underflow float32.
_WIDEST_RANGE = 70.0
# Up to this many products, one kernel for a whole step should take no longer than two launches.
_MOST_FUSED = 1 << 22
Pair = Tuple[tf.Tensor, tf.Tensor]


class Tagging(NamedTuple):
    """Padded sequences, whose padding has tag 0."""

    logits: tf.Tensor
    tags: tf.Tensor
    mask: tf.Tensor
    transitions: tf.Tensor


def log_likelihood(tagging: Tagging, unroll: bool) -> tf.Tensor:
    """Of each sequence. It is NaN, and never merely wrong, for transitions out of range.

    Only what XLA compiles may `unroll`.
    """
    tags, count = tf.transpose(tagging.tags), tagging.logits.shape[-1]
    mask = tf.cast(tf.transpose(tagging.mask), tf.float32)
    real, truth = mask[:, :, None], tf.one_hot(tags, count)

    @tf.custom_gradient
    def likelihoods(
        by_sequence: tf.Tensor, transitions: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], Pair]]:
        logits, top = tf.transpose(by_sequence, [1, 0, 2]), tf.reduce_max(transitions)
        spread, moves = top - tf.reduce_min(transitions), tf.exp(transitions - top)
        # A message is at least exp(-spread), so with this its product with the best tag's is 1.
        shifts = tf.reduce_max(logits, axis=-1, keepdims=True) - spread
        emitted = tf.exp(logits - shifts)
        arriving, returning = _messages(emitted, real, moves, unroll)
        alphas = arriving * emitted
        totals = tf.reduce_sum(alphas, axis=-1, keepdims=True)
        moved = tf.gather(tf.reshape(transitions, [-1]), tags[:-1] * count + tags[1:]) - top
        terms = tf.reduce_sum(logits * truth, axis=-1) - (tf.math.log(totals) + shifts)[..., 0]
        is_lost = spread > _WIDEST_RANGE
        result = tf.reduce_sum((terms + tf.pad(moved, [[1, 0], [0, 0]])) * mask, axis=0)
        result *= tf.where(is_lost, float("nan"), 1.0)

        def gradient(upstream: tf.Tensor) -> Pair:
            weights = real * tf.where(is_lost, float("nan"), upstream)[:, None]
            ahead = emitted * returning / tf.reduce_sum(alphas * returning, axis=-1, keepdims=True)
            ahead *= weights
            pairs = [tf.reshape(x, [-1, count]) for x in ((alphas / totals)[:-1], ahead[1:])]
            true_pairs = tags[:-1] * count + tags[1:]
            seen = tf.math.unsorted_segment_sum(weights[1:, :, 0], true_pairs, count * count)
            expected = moves * tf.matmul(*pairs, transpose_a=True)
            dlogits = tf.transpose(truth * weights - arriving * ahead, [1, 0, 2])
            return dlogits, tf.reshape(seen, [count, count]) - expected

        return result, gradient

    return likelihoods(tagging.logits, tagging.transitions)


def _messages(emitted: tf.Tensor, real: tf.Tensor, moves: tf.Tensor, unroll: bool) -> Pair:
    """Those that reach each token from the one before it, and from the one after it."""
    # A row for each tag that is reached, and a row of ones, which adds up the message that is sent.
    both_ways = tf.pad(
        tf.stack([tf.transpose(moves), moves]), [[0, 0], [0, 1], [0, 0]], constant_values=1
    )
    is_fused = unroll and emitted.shape[1] * both_ways.shape.num_elements() <= _MOST_FUSED
    if is_fused:  # Or else XLA would compute it afresh for each product.
        (both_ways,) = optimization_barrier(both_ways)

    def rescaled(products: tf.Tensor, is_sent: tf.Tensor) -> tf.Tensor:
        return tf.where(is_sent > 0, products[..., :-1] * (1 / products[..., -1:]), 1.0)

    def pass_on(products: tf.Tensor, token: Pair) -> tf.Tensor:
        scores, is_sent = token
        sent = rescaled(products, is_sent) * scores
        if is_fused:
            return tf.reduce_sum(sent[:, :, None] * both_ways[:, None], axis=-1)
        return tf.matmul(sent, both_ways, transpose_b=True)

    scores, real = (tf.stack([x, tf.reverse(x, [0])], axis=1) for x in (emitted, real))
    is_sent = tf.pad(real[:-1], [[1, 0], [0, 0], [0, 0], [0, 0]])
    first = tf.pad(tf.ones_like(scores[0]), [[0, 0], [0, 0], [0, 1]], constant_values=1)
    messages = rescaled(_scan(pass_on, first, (scores, is_sent), unroll), is_sent)
    return messages[:, 0], tf.reverse(messages[:, 1], [0])


def _scan(
    step: Callable[[tf.Tensor, Pair], tf.Tensor],
    first: tf.Tensor,
    items: Pair,
    unroll: bool = False,
) -> tf.Tensor:
    """The state before each of the `items`."""
    length = items[0].shape[0] or tf.shape(items[0])[0]
    if unroll and length <= _LONGEST_UNROLLED:
        earlier = list(zip(*map(tf.unstack, items)))[:-1]
        return tf.stack(list(itertools.accumulate(earlier, step, initial=first)))

    def turn(at: tf.Tensor, state: tf.Tensor, states: tf.TensorArray) -> list[object]:
        following = tf.ensure_shape(step(state, (items[0][at], items[1][at])), first.shape)
        return [at + 1, following, states.write(at, state)]

    # The condition of `tf.scan` would be computed on a GPU, and downloaded at each turn.
    start = [0, first, tf.TensorArray(tf.float32, length, element_shape=first.shape)]
    return tf.while_loop(lambda at, *_: at < length, turn, start)[2].stack()


def best_tags(logits: tf.Tensor, mask: tf.Tensor, transitions: tf.Tensor) -> tf.Tensor:
    """Viterbi decoding of padded sequences. The padding gets tag 0."""
    scores, real = tf.transpose(logits, [1, 0, 2]), tf.cast(tf.transpose(mask), tf.float32)

    def forward(arriving: tf.Tensor, token: Pair) -> tf.Tensor:
        return tf.reduce_max((arriving + token[0])[:, :, None] + transitions, axis=1)

    best = _scan(forward, tf.zeros_like(scores[0]), (scores, real)) + scores

    def back(leaving: tf.Tensor, token: Pair) -> tf.Tensor:
        tags = tf.argmax(token[0] + leaving, axis=-1)
        return tf.gather(tf.transpose(transitions), tags) * token[1][:, None]

    backwards = tf.reverse(best, [0]), tf.reverse(real, [0])
    leaving = tf.reverse(_scan(back, tf.zeros_like(best[0]), backwards), [0])
    return tf.transpose(tf.argmax(best + leaving, axis=-1)) * tf.cast(mask, tf.int64)
