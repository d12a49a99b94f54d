"""A linear-chain CRF in TensorFlow operations, without a tokens x tags x tags tensor.

A step of the forward-backward algorithm is one matrix product, which serves both directions.
"""

from __future__ import annotations

import itertools
from typing import Callable, NamedTuple, Tuple

import tensorflow as tf

# In a compiled loop a GPU waits for the host at each turn, so up to this many are unrolled.
_LONGEST_UNROLLED = 72
# With transitions further apart than this, their exponentials would underflow float32.
_WIDEST_RANGE = 70.0
Pair = Tuple[tf.Tensor, tf.Tensor]


class Tagging(NamedTuple):
    """Padded sequences, whose padding has tag 0."""

    logits: tf.Tensor
    tags: tf.Tensor
    mask: tf.Tensor
    transitions: tf.Tensor


def log_likelihood(tagging: Tagging, unroll: bool) -> tf.Tensor:
    """Of each sequence. It is NaN, and never merely wrong, for transitions out of range."""
    tags, count = tf.transpose(tagging.tags), tagging.logits.shape[-1]
    mask = tf.cast(tf.transpose(tagging.mask), tf.float32)
    real, truth = mask[:, :, None], tf.one_hot(tags, count)

    @tf.custom_gradient
    def likelihoods(
        by_sequence: tf.Tensor, transitions: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], Pair]]:
        logits, top = tf.transpose(by_sequence, [1, 0, 2]), tf.reduce_max(transitions)
        moves = tf.exp(transitions - top)
        both_ways = tf.stack([moves, tf.transpose(moves)])

        def pass_on(message: tf.Tensor, token: Pair) -> tf.Tensor:
            scores, is_real = token
            return tf.math.log(tf.matmul(_scaled(message + scores), both_ways)) * is_real

        tokens = [tf.stack([x, tf.reverse(x, [0])], axis=1) for x in (logits, real)]
        messages = _scan(pass_on, tf.zeros_like(tokens[0][0]), (tokens[0], tokens[1]), unroll)
        arriving, returning = messages[:, 0], tf.reverse(messages[:, 1], [0])
        alphas = arriving + logits
        is_last = mask - tf.pad(mask[1:], [[0, 1], [0, 0]])
        # Each token but the last adds what its message was divided by.
        terms = (tf.reduce_max(alphas, axis=-1) + top) * (mask - is_last)
        terms += tf.reduce_logsumexp(alphas, axis=-1) * is_last
        moved = tf.gather(tf.reshape(transitions, [-1]), tags[:-1] * count + tags[1:])
        scores = (tf.reduce_sum(logits * truth, axis=-1) + tf.pad(moved, [[1, 0], [0, 0]])) * mask
        is_lost = top - tf.reduce_min(transitions) > _WIDEST_RANGE
        result = tf.reduce_sum(scores - terms, axis=0) * tf.where(is_lost, float("nan"), 1.0)

        def gradient(upstream: tf.Tensor) -> Pair:
            weights = real * tf.where(is_lost, float("nan"), upstream)[:, None]
            ahead = _scaled(logits + returning)
            ahead *= weights / tf.reduce_sum(tf.exp(arriving) * ahead, axis=-1, keepdims=True)
            pairs = [tf.reshape(x, [-1, count]) for x in (_scaled(alphas)[:-1], ahead[1:])]
            true_pairs = tags[:-1] * count + tags[1:]
            seen = tf.math.unsorted_segment_sum(weights[1:, :, 0], true_pairs, count * count)
            dlogits = tf.transpose(truth * weights - tf.exp(arriving) * ahead, [1, 0, 2])
            return dlogits, tf.reshape(seen, [count, count]) - moves * tf.matmul(
                *pairs, transpose_a=True
            )

        return result, gradient

    return likelihoods(tagging.logits, tagging.transitions)


def _scaled(logs: tf.Tensor) -> tf.Tensor:
    return tf.exp(logs - tf.reduce_max(logs, axis=-1, keepdims=True))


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
