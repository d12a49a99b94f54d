"""Snapshots of Rasa's models. Any rank may train one, and rank 0 keeps them all."""

from __future__ import annotations

import dataclasses
import zlib
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
from rasa.utils.tensorflow.callback import RasaModelCheckpoint

from hvd_rasa.cluster.job import current_job
from hvd_rasa.console import say
from hvd_rasa.hosts.rasa import keeper
from hvd_rasa.hosts.rasa.fit.task import Fit, Task
from hvd_rasa.hosts.rasa.step.gradients import build
from hvd_rasa.snapshots.store import Snapshot, digest


def with_snapshots(fit: Fit) -> Fit:
    """On the rank that owns the model. The task takes along what there is to resume from."""
    task = fit.task
    if not keeper.is_open():
        return fit
    snapshot = keeper.latest(task.name, _identity(fit))
    if snapshot:
        # Without `random_seed`, Rasa took the seed from the clock.
        fit.model.random_seed = task.recipe.seed = snapshot.facts["seed"]
        for data in filter(None, (task.training, task.validation)):
            data.schedule.seed = snapshot.facts["seed"]
        whole = snapshot.epoch >= task.epochs
        say(f"Resuming from {'the end' if whole else snapshot.position} of {task.name}")
    return dataclasses.replace(fit, task=dataclasses.replace(task, saves=True, resume=snapshot))


def state_of(model: Any) -> list[Any]:
    slots = model.optimizer.variables
    return [*model.variables, *(slots() if callable(slots) else slots)]


def restore(task: Task, model: Any, callbacks: Sequence[Any]) -> None:
    assert task.resume
    arrays = task.resume.arrays
    build(model, task.sample(), task.options)
    if hasattr(model.optimizer, "build"):
        model.optimizer.build(model.trainable_variables)
    else:
        model.optimizer._create_all_weights(model.trainable_variables)
    for place, variable in enumerate(state_of(model)):
        variable.assign(arrays[f"state/{place}"])
    for best in _checkpoints(callbacks):
        best.best_metrics_so_far = task.resume.facts["best"]
        best.checkpoint_file.parent.mkdir(parents=True, exist_ok=True)
        for name in (name for name in arrays if name.startswith("best/")):
            best.checkpoint_file.with_name(Path(name).name).write_bytes(arrays[name].tobytes())


def save(
    task: Task, model: Any, callbacks: Sequence[Any], epoch: int, step: int, **facts: Any
) -> None:
    arrays = {f"state/{place}": x.numpy() for place, x in enumerate(state_of(model))}
    for best in _checkpoints(callbacks):
        facts["best"] = best.best_metrics_so_far
        for path in best.checkpoint_file.parent.glob("checkpoint*"):
            arrays[f"best/{path.name}"] = np.fromfile(path, np.uint8)
    keeper.save(task.name, Snapshot(epoch, step, {**facts, "seed": model.random_seed}, arrays))


def _checkpoints(callbacks: Sequence[Any]) -> list[Any]:
    return [callback for callback in callbacks if isinstance(callback, RasaModelCheckpoint)]


def _identity(fit: Fit) -> dict[str, str]:
    task, model, job = fit.task, fit.model, current_job()
    examples = [data.examples for data in (task.training, task.validation) if data]
    # Only fine-tuning changes these, whereas matrices may start from other random values.
    vectors = [x.numpy() for x in model.trainable_variables if x.shape.rank == 1]
    return {
        "config": digest([type(model).__name__, model.config, task.epochs]),
        "settings": digest([job.settings.changing_the_model(), task.rate_scale]),
        "data": digest(list(_checksums([*examples, task.labels]))),
        "starting weights": digest(list(_checksums(vectors))),
    }


def _checksums(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value.shape, zlib.crc32(np.ascontiguousarray(value).data)
    elif isinstance(value, (list, tuple, dict)):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _checksums(member)
    elif hasattr(value, "__dict__"):
        yield from _checksums(vars(value))
    else:
        yield value
