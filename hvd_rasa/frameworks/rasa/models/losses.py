"""Rasa's losses, each with its slope. They look across examples, and so see the whole batch.

A model's `encode` puts rows into their slots of one matrix for each term of the loss. A term may
cover only a part of the rows, so that ranks can divide it. Its `weights` average the loss over the
whole batch, and its `shares` the accuracy. Only the filler of a compiled step has no share.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Dict, List, NamedTuple, Tuple, Union

import numpy as np

from hvd_rasa.frameworks.rasa.models.inputs import Size, Step
from hvd_rasa.frameworks.rasa.models.ops import Array, Crf, LossOps, Ops, Tensor
from hvd_rasa.kernels.draws import uniform

Encoded = Dict[str, List[Tuple[Tensor, Array]]]  # By term: rows, and their slots.
Figures = Dict[str, Tuple[Array, Array]]  # By name: a sum, and what it is divided by.
_NEVER = -1e9  # The similarity of a negative that is none, since it has the right label.


class Part(NamedTuple):
    number: int = 0
    parts: int = 1

    def of(self, count: int) -> np.ndarray:
        return np.arange(count * self.number // self.parts, count * (self.number + 1) // self.parts)


def negatives(key: int, rows: np.ndarray, each: int, *counts: int) -> list[np.ndarray]:
    """For each of the `counts`, so many numbers below it for each of the rows."""
    draws = uniform(key, rows, each * len(counts))
    return [(draws[:, at :: len(counts)] * x).astype(np.int64) for at, x in enumerate(counts)]


@dataclass(frozen=True)
class Margin:
    positive: float
    negative: float
    takes_closest: bool
    scale: float


@dataclass(frozen=True)
class Similarity:
    """The settings of Rasa's `DotProductLoss`."""

    loss_name: str
    accuracy_name: str
    width: int
    negatives: int
    is_cosine: bool
    scales_loss: bool
    constrains: bool
    margin: Margin | None
    use: int

    def prepare(self, ops: Ops, embeddings: Tensor) -> Tensor:
        return ops.unit_length(embeddings) if self.is_cosine else embeddings

    def ranking(
        self,
        step: Step,
        part: Part,
        ids: np.ndarray,
        positives: np.ndarray,
        candidate_ids: np.ndarray,
        first_candidate: int,
        weights: np.ndarray | None = None,
    ) -> Ranking:
        """The inputs, with their labels' `ids`, have the first slots. The slots of those labels
        are the `positives`. All that negative labels are drawn from come last."""
        rows, each = part.of(len(ids)), self.negatives
        inputs, labels = negatives(step.key_for(self.use), rows, each, len(ids), len(candidate_ids))
        own, label = ids[rows, None], positives[rows, None]
        inputs[ids[inputs] == own] = -1
        labels = np.where(candidate_ids[labels] == own, -1, labels + first_candidate)
        left = np.concatenate([rows[:, None], label] * 2, axis=1)
        shares = np.full((len(rows), 1), 1 / max(len(ids), 1), np.float32)
        return Ranking(
            self,
            Size(first_candidate + len(candidate_ids)),
            left.repeat([each + 1, each, each, each], axis=1),
            np.concatenate([label, labels, inputs, inputs, labels], axis=1),
            shares if weights is None else weights[rows, None].astype(np.float32),
            shares,
        )

    def label_sets(self, step: Step, part: Part, ids: np.ndarray, count: int) -> LabelSets:
        """`ids` has each input's right labels, padded with -1. All labels follow the inputs."""
        rows = part.of(len(ids))
        (drawn,), own = negatives(step.key_for(self.use), rows, self.negatives, count), ids[rows]
        right = np.concatenate([np.maximum(own, 0), drawn], axis=1)
        is_real = np.concatenate([own >= 0, drawn >= 0], axis=1)
        is_true = (right[:, :, None] == own[:, None]).any(axis=2) | ~is_real
        return LabelSets(
            self,
            Size(len(ids) + count),
            rows[:, None].repeat(right.shape[1], axis=1),
            right + len(ids),
            is_true.astype(np.float32),
            (is_real / is_real.sum(axis=1, keepdims=True) / len(ids)).astype(np.float32),
            np.full((len(rows), 1), 1 / len(ids), np.float32),
        )


class Ranking(NamedTuple):
    """Each input is to be nearer to its label than to the negatives.

    A row pairs the input with its label and with other labels, the label with other inputs, the
    input with those, and the label with the other labels.
    """

    settings: Similarity
    height: Size
    left: Array
    right: Array
    weights: Array
    shares: Array

    @property
    def width(self) -> int:
        return self.settings.width

    def descend(self, ops: LossOps, whole: Tensor) -> tuple[Array, Figures]:
        """Returns this part of the loss, and of the figures that are logged."""
        xp, settings, each = ops.maths, self.settings, self.settings.negatives
        products, backward = ops.similarities(whole, self.left, self.right)
        # Stock counts the padding of a dialogue as right, since it makes its products zero.
        sims = xp.where(self.right < 0, _NEVER, products * xp.sign(self.weights))
        is_right = sims[:, :1] >= xp.max(sims[:, : 1 + each], axis=1, keepdims=True)
        if settings.margin:
            losses, slopes = _margin(xp, sims, each, settings.margin)
            weights = self.weights
        else:
            losses, slopes = _cross_entropy(xp, sims, each, settings.constrains)
            weights = self.weights * _scales(ops, losses, self.shares, settings.scales_loss)
        backward(slopes * weights)
        loss, count = xp.sum(losses * weights), xp.sum(self.shares)
        right = xp.sum(xp.where(is_right, self.shares, 0.0))
        return loss, {settings.loss_name: (loss, count), settings.accuracy_name: (right, count)}


def _cross_entropy(xp: Any, sims: Array, each: int, constrains: bool) -> tuple[Array, Array]:
    columns = np.arange(1 + 4 * each)
    is_label = (columns == 0).astype(np.float32)
    logits = xp.where(columns > 2 * each, _NEVER, sims) if constrains else sims
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    powers = xp.exp(logits)
    total = xp.sum(powers, axis=1, keepdims=True)
    losses, slopes = xp.log(total) - logits[:, :1], powers / total - is_label
    if not constrains:
        return losses, slopes
    more, steeper = _sigmoid_loss(xp, sims, is_label)
    return losses + xp.sum(more, axis=1, keepdims=True) / len(columns), slopes + steeper / len(
        columns
    )


def _sigmoid_loss(xp: Any, logits: Array, targets: Array) -> tuple[Array, Array]:
    small = xp.exp(-xp.abs(logits))
    losses = xp.maximum(logits, 0.0) - logits * targets + xp.log1p(small)
    return losses, xp.where(logits < 0, small, 1.0) / (1 + small) - targets


def _margin(xp: Any, sims: Array, each: int, margin: Margin) -> tuple[Array, Array]:
    losses = xp.maximum(margin.positive - sims[:, :1], 0.0)
    slopes = [-xp.sign(losses)]
    for kind in range(4):
        excess = xp.maximum(margin.negative + sims[:, 1 + kind * each : 1 + (kind + 1) * each], 0.0)
        counts = xp.sign(excess)
        if kind or margin.takes_closest:
            counts = xp.where(excess < xp.max(excess, axis=1, keepdims=True), 0.0, counts)
            counts = counts / xp.maximum(xp.sum(counts, axis=1, keepdims=True), 1.0)
        slopes.append(counts * (margin.scale if kind else 1))
        losses = losses + xp.sum(excess * slopes[-1], axis=1, keepdims=True)
    return losses, xp.concatenate(slopes, axis=1)


def _scales(ops: LossOps, losses: Array, shares: Array, is_wanted: bool) -> Array:
    """Rasa's `scale_loss` begins once anything in the batch is more likely right than wrong."""
    if not is_wanted:
        return 1.0
    xp = ops.maths
    chances = xp.exp(-losses)
    is_on = ops.anywhere(xp.any((chances > 0.5) & (shares > 0)))
    return xp.where(is_on, xp.square(xp.square(2 - 2 * chances)), 1.0)


class LabelSets(NamedTuple):
    """Each input has several right labels, and each pair is judged by itself."""

    settings: Similarity
    height: Size
    left: Array
    right: Array
    targets: Array
    weights: Array
    shares: Array

    @property
    def width(self) -> int:
        return self.settings.width

    def descend(self, ops: LossOps, whole: Tensor) -> tuple[Array, Figures]:
        xp, settings = ops.maths, self.settings
        sims, backward = ops.similarities(whole, self.left, self.right)
        losses, slopes = _sigmoid_loss(xp, sims, self.targets)
        weights = self.weights * _scales(ops, losses, self.shares, settings.scales_loss)
        backward(slopes * weights)
        loss, count = xp.sum(losses * weights), xp.sum(self.shares)
        right = xp.sum(self.weights * xp.where(sims > 0, self.targets, 1 - self.targets))
        return loss, {settings.loss_name: (loss, count), settings.accuracy_name: (right, count)}


class Likelihoods(NamedTuple):
    """Those that a CRF gives to the right tags of each text."""

    layer: Crf
    height: Size
    rows: Array
    shares: Array

    @classmethod
    def of(cls, layer: Crf, count: int, part: Part) -> Likelihoods:
        rows = part.of(count)
        return cls(layer, Size(count), rows, np.full((len(rows), 1), 1 / max(count, 1), np.float32))

    @property
    def width(self) -> int:
        return 1

    def descend(self, ops: LossOps, whole: Tensor) -> tuple[Array, Figures]:
        likelihoods, backward = ops.read(whole, self.rows)
        weights = self.shares * _scales(ops, -likelihoods, self.shares, self.layer.scales_loss)
        backward(-weights)
        loss = -ops.maths.sum(likelihoods * weights)
        return loss, {f"{self.layer.name[0]}_loss": (loss, ops.maths.sum(self.shares))}


Term = Union[Ranking, LabelSets, Likelihoods]
