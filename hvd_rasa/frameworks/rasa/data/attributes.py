"""Turns Rasa's featurised examples into what the models in `models/` read."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np
import scipy.sparse
from rasa.core.policies.ted_policy import DIALOGUE, LENGTH
from rasa.shared.nlu.constants import ENTITIES, ENTITY_TAGS, TEXT
from rasa.utils.tensorflow.constants import IDS, LABEL, MASK, SENTENCE, SEQUENCE

from hvd_rasa.batching.ragged import Spans, Sparse
from hvd_rasa.frameworks.rasa.data.dataset import Examples, MatrixColumn, PlainColumn
from hvd_rasa.frameworks.rasa.models.diet import Messages
from hvd_rasa.frameworks.rasa.models.inputs import Attribute, Matrix
from hvd_rasa.frameworks.rasa.models.ted import Dialogues


def messages_of(examples: Examples, labels: Examples, has_language_model: bool) -> Messages:
    text = attribute_of([examples], TEXT)
    if has_language_model:
        text = replace(text, identities=_identities(text.by_token))
    lengths, tags = text.tokens.sizes[text.items], {}
    for (attribute, kind, _), column in examples.columns.items():
        if attribute == ENTITIES and kind != MASK and isinstance(column, MatrixColumn):
            tags[kind] = np.zeros(text.tokens.sizes.sum(), np.int64)
            found = _rows(column, _numbers(column, examples), lengths)
            tags[kind][text.tokens.elements(text.items)] = found[:, 0]
    ids = examples.columns.get((LABEL, IDS, 0))
    if not isinstance(ids, PlainColumn):
        return Messages(text, tags, np.zeros(0, np.int64), None)
    return Messages(
        text, tags, ids.values[:, 0].astype(np.int64), attribute_of([examples, labels], LABEL)
    )


def dialogues_of(examples: Examples, labels: Examples | None, has_max_history: bool) -> Dialogues:
    """With no `labels` they are to be predicted, and so are the entities of each latest turn."""
    lengths = examples.columns[DIALOGUE, LENGTH, 0]
    assert isinstance(lengths, PlainColumn)
    turns = Spans.of(lengths.values.astype(np.int64))
    attributes = {**attributes_of(examples), **(attributes_of(labels) if labels else {})}
    ids = _values(examples, LABEL, IDS) if labels else np.zeros(examples.count)
    is_tagged, tags = np.zeros(turns.sizes.sum(), bool), np.zeros((0, 1))
    sizes = np.zeros(len(is_tagged), np.int64)
    column = examples.columns.get((ENTITY_TAGS, IDS, 0))
    if column or (not labels and TEXT in attributes):
        text, ends = attributes[TEXT], turns.starts + turns.sizes - 1
        is_tagged[ends if has_max_history or not labels else slice(None)] = True
        is_tagged &= text.items >= 0
        sizes[is_tagged] = text.tokens.sizes[text.items[is_tagged]]
        tags = np.zeros((sizes.sum(), 1))
    if isinstance(column, MatrixColumn):
        tags = _rows(column, _numbers(column, examples), sizes[is_tagged])
    ids = ids.astype(np.int64).reshape(examples.count if has_max_history else len(ids), -1)
    count = labels.count if labels else 0
    return Dialogues(
        turns, attributes, count, ids, is_tagged, tags[:, 0].astype(np.int64), Spans.of(sizes)
    )


def attributes_of(source: Examples) -> dict[str, Attribute]:
    """Those of a policy's turns, or of its labels. Each may lack any of them."""
    attributes = {}
    for name, kind, index in source.columns:
        if (kind, index) == (SENTENCE, 0) and name != ENTITY_TAGS:
            found, is_present = attribute_of([source], name), _values(source, name, MASK) > 0
            items = np.full(len(is_present), -1)
            items[is_present] = found.items
            attributes[name] = replace(found, items=items)
    return attributes


def attribute_of(sources: Sequence[Examples], name: str) -> Attribute:
    """Its `items` cover all the matrices of each source in turn."""
    items, lengths, parts, count = [], [], [], 0
    for source in sources:
        columns = [
            (kind, column)
            for (attribute, kind, _), column in source.columns.items()
            if attribute == name
            and kind in (SEQUENCE, SENTENCE)
            and isinstance(column, MatrixColumn)
        ]
        numbers = np.stack([_numbers(column, source) for _, column in columns], axis=1)
        distinct, item = np.unique(numbers, axis=0, return_inverse=True)
        by_token = [
            x.matrices.heights[n] for (kind, x), n in zip(columns, distinct.T) if kind == SEQUENCE
        ]
        heights = {
            SEQUENCE: np.max([0 * distinct[:, 0], *by_token], axis=0),
            SENTENCE: np.ones(len(distinct), int),
        }
        parts.append(
            {
                wanted: [
                    _rows(x, n, heights[kind])
                    for (kind, x), n in zip(columns, distinct.T)
                    if kind == wanted
                ]
                for wanted in heights
            }
        )
        items.append(item + count)
        lengths.append(heights[SEQUENCE])
        count += len(distinct)
    by_token, by_sentence = (
        [_joined(x) for x in zip(*(part[kind] for part in parts))] for kind in (SEQUENCE, SENTENCE)
    )
    tokens = Spans.of(np.concatenate(lengths))
    return Attribute(np.concatenate(items), tokens, by_token, by_sentence)


def _numbers(column: MatrixColumn, source: Examples) -> np.ndarray:
    return column.matrices_of(np.arange(source.count))


def _values(source: Examples, name: str, kind: str) -> np.ndarray:
    """Of a column that has one number in each row."""
    column = source.columns[name, kind, 0]
    assert isinstance(column, MatrixColumn)
    numbers = _numbers(column, source)
    return _rows(column, numbers, column.matrices.heights[numbers])[:, 0]


def _rows(column: MatrixColumn, numbers: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Those matrices end to end, sparse if they are. Each is cut or padded to its height."""
    stacked, spans = column.matrices.stacked(), Spans.of(column.matrices.heights)
    rows = Spans(spans.starts[numbers], heights).elements(np.arange(len(numbers)))
    is_padding = rows >= (spans.starts + spans.sizes)[numbers].repeat(heights)
    if is_padding.any():
        blank = np.zeros((1, stacked.shape[1]), np.float32)
        if scipy.sparse.issparse(stacked):
            stacked = scipy.sparse.vstack([stacked, scipy.sparse.csr_matrix(blank)], "csr")
        else:
            stacked = np.vstack([stacked, blank])
        rows[is_padding] = stacked.shape[0] - 1
    return stacked if np.array_equal(rows, np.arange(stacked.shape[0])) else stacked[rows]


def _joined(parts: Sequence[np.ndarray]) -> Matrix:
    if scipy.sparse.issparse(parts[0]):
        return Sparse.of(scipy.sparse.vstack(parts, "csr") if len(parts) > 1 else parts[0])
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _identities(by_token: Sequence[Matrix]) -> np.ndarray:
    """As in stock, tokens are equal if their first dense features are, or else their sparse
    ones."""
    features = next((x for x in by_token if isinstance(x, np.ndarray)), by_token[0])
    if isinstance(features, Sparse):
        matrix = features.values, features.columns, features.starts
        sparse = scipy.sparse.csr_matrix(matrix, (len(features.starts) - 1, features.width))
        return sparse @ np.random.default_rng(0).random(features.width)
    return np.unique(features.view(f"V{features.strides[0]}"), return_inverse=True)[1]
