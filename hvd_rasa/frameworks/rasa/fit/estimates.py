"""Estimates a model's memory and time from its sizes, and names the examples that are too long."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Iterator, Sequence

import numpy as np
from rasa.nlu.constants import TOKENS_NAMES
from rasa.shared.nlu.constants import TEXT
from rasa.shared.nlu.training_data.entities_parser import replace_entities
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.utils.io import read_file
from rasa.utils.tensorflow.constants import DENSE_DIMENSION, ENTITY_RECOGNITION, MASKED_LM, NUM_NEG
from rasa.utils.tensorflow.layers import CRF
from rasa.utils.tensorflow.models import RasaModel
from rasa.utils.tensorflow.rasa_layers import RasaSequenceLayer
from rasa.utils.tensorflow.transformer import TransformerEncoder

from hvd_rasa.batching.plan import Footprint, MicroBatcher
from hvd_rasa.batching.ragged import SparseMatrices
from hvd_rasa.compat.layers import layers_of
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.data.dataset import Dataset, Examples, MatrixColumn, tokens_of
from hvd_rasa.util.console import counted, readable_size

_FLOAT = 4
# The floats of activations that are held for each token, as multiples of a layer's width.
_NATIVE_LAYER, _NATIVE_ENDS, _DEVICE_LAYER, _INPUT_LAYER, _CRF = 18, 16, 48, 10, 12
_ATTENTION = 8  # On a device, for each pair of tokens, in each head of each layer.
_HEADS = 6  # There attention pads its queries, keys and values.
_SPARSE_ENTRY = 24

# Seconds on a core: what Python takes for a micro-batch, a product in a layer with its two
# gradients, a weight's update, and clearing and adding up one worker's gradient of a weight.
_PYTHON, _PRODUCT, _UPDATE, _GRADIENT = 1e-3, 6e-11, 1e-9, 5e-10
_BARRIERS, _HALF_TILE, _SHARING = 1e-5, 32, 0.3  # For each rank; in tokens; to start a team.
_DEVICE_PRODUCT, _TRACING = 1e-10, 5  # TensorFlow's on a core, which skips no masked weight.
# The host's, from a stand-in for a GPU: packing a token of the whole batch, which every rank does,
# and the further calls of a split step.
_PACKING, _SPLIT_CALLS = 4e-7, 1e-3
# These have not been measured. They take a fast card and a slow link, which favours one card.
_LAUNCHES, _GPU_PRODUCT = 1e-3, 1.2e-13
_COLLECTIVE, _GPU_BYTE, _NETWORK_BYTE, _COMPILING = 5e-4, 2e-10, 1.6e-9, 15
_MOST_NAMED = 5
# Attention takes time by the square of the length. At this one, an example takes many seconds.
_LONGEST = 10_000
_files: dict[str, str] = {}  # The file that each message came from, by the message's text.


@dataclass(frozen=True)
class Estimates:
    footprint: Footprint
    weights: int
    steps: float
    # The rest is for a mean step.
    tokens: float
    products: float  # Of connected weights, in the forward pass.
    density: float
    dense_weights: float
    table_weights: float  # In the rows that the step uses.

    def threads(self, ranks: int, available: int) -> int:
        """For each rank of the `native` engine. Its threads take turns at what Python does."""
        return max(1, min(available, round(math.sqrt(self._work / ranks / _PYTHON))))

    def seconds(self, engine: str, on_gpu: bool, ranks: int, nodes: int, threads: int) -> float:
        """For the whole training. `threads` are those that each rank may use."""
        sent = _FLOAT * (self.dense_weights + self.table_weights / (8 if engine == "native" else 1))
        network = (nodes > 1) * (2 * _COLLECTIVE + sent * _NETWORK_BYTE)
        if engine == "native":
            threads = self.threads(ranks, threads)
            share = 1 / (ranks * threads) + _HALF_TILE / self.tokens
            repeated = _PYTHON * threads + self.dense_weights * _GRADIENT + _BARRIERS * ranks
            return _SHARING * (ranks > 1) + self.steps * (self._work * share + repeated + network)
        products, collectives = (
            self.products / self.density / ranks,
            (ranks > 1) * (2 * _COLLECTIVE + sent * _GPU_BYTE),
        )
        if on_gpu:
            host = self.tokens * _PACKING + _SPLIT_CALLS * (ranks > 1)
            step = _LAUNCHES + max(products * _GPU_PRODUCT, host)
            return _COMPILING * (1 + (ranks > 1) / 2) + self.steps * (step + collectives + network)
        step = 3 * _PYTHON + products * _DEVICE_PRODUCT / threads + 4 * self.weights * _UPDATE
        return _TRACING + self.steps * (step + 5 * collectives + network)

    def with_batches(self, times: float) -> Estimates:
        """For the same epochs in batches that are so many `times` as large."""
        return replace(
            self,
            steps=self.steps / times,
            tokens=self.tokens * times,
            products=self.products * times,
            table_weights=min(self.table_weights * times, self.weights - self.dense_weights),
        )

    @property
    def _work(self) -> float:
        return self.products * _PRODUCT + (self.dense_weights + 3 * self.table_weights) * _UPDATE


def estimate(
    model: RasaModel, data: Dataset, labels: Examples, epochs: int, engine: str
) -> Estimates:
    packed = padded = pairs = dense_weights = tag_products = 0.0
    on_device, density = engine != "native", 1.0
    pads_dialogues = not getattr(model, "max_history_featurizer_is_used", True)
    for layer in layers_of(model):
        if isinstance(layer, CRF):
            packed += _CRF * layer.num_tags
            padded += _CRF * layer.num_tags * on_device
            tag_products += layer.num_tags * (layer.num_tags + 256)
        elif isinstance(layer, TransformerEncoder):
            depth, units, density = len(layer._enc_layers), layer.units, layer._embedding.density
            dense_weights += 12 * depth * units**2 * density
            floats = (
                _DEVICE_LAYER * depth if on_device else _NATIVE_LAYER * depth + _NATIVE_ENDS
            ) * units
            packed += floats * (not pads_dialogues)
            padded += floats * pads_dialogues + _HEADS * depth * units * on_device
            pairs += _ATTENTION * depth * layer._enc_layers[0]._mha.num_heads * on_device

    size = min((data.sampler.size(0) + data.sampler.size(epochs - 1)) / 2, data.examples.count)
    share, inputs, table_weights, in_use = size / data.examples.count, 0.0, 0.0, 0.0
    for (attribute, _, _), column in data.examples.columns.items():
        if isinstance(column, MatrixColumn):
            matrices = column.matrices
            if isinstance(matrices, SparseMatrices):
                width, entries = (
                    model.config[DENSE_DIMENSION].get(attribute, 0),
                    matrices.entries.sizes.sum(),
                )
                table_weights += matrices.width * width
                in_use += min(matrices.width, share * entries / 6) * width  # Most entries repeat.
                inputs += _INPUT_LAYER * width
                packed += (_SPARSE_ENTRY + width * on_device) * entries / data.lengths.sum()
            else:
                packed += _INPUT_LAYER * matrices.width
                padded += 2 * matrices.width * on_device
    per_example = 1000 * model.config[NUM_NEG]
    footprint = Footprint(*(_FLOAT * x for x in (per_example, packed + inputs, padded, pairs)))

    tokens = share * data.lengths.sum()
    products = tokens * 20 * inputs + share * data.text_tokens.sum() * tag_products
    for encoder, rows, reads_all in _encoders(model, data, share, labels):
        layers = len(encoder._enc_layers) - 5 / 6 * (not reads_all)
        products += rows * 12 * layers * encoder.units**2 * encoder._embedding.density
    steps, weights = epochs * math.ceil(1 / share), int(dense_weights + table_weights)
    return Estimates(
        footprint, weights, steps, tokens, products, max(density, 0.01), dense_weights, in_use
    )


def _encoders(
    model: RasaModel, data: Dataset, share: float, labels: Examples
) -> Iterator[tuple[TransformerEncoder, float, bool]]:
    """Each Transformer, its rows in a step, and whether all their outputs are read."""
    reads_tokens = model.config.get(MASKED_LM) or model.config.get(ENTITY_RECOGNITION)
    for name, layer in model._tf_layers.items():
        attribute = name.partition(".")[2]
        if isinstance(layer, TransformerEncoder) and data.turns is not None:
            yield layer, share * data.turns.sum(), not model.max_history_featurizer_is_used
        elif isinstance(layer, RasaSequenceLayer) and layer._has_transformer:
            rows = (
                share * tokens_of(data.examples, attribute).sum()
                + tokens_of(labels, attribute).sum()
            )
            if isinstance(encoder := layer._tf_layers[layer.TRANSFORMER], TransformerEncoder):
                yield encoder, rows, bool(attribute == TEXT and reads_tokens)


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
