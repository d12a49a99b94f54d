"""Loads a registered Lingvo task, and builds it with only this rank's cells."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pkgutil
import sys
from pathlib import Path
from typing import Callable, ContextManager

from lingvo import compat as tf
from lingvo import model_imports, model_registry, tasks
from lingvo.core import base_model, cluster_factory, gpipe, py_utils
from lingvo.core.hyperparams import Params
from lingvo.tasks.lm.layers import GPipeTransformerLm

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo.flags import TrainerFlags
from hvd_rasa.util.patching import Patch, installed

_ADVICE = (
    "Lingvo's wheel has no params, so clone https://github.com/tensorflow/lingvo and name that "
    "folder with --checkout."
)


def start_lingvo(shows_log: bool) -> None:
    tf.flags.FLAGS(["hvd-rasa"])
    py_utils.SetEagerMode(True)
    if shows_log:
        tf.logging.use_absl_handler()
        tf.logging.set_verbosity(tf.logging.INFO)


def cluster_of(flags: TrainerFlags, ranks: int) -> ContextManager[object]:
    """Tells Lingvo the size of the job, by which it scales the batch and some schedules."""
    params = cluster_factory.Cluster.Params().Set(mode="sync", job="trainer_client")
    size = flags.worker_split_size or 1
    params.worker.Set(cpus_per_replica=size * flags.batches(ranks), devices_per_split=size)
    return cluster_factory.Cluster(params)


def load_params(flags: TrainerFlags) -> Params:
    name, params = flags.model, find_params(flags.model, flags.checkout)
    try:
        params.FromText(flags.model_params_override.replace(";", "\n"))
    except (AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise HvdRasaError(f"--model_params_override cannot be applied: {error}") from None
    task: Params = params.task if "task" in params else None
    kind = task.lm.cls if task and "lm" in task else task.cls if task else params.cls
    if not issubclass(kind, GPipeTransformerLm):
        raise HvdRasaError(f"{name} has a {kind.__name__}, and only a GPipeTransformerLm can run.")
    for setting in ("init_from_checkpoint_rules", "learner"):
        if task.train.Get(setting):
            raise HvdRasaError(f"{name} sets train.{setting}, which is not supported.")
    # This gives the optimizer's slots the names that Lingvo's own trainer looks for.
    task.train.optimizer.clear_variable_scope = True
    return params


def cell_count(params: Params) -> int:
    splits = params.task.lm.stack.splits
    return splits if isinstance(splits, int) else len(splits)


def micro_batch_count(params: Params, rows: int) -> int:
    """`rows` are those of one replica."""
    stack = params.task.lm.stack
    return -(-rows // stack.micro_batch_size) if stack.micro_batch_size else stack.num_micro_batches


def make_model(params: Params, cells: range) -> base_model.BaseModel:
    names = [f"cell_{cell}" for cell in cells]

    def leave_others_empty(stock: Callable[..., None], layer: object, own: Params) -> None:
        is_other = own.name.startswith("cell_") and own.name not in names
        stock(layer, own.Copy().Set(sub=[]) if is_other else own)

    py_utils.GetOrCreateGlobalStepVar()
    with installed([Patch(gpipe.FeatureExtractionLayer, "__init__", leave_others_empty)]):
        return params.Instantiate()


def find_params(name: str, checkout: str | None) -> Params:
    # This comes after Lingvo is imported. In a checkout, it would otherwise be imported from the
    # sources there, which lack the compiled operations.
    sys.path.insert(0, os.getcwd())
    if checkout:
        _add_tasks_of(checkout)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # It lists every module that it tries.
            model_imports.ImportParams(name)
    except (LookupError, ValueError) as error:
        reason = _why_not_found(name, checkout, error)
        raise HvdRasaError(f"{name} is not a registered Lingvo model: {reason}") from None
    except ImportError as error:
        advice = "The checkout may be of another version than the wheel." if checkout else _ADVICE
        hint = f" {advice}" if (error.name or "").startswith("lingvo") else ""
        raise HvdRasaError(f"The module of {name} cannot be imported: {error}.{hint}") from None
    # The public function of this name would first import the params of every task.
    known = model_registry._ModelRegistryHelper.GetAllRegisteredClasses()
    if name not in known:
        raise HvdRasaError(
            f"{name} is not a registered Lingvo model. "
            f"Its module registers {', '.join(sorted(known)) or 'none'}."
        )
    return model_registry._ModelRegistryHelper.GetParams(name, "Train")


def _add_tasks_of(checkout: str) -> None:
    """The checkout's folders are searched last, so they give only what the wheel lacks."""
    folder = Path(checkout, "lingvo", "tasks").expanduser().absolute()
    if not folder.is_dir():
        raise HvdRasaError(f"--checkout {checkout} is not a Lingvo checkout: {folder} is missing.")
    for task in pkgutil.iter_modules(tasks.__path__):
        package = importlib.import_module(f"lingvo.tasks.{task.name}")
        package.__path__.append(str(folder / task.name))
    tasks.__path__.append(str(folder))


def _why_not_found(name: str, checkout: str | None, error: Exception) -> str:
    task, _, rest = name.partition(".")
    module = rest.rpartition(".")[0].replace(".", "/")
    is_missing = str(error).startswith("Could not find any valid import paths")
    if not is_missing:
        return str(error)
    if not module:
        return f"{task}.py is not in the working directory or on Python's path."
    file = f"lingvo/tasks/{task}/params/{module}.py"
    return f"--checkout {checkout} has no {file}." if checkout else f"{file} is missing. {_ADVICE}"
