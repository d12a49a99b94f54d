"""Runs `Pipeline.fit` on the epoch loop, with Keras callbacks, and resumes it from a snapshot."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.callbacks import Broadcast, ExactMetrics, Progress, Snapshots
from hvd_rasa.callbacks.writers import atomic, without_writers
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import layers_of, variable_key
from hvd_rasa.data_parallel.input.shard import sharding_of
from hvd_rasa.data_parallel.user_code import describe_code
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.loop.epochs import EpochLoop, Hooks, Logs
from hvd_rasa.loop.progress import ProgressPrinter, keras_line
from hvd_rasa.pipeline.batches import FitPlan, KerasBatch
from hvd_rasa.pipeline.engine.variables import reader
from hvd_rasa.pipeline.partition import Sizes
from hvd_rasa.pipeline.runner import Runner
from hvd_rasa.snapshots.callback_state import callback_digests
from hvd_rasa.snapshots.checkpointer import Checkpointer
from hvd_rasa.snapshots.keras_model import describe_data, starting_weights
from hvd_rasa.snapshots.store import Identity, Snapshot, Store, digest
from hvd_rasa.util.patching import attach

_MODEL = ("weights/", "optimizer/")  # Only rank 0 reads these arrays.
_METRICS = "metrics/"
Weights = Callable[[], Sequence[tf.Variable]]  # A stage's, in the order that its callbacks see.


class StageModel(keras.Model):
    """What callbacks see: this rank's layers and optimizer. Saving it saves the whole model."""

    def __init__(self, runner: Runner, gather: Callable[[], keras.Model | None]) -> None:
        super().__init__(name="stage")
        self.own_layers = list(runner.partition.span.layers)
        self.optimizer = runner.optimizer
        self.built, self.stop_training = True, False
        attach(self, "pipeline_runner", runner)
        attach(self, "_gather", gather)

    def save(self, *arguments: object, **options: object) -> None:
        if model := self._gather():
            atomic(model.save)(*arguments, **options)

    def save_weights(self, *arguments: object, **options: object) -> None:
        if model := self._gather():
            atomic(model.save_weights)(*arguments, **options)


def fit(
    runner: Runner,
    gather: Callable[[], keras.Model | None],
    plan: FitPlan,
    given: Sequence[keras.callbacks.Callback],
    verbose: bool,
) -> keras.callbacks.History:
    # The loop and the pipeline already do what these callbacks would.
    callbacks = [x for x in given if not isinstance(x, (Broadcast, ExactMetrics, Snapshots))]
    callbacks = [x for x in callbacks if type(x) is not Progress]
    # All stages take part in a checkpoint. The other writers would overwrite each other's files.
    kept = without_writers(callbacks)
    callbacks = [
        x for x in callbacks if x in kept or isinstance(x, keras.callbacks.ModelCheckpoint)
    ]
    seconds = [x.every_seconds for x in given if type(x) is Progress]
    shows = world().rank == 0 and (verbose or seconds)
    snapshots = next((x for x in given if isinstance(x, Snapshots)), None)
    weights = lambda: StageModel(runner, gather).weights  # noqa: E731
    with resuming(snapshots, runner, plan, callbacks, weights) as (start, checkpointer):
        epochs, model = PipelineTrainer(runner, plan, start), StageModel(runner, gather)
        progress = ProgressPrinter(keras_line, *seconds[:1]) if shows else None
        params = {"epochs": plan.span.stop, "steps": epochs.length, "verbose": 0}
        hooks = Hooks(world(), model, callbacks, runner.shared_variables, **params)
        EpochLoop(world(), epochs, hooks, plan.span, progress, checkpointer).run()
    return model.history


class PipelineTrainer:
    """The epoch loop's `Trainer` for a pipeline."""

    def __init__(self, runner: Runner, plan: FitPlan, start: Position) -> None:
        """A collective, which builds the pipeline if need be."""
        self._runner, self._plan = runner, plan
        self._epoch = start.epoch
        batches = self._repeated() if plan.steps else plan.data.epoch(start.epoch)
        self._batches = runner.build(batches, start.sizes)
        if plan.steps:
            deque(itertools.islice(self._batches, start.earlier_steps), maxlen=0)
        self.length = world().broadcast("starting to fit", plan.steps or plan.data.steps)

    def begin_epoch(self, epoch: int) -> int | None:
        if epoch != self._epoch:
            self._epoch = epoch
            batches = self._batches if self._plan.steps else self._plan.data.epoch(epoch)
            self._this_epoch = self._runner.build(batches)
        else:
            self._this_epoch = self._batches
        self._runner.metrics.reset()
        return self.length

    def steps(self, first: int) -> Iterator[None]:
        batches = itertools.islice(self._this_epoch, first, self._plan.steps)
        for share in self._runner.shares(batches, self._plan.class_weights):
            self._share = share
            yield

    def update(self) -> int:
        self._runner.train(self._share)
        return self._share.rows

    def batch_logs(self) -> Logs:
        return self._runner.metrics.logs()

    def end_epoch(self) -> Logs:
        return self._runner.metrics.logs()

    def validates(self, epoch: int) -> bool:
        return self._plan.validation is not None

    def validate(self) -> Logs:
        assert self._plan.validation
        return self._runner.evaluate(self._plan.validation.in_order())

    def end_training(self) -> None:
        self._runner.updater.end_training()

    def _repeated(self) -> Iterator[KerasBatch]:
        for number in itertools.count(self._plan.span.start):
            batches = self._plan.data.epoch(number)
            if (first := next(batches, None)) is None:
                return
            yield from itertools.chain([first], batches)


class Position(NamedTuple):
    """Where a `fit` starts."""

    epoch: int
    earlier_steps: int = 0  # In the epochs before that one.
    sizes: Sizes = None  # Random draws depend on the cuts, so a resumed fit keeps them.


@contextlib.contextmanager
def resuming(
    snapshots: Snapshots | None,
    runner: Runner,
    plan: FitPlan,
    callbacks: Sequence[keras.callbacks.Callback],
    weights: Weights,
) -> Iterator[tuple[Position, Checkpointer | None]]:
    """A collective, whose block is the whole of a `fit`."""
    world().require_same("starting to fit", Snapshots=snapshots is not None)
    if snapshots is None:
        yield Position(plan.span.start), None
        return
    data = [source.contents for source in (plan.data, plan.validation) if source]
    with snapshots.opened("pipeline", lambda: _identity(runner, plan, callbacks), data) as store:
        state = _State(runner, store, snapshots.every_seconds, weights)
        start = state.position() or Position(plan.span.start)
        was_finished = start.epoch >= plan.span.stop
        with current_job().stopper.catching_signals():
            yield start, state.checkpointer
            state.checkpointer.consider(plan.span.stop, 0, now=not was_finished)


class _State:
    def __init__(
        self, runner: Runner, store: Store | None, every_seconds: float | None, weights: Weights
    ) -> None:
        self._runner, self._is_root = runner, store is not None
        self._weights = weights
        self._latest = latest = store.latest() if store else None
        ranks = range(world().size if store else 0)
        resumed = runner.grid.everyone.scatter([latest and self._part(latest, n) for n in ranks])
        save = store.save if store else None
        self.checkpointer = Checkpointer(world(), self, save, resumed, every_seconds)
        self._first_step = runner.steps

    def position(self) -> Position | None:
        if (resumed := self.checkpointer.resumed) is None:
            return None
        done, sizes = resumed.metadata["steps"] - self._first_step, resumed.metadata["sizes"]
        runner = self._runner
        is_alike = (len(sizes), sum(sizes)) == (runner.grid.stages, len(runner.graph.nodes))
        return Position(resumed.epoch, done - resumed.step, sizes if is_alike else None)

    def capture(self, epoch: int, step: int) -> Snapshot:
        runner = self._runner
        metadata, variables = runner.capture()
        arrays = dict(variables)
        arrays.update({_METRICS + name: x for name, x in runner.metrics.capture().items()})
        # Each stage's callbacks remember their own things, such as the best weights.
        mine = self.checkpointer.callbacks.capture() if world().rank else ({}, {})
        everyones = runner.grid.everyone.gather(mine)
        for rank, (_, theirs) in enumerate(everyones):
            arrays.update({f"rank {rank}/{name}": array for name, array in theirs.items()})
        metadata["callbacks by rank"] = [outlines for outlines, _ in everyones]
        metadata["sizes"] = runner.partition.sizes
        metadata["weights by rank"] = runner.grid.everyone.gather(self._names())
        return Snapshot(epoch, step, metadata, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        runner, arrays = self._runner, snapshot.arrays
        read = reader("The snapshot", arrays, arrays.__getitem__)
        runner.restore(snapshot.metadata, read if self._is_root else None)
        own = (name for name in arrays if name.startswith(_METRICS))
        runner.metrics.restore({name[len(_METRICS) :]: arrays[name] for name in own})
        if snapshot.metadata["sizes"] != runner.partition.sizes:
            outlines = snapshot.metadata["callbacks"]
            remembered = [x for x in outlines if x.endswith("/best_weights") and outlines[x]]
            for name in world().broadcast("resuming on other cuts", remembered):
                best = {f"{name}/{n}": x for n, x in enumerate(self._recut(name, snapshot))}
                arrays.update(best)
                outlines[name] = {"list": [{"array": key} for key in best]}
        self._latest = None

    def _names(self) -> list[str | None]:
        names = {variable_key(v): name for name, v in self._runner.partition.span.weights.items()}
        return [names.get(variable_key(weight)) for weight in self._weights()]

    def _recut(self, attribute: str, snapshot: Snapshot) -> list[np.ndarray]:
        """A collective. This stage's part of the weights that each stage's callback remembered."""
        if (by_rank := snapshot.metadata.get("weights by rank")) is None:
            raise HvdRasaError(
                f"The snapshot has best weights only for the stages {snapshot.metadata['sizes']}. "
                "Resume it with those."
            )
        everyone, stored = self._runner.grid.everyone, {}
        arrays = self._latest.arrays if self._latest else {}
        for rank, names in enumerate(by_rank) if arrays else ():
            prefix = f"rank {rank}/{attribute}" if rank else attribute
            stored.update({x: arrays[f"{prefix}/{n}"] for n, x in enumerate(names)})
        wanted = everyone.gather(self._names())
        return everyone.scatter([[stored[name] for name in names] for names in wanted])

    def _part(self, snapshot: Snapshot, rank: int) -> Snapshot:
        """What one rank needs. A rank that the snapshot lacks follows the first replica."""
        by_rank, stages = snapshot.metadata["callbacks by rank"], len(snapshot.metadata["sizes"])
        source = rank if rank < len(by_rank) else rank % stages
        source = source if stages == self._runner.grid.stages else 0
        arrays = {
            name: array
            for name, array in snapshot.arrays.items()
            if not name.startswith(("rank ", *_MODEL) if rank else "rank ")
        }
        prefix = f"rank {source}/"
        own = (name for name in snapshot.arrays if name.startswith(prefix))
        arrays.update({name[len(prefix) :]: snapshot.arrays[name] for name in own})
        outlines = by_rank[source] if source else snapshot.metadata["callbacks"]
        return snapshot._replace(
            metadata={**snapshot.metadata, "callbacks": outlines}, arrays=arrays
        )


def _identity(
    runner: Runner, plan: FitPlan, callbacks: Sequence[keras.callbacks.Callback]
) -> Identity:
    data, graph = plan.data, runner.graph
    model = [graph.description, runner.optimizer.get_config(), runner.steps, runner.loaded]
    reading = [data.size, data.shuffle, data.steps, plan.steps, plan.span.start, plan.span.stop]
    names = {
        "model or optimizer": digest(model),
        "data or number of epochs": digest([describe_data({"x": data.contents}, "x"), reading]),
    }
    details = {
        "loss": digest(describe_code(runner.objective.given)),
        "class_weight": digest(plan.class_weights and plan.class_weights.by_class),
    }
    if sharding := sharding_of(data.contents):
        details["shard's arguments"] = digest(sharding.identity)
    if not runner.is_built:  # Afterwards, what rank 0 has built depends on the cuts.
        details["code"] = digest(describe_code(*(x for y in graph.holders for x in layers_of(y))))
        details["starting weights"] = digest(list(map(starting_weights, graph.holders)))
    return Identity(names, {**details, **callback_digests(callbacks)})
