"""Names the examples that are too long to share a micro-batch, or to fit at all."""

from __future__ import annotations

import contextlib
from typing import Sequence

import numpy as np
from rasa.nlu.constants import TOKENS_NAMES
from rasa.shared.nlu.constants import TEXT
from rasa.shared.nlu.training_data.entities_parser import replace_entities
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.utils.io import read_file

from hvd_rasa.batching.plan import MicroBatcher
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.data.dataset import Dataset
from hvd_rasa.util.console import counted, readable_size

_MOST_NAMED = 5
# Attention takes time by the square of the length. At this one, an example takes many seconds.
_LONGEST = 10_000
_files: dict[str, str] = {}  # The file that each message came from, by the message's text.


def remember_file(stock: Stock, resource_name: str, *args: object, **kwargs: object) -> object:
    """Wraps the function that loads one NLU file, to note which file has each message."""
    data = stock(resource_name, *args, **kwargs)
    for message in data.training_examples if data else []:
        _files.setdefault(message.get(TEXT), str(resource_name))
    return data


def describe_outliers(
    name: str, datasets: Sequence[Dataset], batcher: MicroBatcher, messages: Sequence[Message]
) -> list[str]:
    """A log line for each of the longest outliers. Raises if one is too long to train at all."""
    found = [
        (int(data.lengths[index]), data, index)
        for data in datasets
        for index in np.flatnonzero(data.lengths > min(batcher.alone_above, _LONGEST))
    ]
    found.sort(key=lambda outlier: -outlier[0])
    lines, unnamed = [], list(messages)
    for length, data, index in found[:_MOST_NAMED]:
        example, need = _name(data, index, unnamed), batcher.footprint.of(np.array([length]))
        remedy = "lower max_history" if data.turns is not None else "set HVD_RASA_MAX_TOKENS"
        if length - 1 > _LONGEST:  # A message's length counts one for the whole sentence.
            raise HvdRasaError(
                f"{name}: {example} is over the limit of {_LONGEST:,} tokens. Shorten or remove "
                f"it, or {remedy} to train on a part of it."
            )
        if need > batcher.budget:
            raise HvdRasaError(
                f"{name}: {example} needs {readable_size(need)}, and the memory budget is "
                f"{readable_size(batcher.budget)}. Raise HVD_RASA_MEMORY_BUDGET, shorten or "
                f"remove it, or {remedy} to train on a part of it."
            )
        lines.append(f"{name}: {example} is trained whole, in a micro-batch of its own")
    if len(found) > _MOST_NAMED:
        lines.append(f"{name}: so are {counted(len(found) - _MOST_NAMED, 'shorter example')}")
    return lines


def _name(data: Dataset, index: int, unnamed: list[Message]) -> str:
    """A featurised example has no link to its message, so look for a message of its length."""
    if data.turns is not None:
        return f"a dialogue of {counted(data.turns[index], 'turn')}"
    tokens = int(data.text_tokens[index])
    for position, message in enumerate(unnamed):
        if len(message.get(TOKENS_NAMES[TEXT], [])) == tokens:
            text = unnamed.pop(position).get(TEXT)
            start = text if len(text) <= 50 else text[:50] + "..."
            return f'the message "{start}" ({counted(tokens, "token")}{_source(text)})'
    return f"a message of {counted(tokens, 'token')}"


def _source(text: str) -> str:
    if text not in _files:
        return ""
    with contextlib.suppress(Exception):
        for number, line in enumerate(read_file(_files[text]).splitlines(), 1):
            if text.splitlines()[0] in replace_entities(line):
                return f", {_files[text]}:{number}"
    return f", {_files[text]}"
