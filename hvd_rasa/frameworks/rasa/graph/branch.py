"""The stories and policies of Rasa's graph, which another rank runs while rank 0 runs NLU."""

from __future__ import annotations

import dataclasses
import pickle
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple

from rasa.engine.graph import ExecutionContext, GraphSchema
from rasa.engine.runner.dask import DaskGraphRunner
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.engine.storage.resource import Resource
from rasa.engine.training.components import PrecomputedValueProvider
from rasa.engine.training.hooks import LoggingHook
from rasa.graph_components.providers.training_tracker_provider import TrainingTrackerProvider

from hvd_rasa.frameworks.rasa.cache.keys import Entry, Keys
from hvd_rasa.frameworks.rasa.graph.kept_outputs import read_files
from hvd_rasa.frameworks.rasa.graph.nodes import GraphRun

_WRITES_FILES = ("tensorboard_log_directory", "debug_plots")  # Only rank 0 writes.


@dataclasses.dataclass
class Branch:
    schema: GraphSchema
    context: ExecutionContext
    keys: Keys
    needs: list[str]  # The graph nodes outside it that it needs. They only read the project.

    @classmethod
    def find(cls, runner: DaskGraphRunner, keys: Keys) -> Branch | None:
        nodes, context = runner._graph_schema.nodes, runner._execution_context
        inside = {name for name, node in nodes.items() if node.uses is TrainingTrackerProvider}
        for _ in nodes:
            inside |= {name for name, node in nodes.items() if inside & set(node.needs.values())}
        needs = {need for name in inside for need in nodes[name].needs.values()} - inside
        rest_has_work = any(
            not node.is_input and node.uses is not PrecomputedValueProvider
            for name, node in nodes.items()
            if name not in inside
        )
        if (
            not (inside and rest_has_work)
            or context.is_finetuning  # Its components would load from rank 0's storage.
            or not all(name in nodes and nodes[name].is_input for name in needs)
            or any(nodes[name].config.get(key) for name in inside for key in _WRITES_FILES)
        ):
            return None
        schema = GraphSchema({name: node for name, node in nodes.items() if name in inside})
        return cls(schema, context, keys, sorted(needs))

    def pickled_with(self, inputs: dict[str, object]) -> bytes | None:
        """The branch and its inputs, or None if they cannot be sent to another rank."""
        if any(isinstance(value, Resource) for value in inputs.values()):
            return None
        try:
            return pickle.dumps((self, inputs))
        except (pickle.PicklingError, AttributeError, TypeError):
            return None


class BranchResult(NamedTuple):
    """What a branch would have put in the cache and the model, had it run on rank 0."""

    entries: dict[str, Entry]
    files: dict[Path, bytes]


def run_branch(pickled: bytes, start: Callable[[DaskGraphRunner, Keys], GraphRun]) -> BranchResult:
    branch, inputs = pickle.loads(pickled)
    with tempfile.TemporaryDirectory() as folder:
        storage, hooks = LocalModelStorage(Path(folder)), [LoggingHook(branch.schema)]
        run = start(DaskGraphRunner(branch.schema, storage, branch.context, hooks), branch.keys)
        run.provide(inputs)
        run.compute(branch.schema.target_names)
        run.finish()
        return BranchResult(run.unstored, read_files(Path(folder)))
