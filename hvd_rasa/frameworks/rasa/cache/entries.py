"""Looks a training's graph nodes up in Rasa's cache, and stores their results there."""

from __future__ import annotations

import contextlib
import json
import shutil
import uuid
from typing import Any, ContextManager

import filelock
from rasa.engine.caching import LocalTrainingCache
from rasa.engine.graph import GraphSchema
from rasa.engine.storage.storage import ModelStorage
from rasa.engine.training.components import FingerprintStatus

from hvd_rasa.frameworks.rasa.cache.keys import (
    Entry,
    Keys,
    changed_reads,
    digest_of,
    fingerprint_of_input,
    is_watched,
    own_parts,
)
from hvd_rasa.util.console import logger
from hvd_rasa.util.notices import is_restart, supervisor

_PROJECT = {
    "nlu_training_data_provider": "the NLU data",
    "story_graph_provider": "the stories",
    "story_to_nlu_training_data_converter": "the stories",
    "domain_for_core_training_provider": "the domain",
}
_FORCED = "--force"


class _Full(Exception):
    """No entry is left to drop, and there is still no room."""


class SharedCache(LocalTrainingCache):
    """Rasa's cache, which several jobs may use at once, in a folder that may hold other files."""

    def __init__(self) -> None:
        try:
            super().__init__()
        except FileExistsError:  # Another job has just made the folder.
            super().__init__()

    def _create_database(self) -> Any:
        self._lock: ContextManager[object] = contextlib.nullcontext()
        if not self._is_disabled():
            self._lock = filelock.FileLock(self._cache_location / "cache.lock")
        with self._lock:
            return super()._create_database()

    def get_cached_output_fingerprint(self, fingerprint_key: str) -> str | None:
        with self._lock:
            return super().get_cached_output_fingerprint(fingerprint_key)

    def get_cached_result(self, *args: object, **kwargs: object) -> Any:
        with self._lock:  # Or another job could drop the entry while it is half copied.
            return super().get_cached_result(*args, **kwargs)

    def cache_output(
        self, fingerprint_key: str, output: object, output_fingerprint: str, model_storage: object
    ) -> None:
        with self._lock:
            # Rasa would replace an entry, but leave its folder behind.
            old = output and self.get_cached_output_fingerprint(fingerprint_key)
            if old and (folder := self._get_cached_result(old)[0]):
                shutil.rmtree(folder, ignore_errors=True)
            try:
                super().cache_output(fingerprint_key, output, output_fingerprint, model_storage)
            except _Full:
                logger.warning(
                    f"nothing more is cached, since other files in {self._cache_location} take up "
                    "RASA_MAX_CACHE_SIZE. Delete those, or raise it."
                )
                self._max_cache_size = 0.0

    def _purge_cache_dir_content(self) -> None:
        """Stock deletes whatever else is in the folder."""
        raise _Full


class GraphCache:
    """The cache as one training sees it, on rank 0."""

    def __init__(
        self, cache: SharedCache, storage: ModelStorage, schema: GraphSchema, is_finetuning: bool
    ) -> None:
        """A fine-tuned model depends on its base, so it is neither looked up nor stored."""
        self._cache, self._storage, self._is_finetuning = cache, storage, is_finetuning
        self._nodes = nodes = {name: x for name, x in schema.nodes.items() if not x.is_input}
        self.keys = Keys(
            needs={name: node.needs for name, node in nodes.items()},
            parts={name: own_parts(name, node) for name, node in nodes.items()},
            watched={name for name, node in nodes.items() if is_watched(node)},
        )
        self._changed: dict[str, list[str]] = {}

    def look_up(self, inputs: dict[str, object], force: bool) -> dict[str, FingerprintStatus]:
        """`inputs` are the outputs of the nodes that read the project."""
        keys, found = self.keys, {}
        for name in {need for needs in keys.needs.values() for need in needs.values()} & {*inputs}:
            keys.fingerprints[name] = fingerprint_of_input(inputs[name])
        for parts in keys.parts.values():
            parts[_FORCED] = self._last_force(parts["its config"], force)
        for name in self._with_sources(*self._nodes):
            key = None if self._is_finetuning or name in inputs else keys.key(name)
            fingerprint = key and self.get(key)
            if (
                key
                and fingerprint
                and (fingerprint.startswith(key) or self._has_files(fingerprint))
            ):
                self._changed[name] = changed_reads(fingerprint)
                if not self._changed[name]:
                    keys.fingerprints[name] = fingerprint
        for name, node in self._nodes.items():
            found[name] = FingerprintStatus(keys.fingerprints.get(name), name in keys.fingerprints)
            if node.is_target and (reason := self._reason(name, force)):
                keys.reasons[name] = reason
        return found

    def store(self, name: str, entry: Entry) -> None:
        if not self._is_finetuning:
            self.put(*entry)
            if self._nodes[name].is_target:
                self.put(f"last {name}", None, json.dumps(self._ingredients(name)))

    def get(self, key: str) -> str | None:
        if self._cache._is_disabled():
            return None
        return self._cache.get_cached_output_fingerprint(f"hvd-rasa {key}")

    def put(self, key: str, output: object, fingerprint: str) -> None:
        self._cache.cache_output(f"hvd-rasa {key}", output, fingerprint, self._storage)

    def restore(self, key: str, name: str) -> Any:
        """The output that is stored under `key`. If it is files, the node `name` now has them."""
        fingerprint = self.get(key)
        return fingerprint and self._cache.get_cached_result(fingerprint, name, self._storage)

    def _has_files(self, fingerprint: str) -> bool:
        folder = self._cache._get_cached_result(fingerprint)[0]
        return bool(folder and folder.is_dir())

    def _last_force(self, config: str, is_now: bool) -> str:
        """Its id is part of every later key. So nothing from before `--force` is used again, even
        if that run is stopped and then resumed without the flag."""
        last, job = self.get(f"forced {config}") or "", (x.job if (x := supervisor()) else "")
        if is_now and not (is_restart() and last.startswith(job)):
            last = job + uuid.uuid4().hex
            self.put(f"forced {config}", None, last)
        return last

    def _with_sources(self, *names: str) -> list[str]:
        """These nodes and all that they depend on, each after its own inputs."""
        ordered: dict[str, None] = {}

        def visit(name: str) -> None:
            if name not in ordered:
                for source in self.keys.needs.get(name, {}).values():
                    visit(source)
                ordered[name] = None

        for name in names:
            visit(name)
        return list(ordered)

    def _ingredients(self, name: str) -> dict[str, str]:
        found = dict(self.keys.parts[name])
        for source in self._with_sources(name)[:-1]:
            value: object
            if source in self._nodes:
                label, value = "the pipeline", {**self.keys.parts[source], _FORCED: None}
                label = "the augmentation" if source == "training_tracker_provider" else label
            else:
                label, value = _PROJECT.get(source, source), self.keys.fingerprints.get(source)
            found[label] = digest_of([found.get(label), value])
        return found

    def _reason(self, name: str, force: bool) -> str | None:
        """None for a model that has not been trained before."""
        if force or self._is_finetuning:
            return "--force was given" if force else "--finetune was given"
        if not (last := self.get(f"last {name}")):
            return None
        before, now = json.loads(last), self._ingredients(name)
        changed = [label for label in now if before.get(label) != now[label]]
        changed += [x for source in self._with_sources(name) for x in self._changed.get(source, ())]
        if changed == [_FORCED]:
            return "the last run with --force did not finish it"
        named = [label for label in dict.fromkeys(changed) if label != _FORCED][:3]
        return f"{' and '.join(named)} changed" if named else "the cache no longer has it"
