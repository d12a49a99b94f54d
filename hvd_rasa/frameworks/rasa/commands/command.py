"""The `rasa` command under a launcher: rank 0 runs it, and the other ranks work for it."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import sys
from types import ModuleType
from typing import Callable, NamedTuple, cast

from hvd_rasa.cluster import launcher
from hvd_rasa.cluster.control.failure import ending_job_on_failure
from hvd_rasa.cluster.control.remote_calls import has_a_core, order, serve_calls
from hvd_rasa.cluster.installation import framework_fault
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import Stock, logs
from hvd_rasa.frameworks.rasa.commands import training
from hvd_rasa.frameworks.rasa.engines import trains_with_kernels
from hvd_rasa.kernels import compiler
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch, install


def run_command(around: Callable[[Callable[[], None]], None] = lambda main: main()) -> None:
    """Returns only on success. `around` receives Rasa's `main`, and must call it."""
    command = _Command.of(sys.argv[1:])
    if command.predicts:
        compiler.start_compiling()
    if not (command.uses_ranks or launcher.under_mpi() or launcher.under_gloo()):
        _run_rasa(command, around)  # If it comes to train, `calls.py` starts a job for that.
        return
    job = current_job()
    os.environ["HVD_RASA"] = "0"  # Child processes of Rasa must not join this job.
    with ending_job_on_failure(job.failures, training.readable), contextlib.ExitStack() as stack:
        if command.uses_ranks:
            stack.enter_context(training.on_this_job(takes_snapshots=command.name == "train"))
            training.take_over_process()
        elif job.world.rank == 0 < job.world.size - 1:
            logger.info("this command runs once, on rank 0")
        if job.world.rank == 0:
            _lead(command, around)
        else:
            _follow(command)
    gc.freeze()  # Python would collect every traced graph on its way out.


class _Command(NamedTuple):
    name: str  # Empty if nothing of it is ours.
    trains: bool = False

    @classmethod
    def of(cls, arguments: list[str]) -> _Command:
        name = arguments[0] if arguments and not {"-h", "--help"} & set(arguments) else ""
        # Cross-validation and a comparison of configs both train.
        tests_by_training = any(word.startswith(("--cross", "--con", "-c")) for word in arguments)
        if name == "train" or (name == "test" and tests_by_training):
            return cls(name, trains=True)
        loads = name in ("test", "shell", "run") and arguments[:2] != ["run", "actions"]
        return cls(name if loads and not framework_fault("rasa") else "")

    @property
    def uses_ranks(self) -> bool:
        return self.name in ("train", "test")

    @property
    def predicts(self) -> bool:
        return bool(self.name) and not self.trains


def _lead(command: _Command, around: Callable[[Callable[[], None]], None]) -> None:
    _run_rasa(command, around)
    if command.name == "test":
        from hvd_rasa.frameworks.rasa.commands.evaluation import draw_plots

        draw_plots()
    if command.trains:
        training.conclude()
    order(None)


def _run_rasa(command: _Command, around: Callable[[Callable[[], None]], None]) -> None:
    with contextlib.ExitStack() as starting:
        if command.name:
            starting.enter_context(logs.importing())
            gc.disable()  # Until Rasa is patched. What is imported is no garbage.
        import rasa.__main__
        import rasa.telemetry

        def when_logging_is_set(stock: Callable[..., None], *args: object) -> None:
            starting.close()
            stock(*args)
            logger.setLevel(logging.getLogger("rasa").level)  # As `--quiet` and `--debug` say.
            _patch_rasa(command)
            if command.name == "train":
                parts = ("train_core", "train_nlu")
                install(Patch(rasa.model_training, name, _requiring_a_model) for name in parts)

        # Rasa is patched only then, since it sets TensorFlow's logging before it imports that.
        if command.name:
            install([Patch(rasa.telemetry, "initialize_error_reporting", when_logging_is_set)])
        try:
            around(rasa.__main__.main)
        except SystemExit as stop:
            if stop.code:
                raise


def _patch_rasa(command: _Command) -> None:
    """For the rest of this process."""
    if command.trains:
        training.announce()
    # TensorFlow Lite imports JAX if it can, which takes long and serves no model of Rasa's.
    hidden = sys.modules.setdefault("jax", cast(ModuleType, None)) is None
    with logs.importing():
        from hvd_rasa.frameworks.rasa.commands import patches
    if hidden:
        del sys.modules["jax"]
    stopwatch.begin("reading the project")
    if command.name == "test":
        install(patches.testing_patches(command.trains))
    else:
        install(patches.training_patches() if command.trains else patches.serving_patches())
    gc.freeze()
    gc.enable()


def _requiring_a_model(stock: Stock, *args: object, **kwargs: object) -> object:
    """Without data, stock's `train nlu` and `train core` say so, but then exit as a success."""
    if model := stock(*args, **kwargs):
        return model
    raise HvdRasaError("No model was trained, for the reason that Rasa gives above.")


def _follow(command: _Command) -> None:
    with logs.silenced():
        if command.trains or (command.uses_ranks and has_a_core()):
            sys.path.insert(1, os.getcwd())  # As Rasa does, for the project's own components.
            _patch_rasa(command)
            # While rank 0 reads the project, the others have time for this.
            if trains_with_kernels() and compiler.are_compiled():
                compiler.load_all()
        serve_calls()
