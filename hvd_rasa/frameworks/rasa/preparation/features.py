"""The same features of messages as stock's, with less work.

Each distinct token is featurised once, and SciPy does not check each of a million small matrices.
Rasa joins a lookup table's entries into one alternation. An entry that is nowhere in a text cannot
match, so each text gets an expression of only the entries that are in it, in their order.
"""

from __future__ import annotations

import copy
import functools
import itertools
import re
from types import SimpleNamespace
from typing import Any, Callable, Dict, Hashable, Iterator, Sequence, Tuple, TypeVar

import numpy as np
import rasa.utils.train_utils
from rasa.nlu.constants import DENSE_FEATURIZABLE_ATTRIBUTES, TOKENS_NAMES
from rasa.nlu.extractors.crf_entity_extractor import CRFEntityExtractor
from rasa.nlu.featurizers.sparse_featurizer import regex_featurizer
from rasa.nlu.featurizers.sparse_featurizer.count_vectors_featurizer import CountVectorsFeaturizer
from rasa.nlu.featurizers.sparse_featurizer.lexical_syntactic_featurizer import (
    LexicalSyntacticFeaturizer,
)
from rasa.nlu.tokenizers.spacy_tokenizer import POS_TAG_KEY
from rasa.nlu.tokenizers.tokenizer import Token
from rasa.nlu.utils import pattern_utils
from rasa.shared.nlu.constants import TEXT
from rasa.shared.nlu.training_data.features import Features
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.utils.tensorflow.data_generator import RasaBatchDataGenerator
from scipy.sparse import coo_matrix, csr_matrix
from sklearn.feature_extraction.text import CountVectorizer

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.graph import nodes
from hvd_rasa.util.patching import Patch, installed, replaced

T = TypeVar("T")
# A lexical feature is a place in the window and a name. Its values are texts.
_Values = Dict[Tuple[int, str], str]
_Columns = Dict[Tuple[int, str], Dict[str, int]]
_EMPTY = vars(coo_matrix((1, 1)))
_ENTRY = re.compile(r"(?:\\.|[^\\|])+", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_FEWEST_ENTRIES = 100  # A smaller table is matched faster as it is.


def patches() -> list[Patch]:
    return [
        Patch(CountVectorsFeaturizer, "process", _count_all_at_once),
        Patch(CountVectorsFeaturizer, "_replace_with_oov_token", _replace_unknown),
        Patch(CountVectorsFeaturizer, "_fit_vectorizer_from_scratch", _fit_on_distinct_words),
        Patch(LexicalSyntacticFeaturizer, "_create_feature_to_idx_dict", _number_lexical_features),
        Patch(LexicalSyntacticFeaturizer, "process", _add_lexical_features),
        Patch(CRFEntityExtractor, "train", _without_unused_crf),
        Patch(Message, "_combine_features", _combine),
        Patch(rasa.utils.train_utils, "create_data_generators", _without_first_epoch),
        Patch(pattern_utils, "extract_patterns", _without_compiling),
        Patch(regex_featurizer.RegexFeaturizer, "process_training_data", _with_narrowed_tables),
        Patch(regex_featurizer.RegexFeaturizer, "process", _with_narrowed_tables),
    ]


def _unchecked_matrix(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> coo_matrix:
    matrix = object.__new__(coo_matrix)
    vars(matrix).update(_EMPTY, _shape=shape, has_canonical_format=False)
    matrix.row, matrix.col, matrix.data = rows, columns, values
    return matrix


def _combine(stock: Stock, features: list[Features], featurizers: Any) -> Features:
    matrices = [feature.features for feature in features]
    kinds = {(type(matrix), matrix.shape[0]) for matrix in matrices}
    if len(kinds) != 1 or type(matrices[0]) is not coo_matrix:
        return stock(features, featurizers)
    shifts = [0, *itertools.accumulate(matrix.shape[1] for matrix in matrices)]
    combined = copy.copy(features[0])
    combined.origin, combined._cached_fingerprint = featurizers, None
    combined.features = _unchecked_matrix(
        np.concatenate([matrix.row for matrix in matrices]),
        np.concatenate([matrix.col + shift for matrix, shift in zip(matrices, shifts)]),
        np.concatenate([matrix.data for matrix in matrices]),
        (matrices[0].shape[0], shifts[-1]),
    )
    return combined


def _replace_unknown(
    stock: Stock, featurizer: CountVectorsFeaturizer, tokens: list[str], attribute: str
) -> list[str]:
    """Gives stock's result without copying the vocabulary for each message."""
    unknown = featurizer.OOV_token
    if unknown and featurizer.analyzer == "word":
        vocabulary = featurizer._get_attribute_vocabulary(attribute)
        if vocabulary is not None and unknown in vocabulary:
            return [token if token in vocabulary else unknown for token in tokens]
    return stock(featurizer, tokens, attribute)


def _fit_on_distinct_words(
    stock: Stock, featurizer: CountVectorsFeaturizer, attribute: str, texts: list[str]
) -> None:
    """No `char_wb` n-gram spans two words, and without limits its counts do not matter."""
    limits = featurizer.min_df, featurizer.max_df, featurizer.max_features
    # A whole number is a count of texts and a float is a share of them, so 1 is not 1.0 here.
    if featurizer.analyzer == "char_wb" and repr(limits) == repr((1, 1.0, None)):
        texts = list(dict.fromkeys(word for text in texts for word in text.split()))
    stock(featurizer, attribute, texts)


def _count_all_at_once(
    stock: Stock, featurizer: CountVectorsFeaturizer, messages: list[Message]
) -> list[Message]:
    if type(featurizer) is not CountVectorsFeaturizer or featurizer.vectorizers is None:
        return stock(featurizer, messages)
    for attribute in featurizer._attributes:
        vectorizer = featurizer.vectorizers.get(attribute)
        tokenised = [
            (message, tokens)
            for message in messages
            if (tokens := featurizer._get_processed_message_tokens_by_attribute(message, attribute))
        ]
        if not vectorizer or not tokenised:
            continue
        found, sentences = zip(*tokenised)
        by_token, by_sentence = _count(vectorizer, sentences)
        if attribute not in DENSE_FEATURIZABLE_ATTRIBUTES:
            by_sentence = [None] * len(found)
        for message, sequence, sentence in zip(found, by_token, by_sentence):
            featurizer.add_features_to_message(sequence, sentence, attribute, message)
    return messages


def _count(
    vectorizer: CountVectorizer, sentences: Sequence[list[str]]
) -> tuple[list[coo_matrix], list[coo_matrix]]:
    numbers: dict[str, int] = {}
    tokens = [numbers.setdefault(token, len(numbers)) for each in sentences for token in each]
    bounds = np.cumsum([0, *map(len, sentences)])
    of_distinct = vectorizer.transform(list(numbers))
    if vectorizer.analyzer == "char_wb":  # No n-gram spans two words.
        ones = np.ones(len(tokens), of_distinct.dtype)
        of_sentences = csr_matrix((ones, tokens, bounds)) @ of_distinct
    else:
        of_sentences = vectorizer.transform([" ".join(each) for each in sentences])
    return _cut(of_distinct[tokens], bounds), _cut(of_sentences, np.arange(len(bounds)))


def _cut(matrix: csr_matrix, bounds: np.ndarray) -> list[coo_matrix]:
    matrix.sort_indices()
    heights = np.diff(bounds)
    rows = (np.arange(bounds[-1]) - np.repeat(bounds[:-1], heights)).astype(np.int32)
    rows, columns, values = np.repeat(rows, np.diff(matrix.indptr)), matrix.indices, matrix.data
    ends = matrix.indptr[bounds].tolist()
    return [
        _unchecked_matrix(rows[part], columns[part], values[part], (height, matrix.shape[1]))
        for part, height in zip(map(slice, ends, ends[1:]), heights.tolist())
    ]


def _without_first_epoch(stock: Stock, *args: object, **kwargs: object) -> Any:
    """A generator shuffles and balances all the features when it is made. For Rasa's own models,
    only its settings are ever read."""
    node = nodes.running()
    if not node or node.full_name in node.run.keys.watched:
        return stock(*args, **kwargs)
    as_it_is = Patch(
        RasaBatchDataGenerator, "_shuffle_and_balance", lambda _, x, size: x.model_data.data
    )
    with installed([as_it_is]):
        return stock(*args, **kwargs)


class _Windows:
    """What LexicalSyntacticFeaturizer sees of each token, with distinct tokens numbered."""

    def __init__(self, featurizer: LexicalSyntacticFeaturizer) -> None:
        self._featurizer, self._width = featurizer, len(featurizer._feature_config)
        self._numbers: dict[Hashable, int] = {}
        self._seen_at: list[tuple[Token, int, int]] = []

    def sightings(self, tokens: Sequence[Token]) -> Iterator[tuple[int, int, int]]:
        """For each token of each window: the window, the place in it, and the token's number."""
        numbers, count = [], len(tokens)
        for position, token in enumerate(tokens):
            key = token.text, token.get(POS_TAG_KEY), position == 0, position == count - 1
            numbers.append(self._numbers.setdefault(key, len(self._numbers)))
            if len(self._seen_at) < len(self._numbers):
                self._seen_at.append((token, position, count))
        for anchor, place in itertools.product(range(count), range(self._width)):
            if 0 <= (position := anchor + place - self._width // 2) < count:
                yield anchor, place, numbers[position]

    def values(self, place: int, number: int) -> _Values:
        extract, seen_at = self._featurizer._extract_raw_features_from_token, self._seen_at[number]
        names = self._featurizer._feature_config[place]
        return {(place, name): extract(name, *seen_at) for name in names}


def _number_lexical_features(
    stock: Callable[..., _Columns], featurizer: LexicalSyntacticFeaturizer, data: TrainingData
) -> _Columns:
    if type(featurizer) is not LexicalSyntacticFeaturizer:
        return stock(featurizer, data)
    windows = _Windows(featurizer)
    vocabulary: dict[tuple[int, str], set[str]] = {}
    messages = (message.get(TOKENS_NAMES[TEXT], []) for message in data.training_examples)
    for seen in {each[1:] for tokens in messages for each in windows.sightings(tokens)}:
        for feature, value in windows.values(*seen).items():
            vocabulary.setdefault(feature, set()).add(value)
    return featurizer._build_feature_to_index_map(vocabulary)


def _add_lexical_features(
    stock: Stock, featurizer: LexicalSyntacticFeaturizer, messages: list[Message]
) -> list[Message]:
    known: _Columns = featurizer._feature_to_idx_dict
    if type(featurizer) is not LexicalSyntacticFeaturizer or not known:
        return stock(featurizer, messages)
    windows = _Windows(featurizer)

    @functools.lru_cache(maxsize=None)
    def columns_of(place: int, number: int) -> list[int]:
        values = windows.values(place, number).items()
        return [known[name][value] for name, value in values if value in known.get(name, ())]

    for message in messages:
        if tokens := message.get(TOKENS_NAMES[TEXT]):
            rows: list[int] = []
            columns: list[int] = []
            for anchor, place, number in windows.sightings(tokens):
                columns += columns_of(place, number)
                rows += [anchor] * (len(columns) - len(rows))
            entries = np.array(rows, np.int32), np.array(columns, np.int32), np.ones(len(rows))
            matrix = _unchecked_matrix(*entries, (len(tokens), featurizer._number_of_features))
            featurizer.add_features_to_message(matrix, None, TEXT, message)
    return messages


def _without_unused_crf(
    stock: Callable[..., T], extractor: CRFEntityExtractor, *args: object, **kwargs: object
) -> T:
    """Since Rasa 3.6.21 the archive holds the training data and no CRF, and loading it fits one."""
    if type(extractor) is not CRFEntityExtractor or not hasattr(extractor, "train_model"):
        return stock(extractor, *args, **kwargs)
    with installed([Patch(extractor, "train_model", _on_one_sentence)]):
        return stock(extractor, *args, **kwargs)


def _on_one_sentence(stock: Callable[..., T], sentences: list[list[object]], *args: object) -> T:
    """A wrong setting must still fail now, and not when the model is served."""
    return stock(sorted(sentences, key=len)[-1:], *args)


@functools.lru_cache(maxsize=None)
def _fold(letter: str) -> str:
    """Letters that `re.IGNORECASE` takes to be equal fold alike, and so do a few others."""
    return letter.lower()[0].upper()[0]


def _folded(text: str) -> str:
    return text.upper() if text.isascii() else "".join(map(_fold, text))


class LookupTable:
    def __init__(self, entries: list[str], whole_words: bool) -> None:
        self._entries, self._whole_words = entries, whole_words
        self._numbers: dict[str, list[int]] = {}
        for number, entry in enumerate(entries):
            self._numbers.setdefault(_folded(entry), []).append(number)
        self._lengths = set(map(len, entries))

    @staticmethod
    @functools.lru_cache(maxsize=None)
    def of(pattern: str) -> LookupTable | None:
        """The table of which Rasa made `pattern`, or None for any other expression."""
        whole_words = pattern.startswith(r"(\b")
        inner = slice(2, -2) if whole_words else slice(None)
        entries = [_ESCAPE.sub(r"\1", each[inner]) for each in _ENTRY.findall(pattern[1:-1])]
        if len(entries) < _FEWEST_ENTRIES or _pattern(entries, whole_words) != pattern:
            return None
        return LookupTable(entries, whole_words)

    def finditer(self, text: str, flags: int) -> Iterator[re.Match[str]]:
        folded, starts = _folded(text), range(len(text) + 1)
        pieces = {folded[start : start + length] for length in self._lengths for start in starts}
        numbers = sorted(n for piece in self._numbers.keys() & pieces for n in self._numbers[piece])
        if not numbers:
            return iter(())
        present = [self._entries[number] for number in numbers]
        return re.finditer(_pattern(present, self._whole_words), text, flags)


def _pattern(entries: list[str], whole_words: bool) -> str:
    return pattern_utils._generate_lookup_regex({"elements": entries}, whole_words)


def _without_compiling(stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Stock compiles each pattern to see that it is valid, which a table's always is."""

    def check(pattern: str) -> object:
        return LookupTable.of(pattern) or re.compile(pattern)

    with replaced(pattern_utils, "re", SimpleNamespace(**{**vars(re), "compile": check})):
        return stock(*args, **kwargs)


def _with_narrowed_tables(stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    def finditer(pattern: str, text: str, flags: int = 0) -> Iterator[re.Match[str]]:
        table = LookupTable.of(pattern)
        return table.finditer(text, flags) if table else re.finditer(pattern, text, flags)

    with replaced(regex_featurizer, "re", SimpleNamespace(**{**vars(re), "finditer": finditer})):
        return stock(*args, **kwargs)
