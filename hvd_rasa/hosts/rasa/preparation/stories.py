"""The same trackers and state features as stock's, with less work done twice."""

from __future__ import annotations

import functools
from typing import Any

from rasa.core.featurizers.single_state_featurizer import SingleStateFeaturizer
from rasa.core.featurizers.tracker_featurizers import TrackerFeaturizer
from rasa.shared.core.constants import SHOULD_NOT_BE_SET
from rasa.shared.core.domain import Domain
from rasa.shared.core.generator import TrackerWithCachedStates

from hvd_rasa.patching import Seam


def seams() -> list[Seam]:
    return [
        Seam(TrackerWithCachedStates, "copy", _copy_tracker),
        Seam(Domain, "_get_slots_sub_state", _slots_sub_state),
        Seam(TrackerFeaturizer, "_featurize_states", _featurise_each_state_once),
    ]


def _shallow(original: Any) -> Any:
    twin = object.__new__(type(original))
    twin.__dict__ = vars(original).copy()
    return twin


def _copy_tracker(stock: Any, tracker: Any, sender_id: str = "", sender_source: str = "") -> Any:
    """Stock replays every event, which leads to the state that the tracker already has."""
    if tracker._max_event_history is not None or type(tracker.slots) is not dict:
        return stock(tracker, sender_id, sender_source)
    twin = _shallow(tracker)
    twin.sender_id, twin.sender_source = sender_id, sender_source
    twin.events, twin._states_for_hashing = tracker.events.copy(), tracker._states_for_hashing.copy()
    twin.slots = {name: _shallow(slot) for name, slot in tracker.slots.items()}
    twin.active_loop = tracker.active_loop and _shallow(tracker.active_loop)
    return twin


def _slots_sub_state(stock: Any, tracker: Any, omit_unset_slots: bool = False) -> dict[str, Any]:
    """Stock works out each slot's features three times, after every event."""
    state: dict[str, Any] = {}
    for name, slot in tracker.slots.items():
        features = slot is not None and slot.as_feature()
        if features and (slot.has_been_set or not omit_unset_slots):
            if slot.value == SHOULD_NOT_BE_SET:
                state[name] = SHOULD_NOT_BE_SET
            elif any(features):
                state[name] = tuple(features)
    return state


def _featurise_each_state_once(
    stock: Any, featurizer: Any, trackers_as_states: Any, precomputations: Any
) -> Any:
    encoder = featurizer.state_featurizer
    if getattr(type(encoder), "encode_state", None) is not SingleStateFeaturizer.encode_state:
        return stock(featurizer, trackers_as_states, precomputations)

    @functools.lru_cache(maxsize=None)
    def encoded(frozen: Any) -> Any:
        return encoder.encode_state({key: dict(part) for key, part in frozen}, precomputations)

    def encode(state: Any) -> Any:
        frozen = tuple((key, tuple(part.items())) for key, part in state.items())
        return {name: list(features) for name, features in encoded(frozen).items()}

    return [[encode(state) for state in states] for states in trackers_as_states]
