"""Prepares a Rasa project as `rasa train` does, and stops before any model trains."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Sequence

import rasa.model_training

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.frameworks.rasa.commands.patches import training_patches
from hvd_rasa.frameworks.rasa.engines.device import DeviceEngine
from hvd_rasa.frameworks.rasa.fit import request
from hvd_rasa.frameworks.rasa.fit.task import Fit, Work
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from hvd_rasa.util.patching import Patch, installed


class _Prepared(BaseException):
    """Rasa would wrap an ordinary exception."""


def fits_in(folder: Path | str, engine: str) -> list[Fit]:
    fits: list[Fit] = []

    def stop(ready: Sequence[Work]) -> None:
        fits.extend(each for each in ready if isinstance(each, Fit))
        raise _Prepared

    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        stack.enter_context(installed(training_patches()))
        stack.enter_context(
            installed(
                [
                    Patch(
                        request,
                        "choose_engine",
                        lambda stock, *x: stock(*x)._replace(engine=engine),
                    )
                ]
            )
        )
        with on_this_rank(train=stop), contextlib.suppress(_Prepared):
            rasa.model_training.train("domain.yml", "config.yml", ["data"], force_training=True)
    return fits


def engine_of(fit: Fit, **options: object) -> DeviceEngine:
    """On this process alone, and with a model of its own."""
    task = replace(fit.task, options=fit.task.options._replace(**options))  # type: ignore[arg-type]
    return DeviceEngine(task, task.recipe.make(), Group(), 0)
