"""One run of Rasa's training graph. Rank 0 leads it, and the other ranks help to train."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
import tempfile
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

from rasa.engine.constants import PLACEHOLDER_IMPORTER
from rasa.engine.graph import ExecutionContext, GraphModelConfiguration, GraphSchema
from rasa.engine.runner.dask import DaskGraphRunner
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.engine.storage.resource import Resource
from rasa.engine.storage.storage import ModelMetadata
from rasa.engine.training.components import PrecomputedValueProvider
from rasa.engine.training.graph_trainer import GraphTrainer
from rasa.engine.training.hooks import LoggingHook
from rasa.graph_components.providers.training_tracker_provider import TrainingTrackerProvider
from rasa.shared.importers.importer import TrainingDataImporter

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.control.remote_calls import Helper, Item, Result, map_with_help, order
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.rasa import Stock, logs
from hvd_rasa.frameworks.rasa.cache.entries import GraphCache
from hvd_rasa.frameworks.rasa.cache.keys import Entry, Keys
from hvd_rasa.frameworks.rasa.fit import snapshot_service
from hvd_rasa.frameworks.rasa.graph.archive import write_archive
from hvd_rasa.frameworks.rasa.graph.kept_outputs import read_files, storage_of, write_files
from hvd_rasa.frameworks.rasa.graph.nodes import GraphRun, Train
from hvd_rasa.frameworks.rasa.graph.placement import place_and_train
from hvd_rasa.util.console import logger

_STORY_RANK = 1
_train_alone = functools.partial(place_and_train, Group())
_local_runs: list[tuple[int, Train]] = []  # See `on_this_rank`.
_WRITES_FILES = ("tensorboard_log_directory", "debug_plots")  # Only rank 0's node writes.


@contextlib.contextmanager
def on_this_rank(ranks: int = 1, train: Train = _train_alone) -> Iterator[None]:
    """Inside the block, graphs use no other rank. `train` gets models set up for `ranks` ranks."""
    _local_runs.append((ranks, train))
    try:
        yield
    finally:
        _local_runs.pop()


def leads_other_ranks() -> bool:
    world = current_job().world
    return not _local_runs and world.rank == 0 < world.size - 1


def map_on_idle_ranks(
    function: Callable[[Item], Result], helper: Helper[Item, Result], items: Sequence[Item]
) -> list[Result]:
    """For a graph node. See `map_with_help`."""
    if not leads_other_ranks():
        return list(map(function, items))
    return map_with_help(function, helper, items)


def train_graph(
    stock: Stock,
    trainer: GraphTrainer,
    model_configuration: GraphModelConfiguration,
    importer: TrainingDataImporter,
    output_filename: Path,
    force_retraining: bool = False,
    is_finetuning: bool = False,
) -> ModelMetadata:
    """Replaces `GraphTrainer.train`."""
    schema, storage = model_configuration.train_schema, trainer._model_storage
    domain = copy.deepcopy(importer.get_domain())  # A component may change it.
    snapshot_service.note_force(force_retraining)
    cache, found = _look_up(trainer, schema, importer, force_retraining, is_finetuning)
    pruned = trainer._prune_schema(schema, found)
    stopwatch.cache_hits += [
        name[len("train_") :]
        for name, node in pruned.nodes.items()
        if name.startswith("train_") and node.uses is PrecomputedValueProvider
    ]
    context = ExecutionContext(schema, is_finetuning=is_finetuning)
    _run(DaskGraphRunner(pruned, storage, context, [LoggingHook(pruned)]), cache, importer)
    metadata = write_archive(storage, output_filename, model_configuration, domain)
    snapshot_service.remove_all()
    return metadata


def look_up_graph(
    stock: Stock, trainer: GraphTrainer, train_schema: GraphSchema, importer: TrainingDataImporter
) -> dict[str, object]:
    """Replaces `GraphTrainer.fingerprint`, for `--dry-run`."""
    return _look_up(trainer, train_schema, importer, force=False, is_finetuning=False)[1]


def _look_up(
    trainer: GraphTrainer,
    schema: GraphSchema,
    importer: TrainingDataImporter,
    force: bool,
    is_finetuning: bool,
) -> tuple[GraphCache, dict[str, object]]:
    """Gives the output of each node that reads the project, and whether each other is cached."""
    storage, context = trainer._model_storage, ExecutionContext(schema, is_finetuning=is_finetuning)
    readers = {name: copy.deepcopy(node) for name, node in schema.nodes.items() if node.is_input}
    runner = DaskGraphRunner(GraphSchema(readers), storage, context)
    inputs = runner.run({PLACEHOLDER_IMPORTER: importer}, list(readers))
    cache = GraphCache(trainer._cache, storage, schema, is_finetuning)
    return cache, {**inputs, **cache.look_up({**inputs, PLACEHOLDER_IMPORTER: importer}, force)}


def _run(runner: DaskGraphRunner, cache: GraphCache, importer: TrainingDataImporter) -> None:
    world, targets = current_job().world, runner._graph_schema.target_names
    run = GraphRun(runner, cache.keys, cache, *(_local_runs[-1] if _local_runs else _all_ranks()))
    run.provide({PLACEHOLDER_IMPORTER: importer})
    if not leads_other_ranks():
        run.compute(targets)
        run.finish()
        return

    branch = _Branch.find(runner, cache.keys)
    pickled = branch.pickled_with(run.compute(branch.needs)) if branch else None
    if branch and pickled:
        logger.info(f"stories and policies are prepared on rank {_STORY_RANK}")
        targets = [target for target in targets if target not in branch.schema.nodes]
    order(functools.partial(_follow, pickled, logger.level))
    run.compute(targets)
    run.finish()
    _train_until_all_are_done(world)
    if pickled:
        result = world.receive(_STORY_RANK)
        write_files(storage_of(runner), result.files)
        for name, entry in result.entries.items():
            cache.store(name, entry)


def _all_ranks() -> tuple[int, Train]:
    world = current_job().world
    return world.size, functools.partial(place_and_train, world)


def _follow(branch: bytes | None, log_level: int) -> None:
    logs.follow_level(log_level)
    world, result = current_job().world, None
    if branch and world.rank == _STORY_RANK:
        with logs.silenced(False):
            result = _run_branch(branch)
    _train_until_all_are_done(world)
    if result:
        world.send(result, 0)


def _train_until_all_are_done(world: Group) -> None:
    """A rank offers no model only when it is done, so a round with no models is the last."""
    while place_and_train(world, []):
        pass


@dataclasses.dataclass
class _Branch:
    """The stories and policies of the graph, which another rank runs while rank 0 runs NLU."""

    schema: GraphSchema
    context: ExecutionContext
    keys: Keys
    needs: list[str]  # The graph nodes outside it that it needs. They only read the project.
    files: dict[Path, bytes]  # Of the policies that are fine-tuned.

    @classmethod
    def find(cls, runner: DaskGraphRunner, keys: Keys) -> _Branch | None:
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
        writes_files = any(nodes[name].config.get(key) for name in inside for key in _WRITES_FILES)
        devices = current_job().devices
        if (
            not (inside and rest_has_work)
            or not all(name in nodes and nodes[name].is_input for name in needs)
            or (writes_files and devices[_STORY_RANK].node != devices[0].node)
        ):
            return None
        schema = GraphSchema({name: node for name, node in nodes.items() if name in inside})
        files: dict[Path, bytes] = {}
        for name in inside if context.is_finetuning else ():
            files.update(read_files(storage_of(runner), name))
        return cls(schema, context, keys, sorted(needs), files)

    def pickled_with(self, inputs: dict[str, object]) -> bytes | None:
        """The branch and its inputs, or None if they cannot be sent to another rank."""
        if any(isinstance(value, Resource) for value in inputs.values()):
            return None
        try:
            return pickle.dumps((self, inputs))
        except (pickle.PicklingError, AttributeError, TypeError):
            return None


class _BranchResult(NamedTuple):
    """What a branch would have put in the cache and the model, had it run on rank 0."""

    entries: dict[str, Entry]
    files: dict[Path, bytes]


def _run_branch(pickled: bytes) -> _BranchResult:
    branch, inputs = pickle.loads(pickled)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), branch.files)
        storage, hooks = LocalModelStorage(Path(folder)), [LoggingHook(branch.schema)]
        runner = DaskGraphRunner(branch.schema, storage, branch.context, hooks)
        run = GraphRun(runner, branch.keys, None, *_all_ranks())
        run.provide(inputs)
        run.compute(branch.schema.target_names)
        run.finish()
        return _BranchResult(run.unstored, read_files(Path(folder)))
