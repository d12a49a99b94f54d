"""Training that starts from Python: `hvd_rasa.train`, and Rasa's own functions for it.

In a launched script, all ranks make the call and train together. Any other process starts a job
for the call, so that a server or a notebook is not patched, and outlives a failure.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import pickle
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence, cast

from hvd_rasa.cluster import launcher
from hvd_rasa.cluster.control.failure import ending_job_on_failure
from hvd_rasa.cluster.control.remote_calls import order, serve_calls
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import logs
from hvd_rasa.frameworks.rasa.commands import training
from hvd_rasa.run.supervisor import Launch
from hvd_rasa.settings import read_settings
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.notices import supervisor
from hvd_rasa.util.patching import Patch, install, installed, replaced

if TYPE_CHECKING:
    from rasa.model_training import TrainingResult

_CALL, _ANSWER = "call", "answer"  # The files in which a job gets its call, and answers.


class TrainingCall(NamedTuple):
    function: str  # In `rasa.model_training`.
    args: Sequence[object]
    kwargs: dict[str, object]

    def stock(self) -> Callable[..., object]:
        return inspect.unwrap(
            getattr(importlib.import_module("rasa.model_training"), self.function)
        )

    def make(self) -> object:
        return self.stock()(*self.args, **self.kwargs)


def train(
    domain: str,
    config: str,
    training_files: str | list[str],
    output: str = "models",
    *args: object,
    ranks: int | None = None,
    **kwargs: object,
) -> TrainingResult:
    """`rasa.train` on `ranks` ranks: by default one for each GPU, or else for each core."""
    if ranks is not None and (not isinstance(ranks, int) or ranks < 1):
        raise HvdRasaError(f"ranks={ranks!r} is not valid: expected a whole number, 1 or more.")
    call = TrainingCall("train", (domain, config, training_files, output, *args), kwargs)
    return cast("TrainingResult", _dispatch(call, ranks))


def take_over(model_training: ModuleType) -> None:
    """`autostart.py` calls this once a launched process, or one with HVD_RASA=1, has the module."""

    def instead(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        return _dispatch(TrainingCall(stock.__name__, args, kwargs), None)

    install(Patch(model_training, name, instead) for name in ("train", "train_core", "train_nlu"))


def _dispatch(call: TrainingCall, ranks: int | None) -> object:
    if launcher.under_mpi() or launcher.under_gloo():
        return _in_launched_script(call, ranks)
    modules = _modules_of_components()
    if "__main__" in modules:
        logger.warning(
            "training in this process, since other ranks cannot import a component that this "
            "script or notebook defines. Move it to a module."
        )
        return _in_launched_script(call, None)
    is_single_rank = supervisor() and ranks is None
    return _in_new_job(call, 1 if is_single_rank else ranks, modules)


def _modules_of_components() -> list[str]:
    """A config may name a component by its class alone, once its module has been imported."""
    recipes = sys.modules.get("rasa.engine.recipes.default_recipe")
    registered = recipes.DefaultV1Recipe._registered_components.values() if recipes else ()
    modules = {each.clazz.__module__ for each in registered}
    return sorted(name for name in modules if not name.startswith("rasa."))


def _in_launched_script(call: TrainingCall, ranks: int | None) -> object:
    job = current_job()
    if ranks not in (None, job.world.size):
        raise HvdRasaError(
            f"ranks={ranks}, but the launcher has started {counted(job.world.size, 'rank')}."
        )
    if not world().all_are("training a Rasa model"):
        logger.warning(f"only some ranks have called {call.function}, so each trains alone")
        return _alone(call)
    if len(set(world().allgather("comparing arguments", repr(call)))) > 1:
        if job.world.rank == 0:
            logger.warning("the ranks gave different arguments, so each trains alone")
        return _alone(call)
    stopwatch.restart()
    # An error on one rank cannot be caught, since the others are left in the middle of training.
    on_failure = ending_job_on_failure(job.failures, training.readable)
    with on_failure if job.world.size > 1 else contextlib.nullcontext():
        return _train_together(call.make)


def _alone(call: TrainingCall) -> object:
    patches = training.load_patches()
    from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank

    with replaced(current_job(), "settings", read_settings()), installed(patches), on_this_rank():
        return call.make()


def _train_together(make_call: Callable[[], object]) -> object:
    """A collective. Rank 0 makes the call, and all ranks return its result."""
    ranks, result = current_job().world, None
    # A script may have changed a variable, or the validation file, since its last call.
    settings = ranks.broadcast(read_settings() if ranks.rank == 0 else None)
    with replaced(current_job(), "settings", settings), training.on_this_job(takes_snapshots=True):
        if ranks.rank == 0:
            with installed(training.load_patches()):
                result = make_call()
            training.conclude()
            order(None)
        else:
            with logs.silenced(), installed(training.load_patches()):
                serve_calls()
    return ranks.broadcast(result)


def _in_new_job(call: TrainingCall, ranks: int | None, modules: list[str]) -> object:
    with tempfile.TemporaryDirectory() as folder:
        asked = sys.path, logger.level, modules, pickle.dumps(call)
        Path(folder, _CALL).write_bytes(pickle.dumps(asked))
        command = [sys.executable, "-m", __name__, folder]
        outcome = Launch(command, ranks).run()
        answer = Path(folder, _ANSWER)
        if not outcome.status:
            return pickle.loads(answer.read_bytes())
        failure = HvdRasaError(outcome.cause)
        try:
            error = pickle.loads(answer.read_bytes())
        except Exception:  # It was another rank's, or its class cannot be made from a pickle.
            raise failure from None
        if isinstance(error, HvdRasaError) or not isinstance(error, BaseException):
            raise failure
        raise error from failure


def work(folder: Path) -> None:
    """One rank of the job that `_in_new_job` starts."""
    os.environ["HVD_RASA"] = "0"  # Rasa's functions must not start yet another job.
    job = current_job()
    with ending_job_on_failure(job.failures, training.readable):
        sys.path[:], level, modules, call = pickle.loads((folder / _CALL).read_bytes())
        logger.setLevel(level)
        training.take_over_process()
        with logs.importing():
            logs.follow_level(level)
        for name in modules:
            importlib.import_module(name)

        def make_call() -> None:
            try:
                result = pickle.loads(call).make()
            except BaseException as error:
                with contextlib.suppress(Exception):
                    (folder / _ANSWER).write_bytes(pickle.dumps(error))
                raise
            (folder / _ANSWER).write_bytes(pickle.dumps(result))

        _train_together(make_call)


if __name__ == "__main__":
    # Under its own name, by which the call was pickled.
    importlib.import_module(__spec__.name).work(Path(sys.argv[1]))
