"""Matches lookup tables as stock's regular expressions do, without trying every entry everywhere.

Rasa joins a table's entries into one alternation. An entry that is nowhere in a text cannot match,
so each text gets an expression of only the entries that are in it, in their order.
"""

from __future__ import annotations

import functools
import re
from types import SimpleNamespace
from typing import Callable, Iterator, TypeVar

from rasa.nlu.featurizers.sparse_featurizer import regex_featurizer
from rasa.nlu.utils import pattern_utils

from hvd_rasa.util.patching import Patch, replaced

T = TypeVar("T")
_ENTRY = re.compile(r"(?:\\.|[^\\|])+", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_FEWEST_ENTRIES = 100  # A smaller table is matched faster as it is.


def patches() -> list[Patch]:
    return [
        Patch(pattern_utils, "extract_patterns", _without_compiling),
        Patch(regex_featurizer.RegexFeaturizer, "process_training_data", _with_narrowed_tables),
        Patch(regex_featurizer.RegexFeaturizer, "process", _with_narrowed_tables),
    ]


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
