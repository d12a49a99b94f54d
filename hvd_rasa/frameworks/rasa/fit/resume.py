"""What a snapshot of a Rasa model holds, and what identifies it. Rank 0 stores them all."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.callback import RasaModelCheckpoint
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat.layers import layers_of
from hvd_rasa.compat.optimizers import build_optimizer, rate_variable
from hvd_rasa.data_parallel.agreement.changes import assign_by_name, loose_variables, values_of
from hvd_rasa.data_parallel.user_code import describe_code, is_users
from hvd_rasa.frameworks.rasa.engines.figures import FigureSums, from_snapshot
from hvd_rasa.frameworks.rasa.engines.weights import Weights
from hvd_rasa.frameworks.rasa.fit import snapshot_service
from hvd_rasa.frameworks.rasa.fit.task import Callbacks, Fit, Task
from hvd_rasa.kernels.arrays import checksum
from hvd_rasa.snapshots.callback_state import callback_digests
from hvd_rasa.snapshots.store import Identity, Snapshot, digest


def with_snapshots(fit: Fit) -> Fit:
    """Turns snapshots on and attaches the latest one, on the rank that owns the model."""
    task = fit.task
    if not snapshot_service.is_open():
        return fit
    snapshot = snapshot_service.latest(task.name, identity_of(fit))
    if snapshot:
        # Without `random_seed`, Rasa took the seed from the clock.
        fit.model.random_seed = task.recipe.seed = snapshot.metadata["seed"]
        for data in filter(None, (task.training, task.validation)):
            data.sampler.seed = snapshot.metadata["seed"]
    return dataclasses.replace(fit, task=dataclasses.replace(task, saves=True, resume=snapshot))


def state_of(model: RasaModel) -> list[tf.Variable]:
    slots = model.optimizer.variables
    return [*model.variables, *(slots() if callable(slots) else slots)]


def make_variables(task: Task, model: RasaModel) -> None:
    """With the optimizer's. A user's own model has had its variables since it was checked."""
    if not task.options.is_own_model:
        Weights(model).read()
    build_optimizer(model.optimizer, model.trainable_variables)


def restore_model(task: Task, model: RasaModel, callbacks: Callbacks) -> None:
    """Runs on the rank that owns the model, before it sends the other ranks their weights."""
    assert task.resume
    arrays = task.resume.arrays
    make_variables(task, model)
    assign_state(model, arrays)
    for best in _checkpoints(callbacks):
        best.best_metrics_so_far = task.resume.metadata["best"]
        best.checkpoint_file.parent.mkdir(parents=True, exist_ok=True)
        for name in (name for name in arrays if name.startswith("best/")):
            best.checkpoint_file.with_name(Path(name).name).write_bytes(arrays[name].tobytes())


def snapshot_of(
    model: RasaModel, callbacks: Callbacks
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The model's part of the metadata, and the arrays."""
    metadata = {"seed": model.random_seed, "updates": int(model.optimizer.iterations)}
    arrays = {f"state/{place}": x.numpy() for place, x in enumerate(state_of(model))}
    arrays.update(values_of(_further_state(model)))
    for best in _checkpoints(callbacks):
        metadata["best"] = best.best_metrics_so_far
        for path in best.checkpoint_file.parent.glob("checkpoint*"):
            arrays[f"best/{path.name}"] = np.fromfile(path, np.uint8)
    return metadata, arrays


def sums_in(snapshot: Snapshot, model: RasaModel) -> FigureSums:
    """The figures of the epoch so far."""
    metadata = snapshot.metadata
    if "sums" in metadata:
        return {name: np.array(numbers) for name, numbers in metadata["sums"].items()}
    return from_snapshot(model, metadata["metrics"], metadata.get("counted_steps", snapshot.step))


def _further_state(model: RasaModel) -> dict[str, tf.Variable]:
    """The variables that a callback may change, but that Keras 2 does not list."""
    rate = rate_variable(model.optimizer)
    loose = loose_variables(model) if is_users(type(model)) else {}
    return loose if rate is None else {**loose, "rate": rate}


def assign_state(model: RasaModel, arrays: dict[str, np.ndarray]) -> None:
    for place, variable in enumerate(state_of(model)):
        variable.assign(arrays[f"state/{place}"])
    assign_by_name(_further_state(model), arrays)


def _checkpoints(callbacks: Callbacks) -> list[RasaModelCheckpoint]:
    return [callback for callback in callbacks if isinstance(callback, RasaModelCheckpoint)]


def identity_of(fit: Fit) -> Identity:
    task, model, job = fit.task, fit.model, current_job()
    examples = [data.examples for data in (task.training, task.validation) if data]
    # Only fine-tuning changes the initial vectors, whereas matrices may start at random.
    vectors = [x.numpy() for x in model.trainable_variables if x.shape.rank == 1]
    classes = [fit.component, *map(type, layers_of(model)), type(model.optimizer)]
    code = [describe_code(*filter(is_users, classes)), model.optimizer.get_config()]
    names = {
        "config": digest([type(model).__name__, model.config, task.epochs]),
        "settings": digest([job.settings.changing_the_model(), task.rate_scale]),
        "data": digest(list(_checksums([*examples, task.labels]))),
        "starting weights": digest(list(_checksums(vectors))),
    }
    # The name leaves out what the config holds, since Keras tracks it, and must stay as released.
    details = {"config": digest(model.config, tracked=True), "code": digest(code)}
    # An entity that only another model's examples have still widens a layer of this one.
    tags = [spec.num_tags for spec in getattr(model, "_entity_tag_specs", None) or ()]
    details["entity tags"] = digest(tags)
    return Identity(names, {**details, **fit.reads, **callback_digests(fit.callbacks)})


def _checksums(value: object) -> Iterator[object]:
    if isinstance(value, np.ndarray):
        yield value.shape, checksum(value)
    elif isinstance(value, (list, tuple, dict)):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _checksums(member)
    elif hasattr(value, "__dict__"):
        yield from _checksums(vars(value))
    else:
        yield value
