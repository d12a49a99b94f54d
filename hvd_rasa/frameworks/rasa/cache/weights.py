"""Reuses an NLU model whose config and examples are unchanged.

Rasa's key for it covers all responses and the actions of all stories, so any edit to those misses.
The key here is made after featurisation, of the arrays that the model would train on. It names the
entry that Rasa itself stores, and takes no further room.
"""

from __future__ import annotations

import rasa
from rasa.engine.graph import GraphNode
from rasa.engine.storage.resource import Resource
from rasa.nlu.classifiers.diet_classifier import DIETClassifier
from rasa.nlu.selectors.response_selector import ResponseSelector

from hvd_rasa.frameworks.rasa import snapshot_service
from hvd_rasa.frameworks.rasa.cache.access import enabled_cache
from hvd_rasa.frameworks.rasa.fit.resume import identity_of
from hvd_rasa.frameworks.rasa.fit.task import Fit
from hvd_rasa.snapshots.store import digest
from hvd_rasa.util.patching import attach

_VERSION = 1


class CachedWeights:
    def __init__(self, node: GraphNode) -> None:
        self._node, self._cache, self._key = node, enabled_cache(node._hooks), ""

    def restore(self, fit: Fit) -> bool:
        """Returns whether the weights were found. The component then saves only its other files."""
        # Fine-tuning, a callback or a subclass could make more of training than its weights.
        is_plain = fit.movable and fit.component in (DIETClassifier, ResponseSelector)
        if not (self._cache and is_plain):
            return False
        identity = identity_of(fit)
        about = [fit.task.name, identity.names, identity.details, rasa.__version__]
        self._key = f"hvd-rasa weights {_VERSION} {digest(about)}"
        found = self._cache.get_cached_output_fingerprint(self._key)
        if not found or snapshot_service.starts_afresh():
            return False
        node = self._node
        if not self._cache.get_cached_result(found, node._node_name, node._model_storage):
            return False
        attach(fit.model, "save", lambda *_: None)
        return True

    def remember(self, output: object) -> None:
        """Call it once Rasa has cached the node's `output`."""
        if self._cache and self._key and isinstance(output, Resource):
            storage = self._node._model_storage
            self._cache.cache_output(self._key, None, output.fingerprint(), storage)
