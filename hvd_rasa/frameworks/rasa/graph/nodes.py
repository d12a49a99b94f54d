"""Runs Rasa's graph nodes in order, but pauses the neural ones at `fit` until all are ready.

That lets `placement.py` see all the models at once. A paused (held) graph node waits in a thread of
its own, and only one thread runs at a time.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from dataclasses import replace
from typing import Callable, Sequence, Sized, Tuple, TypeVar

import tensorflow as tf
from rasa.core.policies.ted_policy import TED, TEDPolicy
from rasa.engine.graph import GraphNode
from rasa.engine.runner.dask import DaskGraphRunner
from rasa.engine.training.components import PrecomputedValueProvider
from rasa.nlu.classifiers.diet_classifier import DIET, DIETClassifier
from rasa.nlu.classifiers.sklearn_intent_classifier import SklearnIntentClassifier
from rasa.nlu.selectors.response_selector import ResponseSelector
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.cluster.control.failure import exit_is_failure
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.rasa.cache.entries import GraphCache
from hvd_rasa.frameworks.rasa.cache.keys import Entry, Keys, digest_of
from hvd_rasa.frameworks.rasa.cache.reads import Reads, unwatched
from hvd_rasa.frameworks.rasa.fit.callbacks import with_early_stopping
from hvd_rasa.frameworks.rasa.fit.request import LeftToStock, read_fit
from hvd_rasa.frameworks.rasa.fit.resume import identity_of, state_of
from hvd_rasa.frameworks.rasa.fit.task import Call, Chore, Fit, Work
from hvd_rasa.frameworks.rasa.graph.kept_outputs import KeptOutputs
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import attach, replaced

# The graph node that this thread is running. Outside of one, `fit` is stock's.
_current = threading.local()
T = TypeVar("T")
Train = Callable[[Sequence[Work]], object]  # Trains the models that are ready.
_Output = Tuple[str, object]  # A graph node's name, and what it gave.
_HELD = (DIETClassifier, TEDPolicy, SklearnIntentClassifier)
# A rough time for the grid search over support vector machines, for each pair of examples.
_SVM_SECONDS = 1e-5


def fit(stock: Callable[..., object], model: RasaModel, *args: object, **kwargs: object) -> object:
    """Wraps `RasaModel.fit`."""
    node = getattr(_current, "node", None)
    if node and isinstance(model, (DIET, TED)):
        args, kwargs = with_early_stopping(node.name, (args, kwargs))
        try:
            node.train(model, (args, kwargs))
            return getattr(model, "history", None)
        except LeftToStock as reason:
            warning = f"{node.name} trains as in stock Rasa, on one rank: {reason}."
            logger.warning(warning)
            stopwatch.slow_paths.append(warning)
    return stock(model, *args, **kwargs)


def pause_before_svm(
    stock: Callable[..., T], classifier: SklearnIntentClassifier, threads: int, labels: Sized
) -> T:
    """Wraps `_create_classifier`, by which time the features have been taken from the messages."""
    if isinstance(node := getattr(_current, "node", None), _HeldNode):
        node.wait_for_turn(_SVM_SECONDS * len(labels) ** 2)
    return stock(classifier, threads, labels)


def running() -> RunningNode | None:
    """The node of a training graph that this thread is in."""
    return getattr(_current, "node", None)


def with_stock_fit(stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Wraps the functions that call `fit` only to make a model's variables."""
    return _as_node(None, functools.partial(stock, *args, **kwargs))


def _as_node(node: RunningNode | None, function: Callable[[], T]) -> T:
    before, _current.node = getattr(_current, "node", None), node
    try:
        return function()
    finally:
        _current.node = before


class RunningNode:
    """A graph node that trains as soon as it calls `fit`, because others may need its output."""

    def __init__(self, run: GraphRun, name: str, inputs: Sequence[_Output]) -> None:
        self.name = name[len("train_") :] if name.startswith("train_") else name
        self.run, self.full_name, self._inputs = run, name, inputs
        self._node: GraphNode = run.runner._instantiated_nodes[name]
        self._reads: Reads | None = None
        self._weights_key = ""
        self._hook_data: list[object] = []

    def compute(self) -> _Output:
        """Leaves the hooks that come after a node to `conclude`."""
        node = self._node
        stopwatch.begin(f"running {self.full_name}")
        if self.full_name in self.run.keys.watched and not self.run.is_given(self.full_name):
            storage = node._model_storage._storage_path
            self._reads = Reads(node._component_class.__module__, node._component_config, storage)
        later = replaced(node, "_run_after_hooks", lambda x, _: self._hook_data.extend(x))
        watching = self._reads.watching() if self._reads else contextlib.nullcontext()
        with exit_is_failure(self.name), later, watching:
            return _as_node(self, lambda: node(*self._inputs))

    def conclude(self, output: object) -> Entry | None:
        """Has Rasa log the node's end, and caches its output unless it was given."""
        self._node._run_after_hooks(self._hook_data, output)
        if self.run.is_given(self.full_name):
            return None
        reads = self._reads.found if self._reads else {}
        entry = self.run.keys.conclude(self.full_name, output, reads)
        self.run.store(self.full_name, entry)
        if self.run.cache and self._weights_key:
            self.run.cache.put(self._weights_key, None, entry.fingerprint)
        return entry

    def train(self, model: RasaModel, call: Call) -> None:
        data = [output for _, output in self._inputs if isinstance(output, TrainingData)]
        messages = data[0].training_examples if data else []
        component, reason = self._node._component_class, self.run.keys.reasons.get(self.full_name)
        try:
            request = read_fit(self.name, component, messages, self.run.ranks, model, call)
            if self._restore_weights(request):
                logger.info(f"{self.name} keeps its cached weights, as its examples are unchanged")
                stopwatch.cache_hits.append(self.name)
                reason = None
                return
        finally:  # Also if it is left to stock.
            if reason:
                logger.info(f"{self.name} trains again, since {reason}")
        for line in request.outliers:
            logger.info(line)
        reads = {}
        if self._reads:
            reads = {f"input {name}": state for name, state in self._reads.found.items()}
            reads["module"] = self.run.keys.parts[self.full_name]["its code"]
        with unwatched():
            self._submit(replace(request, reads=reads))

    def _restore_weights(self, fit: Fit) -> bool:
        """The node's key covers all responses and the actions of all stories, so any edit to those
        misses. This one is of the arrays that the model would train on, and names the same entry.
        If it hits, the component saves only its other files."""
        # Fine-tuning, a callback or a subclass could make more of training than its weights.
        is_plain = fit.movable and fit.component in (DIETClassifier, ResponseSelector)
        if not (self.run.cache and is_plain):
            return False
        self._weights_key = digest_of([self.run.keys.parts[self.full_name], identity_of(fit)])
        if found := self.run.cache.restore(self._weights_key, self.full_name):
            attach(fit.model, "save", lambda *_: None)
        return bool(found)

    def _submit(self, request: Fit) -> None:
        self.run.train([request])


class _HeldNode(RunningNode):
    def __init__(self, run: GraphRun, name: str, inputs: Sequence[_Output]) -> None:
        super().__init__(run, name, inputs)
        self._stops: queue.SimpleQueue[Work | _Output | BaseException] = queue.SimpleQueue()
        self._go = threading.Semaphore(0)
        self._ahead: list[Work | _Output] = []  # Where it stopped, if it has gone on by itself.
        threading.Thread(target=self._in_thread, daemon=True).start()

    def advance(self) -> Work | _Output:
        """Runs the node up to its next `Work`, or to its output, and returns that."""
        if self._ahead:
            return self._ahead.pop()
        self._go.release()
        stop = self._stops.get()
        if isinstance(stop, BaseException):
            raise stop
        return stop

    def wait_for_turn(self, seconds: float) -> None:
        """The rest of the node is then run as a chore."""
        self._pause(Chore(self.name, seconds, self._run_ahead))

    def _run_ahead(self) -> None:
        self._ahead.append(self.advance())

    def _save_and_free(self, fit: Fit) -> None:
        """Rasa's graph would keep every model and its moments until the archive is written."""
        self._run_ahead()
        if fit.component.__module__.startswith("rasa."):
            for variable in state_of(fit.model):
                tf.raw_ops.DestroyResourceOp(resource=variable.handle)

    def _in_thread(self) -> None:
        self._go.acquire()
        try:
            self._stops.put(self.compute())
        except BaseException as error:
            self._stops.put(error)

    def _submit(self, request: Fit) -> None:
        self._pause(replace(request, proceed=functools.partial(self._save_and_free, request)))

    def _pause(self, work: Work) -> None:
        self._stops.put(work)
        self._go.acquire()


class GraphRun:
    def __init__(
        self,
        runner: DaskGraphRunner,
        keys: Keys,
        cache: GraphCache | None,
        ranks: int,
        train: Train,
    ) -> None:
        """Only rank 0 has the `cache`. On another rank, what it should hold is in `unstored`."""
        self.runner, self.keys, self.cache = runner, keys, cache
        self.ranks, self.train = ranks, train
        self.unstored: dict[str, Entry] = {}
        self._known: dict[str, object] = {}
        self._held: dict[_HeldNode, Work] = {}
        self._kept = KeptOutputs(runner)

    def provide(self, outputs: dict[str, object]) -> None:
        self._known.update(outputs)

    def is_given(self, name: str) -> bool:
        """Whether its output has come from the project or the cache."""
        return self.runner._graph_schema.nodes[name].uses is PrecomputedValueProvider

    def store(self, name: str, entry: Entry) -> None:
        if self.cache:
            self.cache.store(name, entry)
        else:
            self.unstored[name] = entry

    def compute(self, targets: Sequence[str]) -> dict[str, object]:
        """Returns the outputs of the `targets` that are not held."""
        nodes = self.runner._graph_schema.nodes
        needed = {need for node in nodes.values() for need in node.needs.values()}
        held = {x for x in nodes if x not in needed and issubclass(nodes[x].uses, _HELD)}
        fed_to_models = {need for name in held for need in nodes[name].needs.values()}
        if self._kept.has_some:
            self._restore([name for name in self._in_order(targets) if name not in held])
        for name in self._in_order(targets):
            node = self._make(_HeldNode if name in held else RunningNode, name)
            if output := self._advance(node) if isinstance(node, _HeldNode) else node.compute():
                self._known[name], entry = output[1], node.conclude(output[1])
                if entry and name not in held:
                    self._kept.keep(entry, output[1], name in fed_to_models)
        return {name: self._known[name] for name in targets if name in self._known}

    def _make(self, kind: type[RunningNode], name: str) -> RunningNode:
        needs = self.runner._graph_schema.nodes[name].needs.values()
        return kind(self, name, [(need, self._known[need]) for need in needs])

    def _restore(self, names: Sequence[str]) -> None:
        for name in names:
            if self.is_given(name):
                node = self._make(RunningNode, name)
                self._known[name] = node.compute()[1]
                node.conclude(self._known[name])
            elif kept := self._kept.find(name, self.keys.key(name), self._known):
                self.keys.fingerprints[name] = kept.entry.fingerprint
                self.store(name, kept.entry)
                if kept.output:
                    logger.info(f"{name} was finished before the restart")
                    self._known[name] = kept.output

    def _in_order(self, targets: Sequence[str]) -> list[str]:
        """Keeps the pipeline's order, because featurisers change messages in place."""
        nodes = self.runner._graph_schema.nodes
        ordered: dict[str, None] = {}

        def visit(name: str) -> None:
            if name not in self._known and name not in ordered:
                for need in nodes[name].needs.values():
                    visit(need)
                ordered[name] = None

        for name in nodes:
            if name in targets:
                visit(name)
        return list(ordered)

    def finish(self) -> None:
        """Trains the held nodes."""
        outputs = {}
        while self._held:
            self.train(list(self._held.values()))
            for node in list(self._held):
                del self._held[node]
                outputs[node] = self._advance(node)
        # A model that was cached sooner would be missing from a resumed job. The others would then
        # get other teams, and with those other random draws.
        for node, output in outputs.items():
            if output:
                node.conclude(output[1])

    def _advance(self, node: _HeldNode) -> _Output | None:
        stop = node.advance()
        if isinstance(stop, tuple):
            return stop
        self._held[node] = stop
        return None
