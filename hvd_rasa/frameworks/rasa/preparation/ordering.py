"""Sorts what stock Rasa takes out of sets, whose order changes with each process's hash seed.

Each order here is one that stock might give too. Cache keys, the identity of a snapshot and the
weights then depend on the project alone.
"""

from __future__ import annotations

import itertools
from typing import Callable, Iterable, Iterator, Set, TypeVar

from rasa.core.featurizers.tracker_featurizers import IntentMaxHistoryTrackerFeaturizer
from rasa.engine.training.graph_trainer import GraphTrainer
from rasa.nlu.featurizers.sparse_featurizer.count_vectors_featurizer import CountVectorsFeaturizer
from rasa.shared.core.domain import KEY_E2E_ACTIONS, Domain
from rasa.shared.core.events import ActionExecuted, UserUttered
from rasa.shared.core.generator import TrainingDataGenerator
from rasa.shared.core.training_data import structures
from rasa.shared.core.training_data.story_reader.story_step_builder import StoryStepBuilder
from rasa.shared.core.training_data.structures import Checkpoint, StoryGraph
from rasa.shared.importers import importer as importers
from rasa.shared.importers.importer import E2EImporter, ResponsesSyncImporter
from rasa.utils.tensorflow import model_data_utils

from hvd_rasa.util.patching import Patch, installed

T = TypeVar("T")


def patches() -> list[Patch]:
    return [
        Patch(ResponsesSyncImporter, "_get_domain_with_retrieval_intents", _retrieval_domain),
        Patch(E2EImporter, "_get_domain_with_e2e_actions", _domain_of_bot_texts),
        Patch(importers, "_unique_events_from_stories", _events_as_written),
        Patch(GraphTrainer, "train", _then_counting_steps_afresh),
        Patch(StoryStepBuilder, "_prev_end_checkpoints", _previous_checkpoints),
        Patch(StoryGraph, "with_cycles_removed", _with_numbered_cycles),
        Patch(StoryGraph, "overlapping_checkpoint_names", _as_sorted_set),
        Patch(TrainingDataGenerator, "_add_unused_end_checkpoints", _as_sorted_set),
        Patch(CountVectorsFeaturizer, "_construct_vocabulary_from_texts", _as_sorted_set),
        Patch(IntentMaxHistoryTrackerFeaturizer, "_convert_labels_to_ids", _ids_of_sorted_intents),
        Patch(model_data_utils, "_feature_arrays_for_attribute", _with_sorted_keys),
    ]


class _SortedSet(Set[str]):
    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__(), key=str))


def _as_sorted_set(stock: Callable[..., set[str]], *args: object) -> set[str]:
    return _SortedSet(stock(*args))


def _with_sorted_keys(stock: Callable[..., dict[str, T]], *args: object) -> dict[str, T]:
    found = stock(*args)
    return {key: found[key] for key in sorted(found)}


def _retrieval_domain(
    stock: Callable[..., Domain], intents: Iterable[str], *args: object
) -> Domain:
    """Each retrieval intent adds an action, and policies number the actions by their order."""
    return stock(_SortedSet(intents), *args)


def _domain_of_bot_texts(stock: Callable[..., Domain], importer: E2EImporter) -> Domain:
    return Domain.from_dict({KEY_E2E_ACTIONS: sorted(stock(importer).action_texts)})


def _events_as_written(stock: object, stories: StoryGraph) -> list[list[object]]:
    written = (event for step in stories.story_steps for event in step.events)
    # Rasa compares events slowly, so those that are written alike are left out first.
    events = {repr({**vars(event), "timestamp": None}): event for event in written}.values()
    kinds = UserUttered, ActionExecuted
    return [list(dict.fromkeys(x for x in events if isinstance(x, kind))) for kind in kinds]


def _then_counting_steps_afresh(stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Stories are played in the order of their numbers as text, which changes at 10, 100 and so
    on. So a second training in a process would differ from the first."""
    try:
        return stock(*args, **kwargs)
    finally:
        structures.STEP_COUNT = 1


def _previous_checkpoints(
    stock: Callable[..., list[Checkpoint]], builder: StoryStepBuilder
) -> list[Checkpoint]:
    """The checkpoints that begin a story keep the order in which they were written."""
    checkpoints = stock(builder)
    return sorted(checkpoints, key=lambda x: x.name) if builder.current_steps else checkpoints


def _with_numbered_cycles(stock: Callable[..., StoryGraph], graph: StoryGraph) -> StoryGraph:
    """Stock gives random names to the checkpoints that break a cycle, so their order varies."""
    numbers = itertools.count()
    with installed([Patch(structures, "generate_id", lambda *_, **__: f"{next(numbers):05}")]):
        return stock(graph)


def _ids_of_sorted_intents(
    stock: Callable[..., T], kind: type, intents: list[list[str]], domain: Domain
) -> T:
    """Several intents may follow the same turns, and stock collects them in a set."""
    return stock(kind, [sorted(some) for some in intents], domain)
