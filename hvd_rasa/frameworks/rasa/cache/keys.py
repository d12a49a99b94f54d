"""The key of a graph node's result: a digest of its class, config, code and inputs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
import os
import re
from dataclasses import dataclass, field
from typing import Iterator, Mapping, NamedTuple

import numpy as np
from rasa.core.policies.ted_policy import TEDPolicy
from rasa.engine.caching import Cacheable
from rasa.engine.graph import SchemaNode
from rasa.engine.training.fingerprinting import import_name_to_package_map
from rasa.nlu.classifiers.diet_classifier import DIETClassifier
from rasa.shared.core.domain import Domain
from rasa.shared.core.events import Event
from rasa.shared.core.training_data.structures import StoryGraph
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.shared.utils import common
from rasa.shared.utils.io import deep_container_fingerprint
from rasa.utils.common import override_defaults

from hvd_rasa.cluster.installation import version_of
from hvd_rasa.cluster.job import current_job
from hvd_rasa.data_parallel.user_code import describe_code, is_users
from hvd_rasa.frameworks.rasa.cache.reads import is_in_project, state_of
from hvd_rasa.kernels.arrays import checksum

# The modules of Rasa's components that load a language model or a dictionary.
_LOADERS = (
    "rasa.nlu.utils.",
    "rasa.nlu.featurizers.dense_featurizer.",
    "rasa.nlu.tokenizers.jieba",
)
_DATA = (set, frozenset, list, tuple, dict, re.Pattern, np.ndarray)


class Entry(NamedTuple):
    """What the cache holds of one graph node."""

    key: str
    output: object  # None unless Rasa can store it, as it does a component's files.
    fingerprint: str


@dataclass
class Keys:
    """Of one training. The rank that prepares the policies gets a copy."""

    needs: dict[str, dict[str, str]]  # Each node's inputs, by parameter.
    parts: dict[str, dict[str, str]]  # See `own_parts`.
    watched: set[str]  # The nodes that may read more than their inputs.
    # An output's fingerprint is an id, and then what its node has read, as JSON.
    fingerprints: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # Why a node is trained again.

    def key(self, name: str) -> str | None:
        """None until all of the node's inputs are known."""
        inputs = {part: self.fingerprints.get(source) for part, source in self.needs[name].items()}
        return None if None in inputs.values() else digest_of([self.parts[name], inputs])

    def conclude(self, name: str, output: object, reads: Mapping[str, str]) -> Entry:
        """Trained files get an id of their own, since training again may give others. For messages
        and stories, which are slow to hash, the key stands for the output that it determines."""
        key = self.key(name)
        assert key
        if isinstance(output, Cacheable):
            self.fingerprints[name] = f"{deep_container_fingerprint(output)} {json.dumps(reads)}"
            return Entry(key, output, self.fingerprints[name])
        # If it ran only to feed another node, what was cached after it must stay valid.
        if not self.fingerprints.get(name, "").startswith(key):
            self.fingerprints[name] = f"{key} {json.dumps(reads)}"
        return Entry(key, None, self.fingerprints[name])


def changed_reads(fingerprint: str) -> list[str]:
    reads = json.loads(fingerprint.partition(" ")[2])
    return [name for name, state in reads.items() if state_of(name) != state]


def own_parts(name: str, node: SchemaNode) -> dict[str, str]:
    """What a node's result depends on besides its inputs, under the names that the log gives."""
    kind = node.uses
    config = override_defaults(kind.get_default_config(), node.config)
    # A featurizer marks its features with its node's name. A model is the same in any place.
    about = [kind.__module__, kind.__qualname__, node.fn, None if node.is_target else name]
    addon = getattr(kind, "fingerprint_addon", None)  # It came with Rasa 3.6.
    parts: dict[str, object] = {
        "its config": [about, config, addon and addon(config)],
        "its code": list(map(code_of, _users_classes(node))),
        "a package": list(map(_version, ["rasa", "hvd-rasa", *kind.required_packages()])),
    }
    if issubclass(kind, (DIETClassifier, TEDPolicy)):
        job = current_job()
        settings = job.settings.changing_the_model()
        ranks = job.world.size if "batch_size" in settings else None
        # The validation file's text is among them, and Rasa's YAML may name variables.
        parts["a setting"] = [os.path.expandvars(json.dumps(settings)), ranks]
    return {label: digest_of(value) for label, value in parts.items()}


def is_watched(node: SchemaNode) -> bool:
    return node.uses.__module__.startswith(_LOADERS) or bool(_users_classes(node))


def fingerprint_of_input(value: object) -> str:
    """Of what a node that reads the project gives. Call it before other nodes change that."""
    if isinstance(value, TrainingData):
        tables = [table["elements"] for table in value.lookup_tables]
        files = [state_of(elements) for elements in tables if isinstance(elements, str)]
        messages = [[each.data, each.features] for each in value.training_examples]
        rest = value.entity_synonyms, value.regex_features, value.lookup_tables, value.responses
        return digest_of([messages, rest, files])
    if isinstance(value, Domain):
        kinds: dict[type, None] = dict.fromkeys(type(slot) for slot in value.slots)
        return digest_of([value.as_dict(), list(map(code_of, filter(is_users, kinds)))])
    if isinstance(value, StoryGraph):
        # Ids are random, but their order is that in which the stories are played.
        places = {name: place for place, name in enumerate(sorted(value.step_lookup))}
        steps = [
            [type(step).__name__, step.block_name, places[step.id], step.events]
            + [list(map(vars, each)) for each in (step.start_checkpoints, step.end_checkpoints)]
            for step in value.story_steps
        ]
        return digest_of(steps)
    return deep_container_fingerprint(value)


@functools.lru_cache(maxsize=None)
def code_of(kind: type) -> str:
    """Of a user's class, with the tables that its modules hold, which may have come from files."""
    owners: list[object] = [each for each in kind.__mro__ if is_users(each)]
    tables = []
    for owner in owners:  # It grows.
        for name, value in [("", owner), *vars(owner).items()]:
            if isinstance(value, _DATA):
                if not name.startswith("__"):
                    with contextlib.suppress(ValueError, RecursionError):  # It holds itself.
                        tables.append([name, digest_of(value)])
                continue
            module = inspect.getmodule(value)
            if module not in owners and is_in_project(getattr(module, "__file__", None)):
                owners.append(module)
    return digest_of([describe_code(kind), tables])


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=_plain, skipkeys=True).encode()).hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, Event):
        return [type(value).__name__, {**vars(value), "timestamp": None}]
    if isinstance(value, (set, frozenset)):
        return sorted(map(digest_of, value))
    if isinstance(value, np.ndarray):
        is_plain = value.dtype != object
        return [value.shape, checksum(value) if is_plain else value.tolist()]
    if isinstance(value, re.Pattern):  # Its own text is cut short.
        return [repr(value.pattern), value.flags]
    return describe_code(value) if callable(value) else deep_container_fingerprint(value)


def _users_classes(node: SchemaNode) -> list[type]:
    """A policy's config may name further classes, such as its featurizer."""
    found = [node.uses]
    for name in _names_in(node.config):
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            found.append(common.class_from_module_path(name))
    return list(filter(is_users, found))


def _names_in(config: object) -> Iterator[str]:
    if isinstance(config, dict) and isinstance(name := config.get("name"), str) and "." in name:
        yield name
    if isinstance(config, (dict, list)):
        for member in config.values() if isinstance(config, dict) else config:
            yield from _names_in(member)


@functools.lru_cache(maxsize=None)
def _version(package: str) -> str | None:
    return version_of(import_name_to_package_map.get(package, package))
