"""Stock's trackers, their features and its search for contradicting rules, with far less work.

Augmentation plays every story on every one of many trackers, only to keep a few hundred results.
To choose those, Rasa needs just each result's states. So a story step is played once, on a blank
tracker, which shows how it changes a state. A whole tracker is made only if it is kept.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from typing import Any, Callable, Dict, FrozenSet, NamedTuple, Optional, Tuple, TypeVar

from rasa.core.featurizers.single_state_featurizer import (
    IntentTokenizerSingleStateFeaturizer,
    SingleStateFeaturizer,
)
from rasa.core.featurizers.tracker_featurizers import (
    IntentMaxHistoryTrackerFeaturizer,
    MaxHistoryTrackerFeaturizer,
    TrackerFeaturizer,
)
from rasa.core.policies.rule_policy import RulePolicy
from rasa.shared.core.constants import (
    ACTIVE_LOOP,
    PREVIOUS_ACTION,
    SHOULD_NOT_BE_SET,
    SLOTS,
    USER,
)
from rasa.shared.core.domain import Domain, State
from rasa.shared.core.events import ActionExecuted, ActiveLoop, Event, SlotSet, UserUttered
from rasa.shared.core.generator import TrackerWithCachedStates as Tracker
from rasa.shared.core.generator import TrainingDataGenerator
from rasa.shared.core.trackers import DialogueStateTracker, FrozenState
from rasa.shared.core.training_data.structures import StoryStep
from rasa.shared.nlu.constants import ACTION_NAME, INTENT

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.util.patching import Patch, installed, replaced

T = TypeVar("T")
_Part = FrozenSet[Tuple[str, object]]  # Of a frozen state: the user's turn, the slots, and so on.
_Lookup = Dict[str, str]  # A rule's states as JSON, and the action that it predicts.
_Turn = Tuple[Optional[str], Optional[str]]  # An action and an intent. None stands for any.
# Each of these events sets one part of the state, or one slot, whatever that was before.
_SETS = {
    UserUttered: USER,
    SlotSet: SLOTS,
    ActionExecuted: PREVIOUS_ACTION,
    ActiveLoop: ACTIVE_LOOP,
}
_WINDOWED = (MaxHistoryTrackerFeaturizer, IntentMaxHistoryTrackerFeaturizer)
_NOTHING: _Part = frozenset()


def patches() -> list[Patch]:
    return [
        Patch(TrainingDataGenerator, "_generate", _generate),
        *(
            Patch(kind, "training_states_labels_and_entities", _freeze_each_state_once)
            for kind in _WINDOWED
        ),
        Patch(TrackerFeaturizer, "_featurize_states", _featurise_each_state_once),
        Patch(RulePolicy, "_analyze_rules", _analyse_rules),
    ]


def _generate(
    stock: Stock, generator: TrainingDataGenerator, *args: object, **kwargs: object
) -> list[Tracker]:
    if generator.config.tracker_limit is not None:  # A tracker then forgets old events.
        return stock(generator, *args, **kwargs)
    scripts: dict[str, _Script] = {}

    def process(play: Stock, step: StoryStep, trackers: list[Any]) -> tuple[list[Any], list[Any]]:
        if step.id not in scripts:
            events = step.explicit_events(generator.domain)
            if not events or any(type(event) not in _SETS for event in events):
                return play(step, list(map(_whole, trackers)))
            scripts[step.id] = _Script(step, events, generator.domain, play)
        return [_Played(tracker, scripts[step.id]) for tracker in trackers], []

    with installed([Patch(generator, "_process_step", process)]):
        return list(map(_whole, stock(generator, *args, **kwargs)))


class _Change(NamedTuple):
    """What a step has set by one of its states. A part that is None is still the earlier one."""

    user: _Part | None
    action: _Part | None
    loop: _Part | None
    slot_names: frozenset[str]
    slots: _Part


class _Script:
    """A story step's events, and their effect on any tracker's states."""

    def __init__(self, step: StoryStep, events: list[Event], domain: Domain, play: Stock) -> None:
        names = {event.key for event in events if isinstance(event, SlotSet)}
        blank = Tracker("", [slot for slot in domain.slots if slot.name in names], domain=domain)
        (played,), _ = play(step, [blank])
        self.step, self.events, self.domain = step, list(played.events), domain
        self._changes: list[_Change] = []
        slots: set[str] = set()
        parts, states = set(), map(dict, played.past_states_for_hashing(domain))
        for event in [*self.events, None]:
            if event is None or isinstance(event, ActionExecuted):  # An action begins a new state.
                state = next(states)
                user, action, loop = (
                    state.get(name, _NOTHING) if name in parts else None
                    for name in (USER, PREVIOUS_ACTION, ACTIVE_LOOP)
                )
                values = frozenset(item for item in state.get(SLOTS, ()) if item[0] in slots)
                self._changes.append(_Change(user, action, loop, frozenset(slots), values))
            parts.add(_SETS.get(type(event)))
            if isinstance(event, SlotSet):
                slots.add(event.key)

    def states_from(self, state: FrozenState) -> list[FrozenState]:
        """They take the place of `state`, a tracker's last."""
        parts = dict(state)
        user, slots, action, loop = map(parts.get, _SETS.values(), itertools.repeat(_NOTHING))
        return [
            _state(
                user if new.user is None else new.user,
                _with_slots(slots, new.slot_names, new.slots) if new.slot_names else slots,
                action if new.action is None else new.action,
                loop if new.loop is None else new.loop,
            )
            for new in self._changes
        ]


@functools.lru_cache(maxsize=1 << 16)
def _with_slots(slots: _Part, names: frozenset[str], values: _Part) -> _Part:
    return values.union(item for item in slots if item[0] not in names)


@functools.lru_cache(maxsize=1 << 16)
def _state(*parts: _Part) -> FrozenState:
    return frozenset((name, part) for name, part in zip(_SETS.values(), parts) if part)


class _Played:
    """Stands for a tracker after a step. It makes that tracker if more than states is asked."""

    def __init__(self, before: Tracker | _Played, script: _Script) -> None:
        self._before, self._script = before, script
        self.is_augmented: bool = before.is_augmented
        self.is_rule_tracker: bool = before.is_rule_tracker
        *earlier, last = before.past_states_for_hashing(script.domain)
        self._states = earlier + script.states_from(last)

    def past_states_for_hashing(self, domain: Domain) -> list[FrozenState]:
        return self._states

    def __getattr__(self, name: str) -> object:
        return getattr(self.whole, name)

    @functools.cached_property
    def whole(self) -> Tracker:
        """Stock's copy replays every earlier event, which leads to what the tracker already has."""
        tracker, step = _shallow(_whole(self._before)), self._script.step
        tracker.events, tracker.active_loop = tracker.events.copy(), copy.copy(tracker.active_loop)
        tracker.slots = {name: _shallow(slot) for name, slot in tracker.slots.items()}
        for event in self._script.events:
            DialogueStateTracker.update(tracker, event)
        tracker._states_for_hashing = collections.deque(self._states)
        tracker.sender_source = step.source_name
        if not tracker.sender_id:
            tracker.sender_id = step.block_name
        elif step.block_name and step.block_name not in tracker.sender_id.split(" > "):
            tracker.sender_id += f" > {step.block_name}"
        return tracker


def _whole(tracker: Tracker | _Played) -> Tracker:
    return tracker.whole if isinstance(tracker, _Played) else tracker


def _shallow(original: T) -> T:
    """A quicker `copy.copy`."""
    twin = object.__new__(type(original))
    twin.__dict__ = vars(original).copy()
    return twin


def _once_for_each(function: Callable[[State], T]) -> Callable[[State], T]:
    """A dialogue is cut into windows that overlap, and those hold the very same states."""
    known: dict[int, tuple[T, State]] = {}  # It holds each state, so that no id is used again.

    def look_up(state: State) -> T:
        if id(state) not in known:
            known[id(state)] = function(state), state
        return known[id(state)][0]

    return look_up


def _freeze_each_state_once(
    stock: Callable[..., T], featurizer: TrackerFeaturizer, *args: object, **kwargs: object
) -> T:
    """Stock freezes every window's states, to find the windows that repeat."""
    if type(featurizer) not in _WINDOWED:  # A subclass may change a state between two windows.
        return stock(featurizer, *args, **kwargs)
    freeze = staticmethod(_once_for_each(DialogueStateTracker.freeze_current_state))
    with replaced(DialogueStateTracker, "freeze_current_state", freeze):
        return stock(featurizer, *args, **kwargs)


def _featurise_each_state_once(
    stock: Stock, featurizer: TrackerFeaturizer, trackers_as_states: Any, precomputations: object
) -> Any:
    encoder = featurizer.state_featurizer
    if type(encoder) not in (SingleStateFeaturizer, IntentTokenizerSingleStateFeaturizer):
        return stock(featurizer, trackers_as_states, precomputations)

    @functools.lru_cache(maxsize=None)
    def encoded(frozen: Any) -> Any:
        return encoder.encode_state({key: dict(part) for key, part in frozen}, precomputations)

    @_once_for_each
    def encode(state: State) -> Any:
        # A state's order varies with the hash seed. Which states share features must not, since
        # that shows in the digest of the data, by which a snapshot is known.
        return encoded(frozenset((key, frozenset(part.items())) for key, part in state.items()))

    return [
        [{name: list(features) for name, features in encode(state).items()} for state in states]
        for states in trackers_as_states
    ]


def _analyse_rules(stock: Callable[..., T], policy: RulePolicy, *args: object) -> T:
    """Wraps `_analyze_rules`, during which a lookup may lose rules but never gains one."""
    indices: dict[int, dict[_Turn, list[str]]] = {}

    def possible_keys(
        search: Callable[[_Lookup, list[State]], set[str]], lookup: _Lookup, states: list[State]
    ) -> set[str]:
        if not states:
            return search(lookup, states)
        if id(lookup) not in indices:
            indices[id(lookup)] = _by_last_turn(policy, lookup)
        action, intent = _turn_of(states[-1])
        turns = itertools.product({action, None}, {intent, None})
        keys = (key for turn in turns for key in indices[id(lookup)][turn])
        return search({key: lookup[key] for key in keys if key in lookup}, states)

    if type(policy) is not RulePolicy:
        return stock(policy, *args)
    # The formatted states are only for a debug line, which stock itself hides during this search.
    unformatted = Patch(policy, "format_tracker_states", lambda *_: "")
    with installed([Patch(policy, "_get_possible_keys", possible_keys), unformatted]):
        return stock(policy, *args)


def _by_last_turn(policy: RulePolicy, lookup: _Lookup) -> dict[_Turn, list[str]]:
    index = collections.defaultdict(list)
    for key in lookup:
        last = policy._rule_key_to_state(key)[-1]
        # Rasa compares nothing else of a state that has no previous action.
        index[_turn_of(last) if last.get(PREVIOUS_ACTION) else (None, None)].append(key)
    return index


def _turn_of(state: State) -> _Turn:
    names = state.get(PREVIOUS_ACTION, {}).get(ACTION_NAME), state.get(USER, {}).get(INTENT)
    action, intent = (name if name and name != SHOULD_NOT_BE_SET else None for name in names)
    return action, intent
