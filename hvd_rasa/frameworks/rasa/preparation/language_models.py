"""Runs LanguageModelFeaturizer's model on all idle ranks, and only on messages that are new.

Stock pads 64 messages at a time, in the order of the files. Here a batch holds one length or a few
similar ones. Stock's own code then makes the features from the hidden states.
"""

from __future__ import annotations

import copy
import functools
import itertools
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Dict, Iterator, Sequence, Tuple

import numpy as np
from rasa.engine.graph import ExecutionContext, GraphSchema
from rasa.nlu.constants import DENSE_FEATURIZABLE_ATTRIBUTES
from rasa.nlu.featurizers.dense_featurizer.lm_featurizer import LanguageModelFeaturizer
from rasa.shared.nlu.training_data.training_data import TrainingData

from hvd_rasa.batching.plan import Footprint, MicroBatcher
from hvd_rasa.frameworks.rasa.cache.reads import unwatched
from hvd_rasa.frameworks.rasa.graph import nodes, runner
from hvd_rasa.frameworks.rasa.preparation.validation_file import ValidationData
from hvd_rasa.kernels.arrays import checksum
from hvd_rasa.snapshots.store import digest
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.patching import Patch, installed

TokenIds = Tuple[int, ...]
States = Dict[TokenIds, np.ndarray]  # Each has a row for every token.
_FILE = "states.npz"
_BATCHER = MicroBatcher(Footprint(per_padded_token=1), budget=1024, overhead=64)
# With fewer batches than this, rank 0 is done before another rank has loaded the model.
_WORTH_SPREADING = 8


@dataclass
class _CachedStates:
    """What the model made of each message. It has the methods of Rasa's `Cacheable`."""

    states: States

    def to_cache(self, directory: Path, model_storage: object) -> None:
        ids, rows = list(itertools.chain(*self.states)), np.concatenate([*self.states.values()])
        np.savez(directory / _FILE, lengths=list(map(len, self.states)), ids=ids, rows=rows)

    @classmethod
    def from_cache(cls, node_name: str, directory: Path, *_: object) -> _CachedStates:
        with np.load(directory / _FILE) as file:
            cuts = np.cumsum(file["lengths"])[:-1]
            pairs = zip(np.split(file["ids"], cuts), np.split(file["rows"], cuts))
        return cls({tuple(ids.tolist()): rows for ids, rows in pairs})


def featurise(
    stock: Callable[..., TrainingData],
    featurizer: LanguageModelFeaturizer,
    training_data: TrainingData,
) -> TrainingData:
    """Wraps `process_training_data`."""
    node = nodes.running()
    if type(featurizer) is not LanguageModelFeaturizer or not node:
        return stock(featurizer, training_data)
    pieces_of = functools.lru_cache(maxsize=None)(featurizer._lm_tokenize)
    tokenise = Patch(featurizer, "_lm_tokenize", lambda _, x: tuple(map(copy.copy, pieces_of(x))))
    with installed([tokenise]):
        wanted, model = set(_token_ids(featurizer, training_data)), _digest_of(featurizer)
        cache, name = node.run.cache, node.full_name
        key = digest([node.run.keys.parts[name], model, isinstance(training_data, ValidationData)])
        with unwatched():
            cached = (cache and cache.restore(key, name)) or _CachedStates({})
        states = {ids: rows for ids, rows in cached.states.items() if ids in wanted}
        if new := sorted(wanted - set(states), key=lambda ids: (len(ids), ids)):
            name = name.replace("run_", "", 1)
            logger.info(f"{name} encodes {counted(len(new), 'text')} of {len(wanted):,}")
            states.update(_compute(featurizer, model, new))
            if cache:
                cache.put(key, _CachedStates(states), uuid.uuid4().hex)
        look_up = functools.partial(_look_up, states)
        with installed([Patch(featurizer, "_compute_batch_sequence_features", look_up)]):
            return stock(featurizer, training_data)


def _token_ids(featurizer: LanguageModelFeaturizer, data: TrainingData) -> Iterator[TokenIds]:
    for attribute in DENSE_FEATURIZABLE_ATTRIBUTES:
        messages = [message for message in data.training_examples if message.get(attribute)]
        _, plain = featurizer._get_token_ids_for_batch(messages, attribute)
        marked = featurizer._add_lm_specific_special_tokens(plain)
        featurizer._validate_sequence_lengths(list(map(len, marked)), messages, attribute)
        yield from map(tuple, marked)


def _digest_of(featurizer: LanguageModelFeaturizer) -> str:
    """By its weights, since a name or a folder may hold another model tomorrow."""
    import transformers

    model = featurizer.model
    checksums = [checksum(weight.read_value()) for weight in model.weights]
    return digest(
        [type(model).__name__, model.config.to_dict(), transformers.__version__, checksums]
    )


def _compute(featurizer: LanguageModelFeaturizer, model: str, new: list[TokenIds]) -> States:
    """`new` ascends in length. The batches do not depend on the number of ranks."""
    batches = [new[span] for span in _BATCHER.split(np.array(list(map(len, new))))][::-1]
    helper = functools.partial(_on_another_rank, featurizer._config, model)
    encode = functools.partial(_encode, featurizer)
    spread = len(batches) >= _WORTH_SPREADING
    results = runner.map_on_idle_ranks(encode, helper, batches) if spread else map(encode, batches)
    return {ids: rows for states in results for ids, rows in states.items()}


def _on_another_rank(
    config: dict[str, object], model: str
) -> Callable[[Sequence[TokenIds]], States] | None:
    """A rank whose node lacks the same model leaves the work to the others."""
    try:
        featurizer = LanguageModelFeaturizer(config, ExecutionContext(GraphSchema({})))
    except OSError as error:
        logger.debug(f"this rank cannot load the language model: {error}")
        return None
    return functools.partial(_encode, featurizer) if _digest_of(featurizer) == model else None


def _encode(featurizer: LanguageModelFeaturizer, batch: Sequence[TokenIds]) -> States:
    lengths = list(map(len, batch))
    padded = featurizer._add_padding_to_batch(list(map(list, batch)), max(lengths))
    mask = featurizer._compute_attention_mask(lengths, max(lengths))
    states = featurizer._compute_batch_sequence_features(mask, padded)
    return {ids: rows[: len(ids)] for ids, rows in zip(batch, states)}


def _look_up(states: States, stock: object, mask: np.ndarray, ids: list[list[int]]) -> np.ndarray:
    found = [states[tuple(row[:length])] for row, length in zip(ids, mask.sum(1).astype(int))]
    padded = np.zeros((*mask.shape, found[0].shape[1]), found[0].dtype)
    padded[mask > 0] = np.concatenate(found)
    return padded
