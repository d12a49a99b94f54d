"""The `rasa` command under a launcher: rank 0 runs it, and the other ranks work for it."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import sys
from typing import Callable

from hvd_rasa.cluster import launcher
from hvd_rasa.cluster.failure import ending_job_on_failure
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.remote_calls import order, serve_calls
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import Stock, logs, training
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch, install


def run_command(around: Callable[[Callable[[], None]], None] = lambda main: main()) -> None:
    """Returns only on success. `around` receives Rasa's `main`, and must call it."""
    trains = _trains(sys.argv[1:])
    if not (trains or launcher.under_mpi() or launcher.under_gloo()):
        import rasa.__main__

        rasa.__main__.main()  # If it comes to train, `calls.py` starts a job for that.
        return
    job = current_job()
    os.environ["HVD_RASA"] = "0"  # Child processes of Rasa must not join this job.
    with ending_job_on_failure(job.failures, training.readable), contextlib.ExitStack() as stack:
        if trains:
            stack.enter_context(training.on_this_job(takes_snapshots=sys.argv[1] == "train"))
            training.take_over_process()
        elif job.world.rank == 0 < job.world.size - 1:
            logger.info("this command runs once, on rank 0")
        if job.world.rank == 0:
            _lead(trains, around)
        else:
            _follow(trains)
    gc.freeze()  # Python would collect every traced graph on its way out.


def _trains(arguments: list[str]) -> bool:
    asks_for_help = {"-h", "--help"} & set(arguments)
    # Cross-validation and a comparison of configs both train.
    tests_by_training = any(word.startswith(("--cross", "--con", "-c")) for word in arguments)
    command = arguments[0] if arguments else None
    return not asks_for_help and (command == "train" or (command == "test" and tests_by_training))


def _lead(trains: bool, around: Callable[[Callable[[], None]], None]) -> None:
    with contextlib.ExitStack() as starting:
        starting.enter_context(logs.importing() if trains else contextlib.nullcontext())
        import rasa.__main__
        import rasa.telemetry

        def when_logging_is_set(stock: Callable[..., None], *args: object) -> None:
            starting.close()
            stock(*args)
            logger.setLevel(logging.getLogger("rasa").level)  # As `--quiet` and `--debug` say.
            training.patch_rasa()
            if sys.argv[1] == "train":
                parts = ("train_core", "train_nlu")
                install(Patch(rasa.model_training, name, _requiring_a_model) for name in parts)

        # Rasa is patched only then, since it sets TensorFlow's logging before it imports that.
        install([Patch(rasa.telemetry, "initialize_error_reporting", when_logging_is_set)] * trains)
        try:
            around(rasa.__main__.main)
        except SystemExit as stop:
            if stop.code:
                raise
    if trains:
        training.conclude()
    order(None)


def _requiring_a_model(stock: Stock, *args: object, **kwargs: object) -> object:
    """Without data, stock's `train nlu` and `train core` say so, but then exit as a success."""
    if model := stock(*args, **kwargs):
        return model
    raise HvdRasaError("No model was trained, for the reason that Rasa gives above.")


def _follow(trains: bool) -> None:
    with logs.silenced():
        if trains:
            sys.path.insert(1, os.getcwd())  # As Rasa does, for the project's own components.
            training.patch_rasa()
        serve_calls()
