"""`hvd-rasa plan`: prepares a project as `rasa train` does, and describes its steps instead."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Callable, Iterator, Sequence

import numpy as np
import psutil

from hvd_rasa.batching.placement import place, seconds_of
from hvd_rasa.batching.plan import plan_step
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa.commands.command import run_command
from hvd_rasa.util.console import counted, duration, readable_size
from hvd_rasa.util.patching import Patch, installed

if TYPE_CHECKING:
    from hvd_rasa.frameworks.rasa.fit.task import Fit, Work

_FLOAT = 4


class _Described(BaseException):
    """Stops the graph once the plan is printed. Rasa would wrap an ordinary exception."""


def show_plan(ranks: int, cores: int, train_arguments: Sequence[str]) -> None:
    sys.argv = ["rasa", "train", *train_arguments]
    os.environ["RASA_MAX_CACHE_SIZE"] = "0"  # So that nothing is stored, and nothing is skipped.

    def around(main: Callable[[], None]) -> None:
        from rasa.engine.storage.local_model_storage import LocalModelStorage

        from hvd_rasa.frameworks.rasa.fit.task import Fit
        from hvd_rasa.frameworks.rasa.graph.placement import limit_of, reason_for, to_place
        from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank

        idle = psutil.Process().memory_info().rss

        def describe(work: Sequence[Work]) -> None:
            if not any(isinstance(each, Fit) for each in work):
                nothing_to_plan()
            devices = current_job().devices
            models = [to_place(each, 0, devices) for each in work]
            turns = place(models)
            for index, team in turns:
                if isinstance(fit := work[index], Fit):
                    model = models[index]
                    reason = reason_for(len(team), model, limit_of(fit, model, devices))
                    outlook = f"in about {duration(model.seconds[len(team)])}{reason}"
                    print("\n".join(_lines(fit, team, outlook, idle)), flush=True)
            print(_expected_time(seconds_of(models, turns), ranks, cores), flush=True)
            raise _Described

        def nothing_to_plan(*_: object) -> None:
            raise HvdRasaError("This config has no DIET, ResponseSelector or TED to plan for.")

        no_archive = Patch(LocalModelStorage, "create_model_package", nothing_to_plan)
        with on_this_rank(ranks, describe), installed([no_archive]):
            try:
                main()
            except _Described:
                return

    run_command(around)


def _expected_time(training: float, ranks: int, cores: int) -> str:
    preparation = stopwatch.elapsed()
    on_cpus = current_job().device.gpu is None
    line = (
        f"Expected time {'with a CPU core for each of' if on_cpus else 'on'} "
        f"{counted(ranks, 'rank')}: about {duration(preparation + training)}. Preparation took "
        f"{duration(preparation)} here, and the rest is a rough estimate."
    )
    if on_cpus and cores < ranks:
        return f"{line} This node has only {counted(cores, 'core')}."
    return line


def _lines(fit: Fit, team: Sequence[int], outlook: str, idle: int) -> Iterator[str]:
    task, data, ranks = fit.task, fit.task.training, len(team)
    # The last epoch has the largest batches.
    batches = data.sampler.batches(task.epochs - 1)
    yield (
        f"{task.name}: {counted(data.examples.count, 'example')}, {counted(task.epochs, 'epoch')}. "
        f"The last has {counted(len(batches), 'step')} of up to {len(batches[0])}."
    )
    engine = task.options.engine
    yield f"  trains on {counted(ranks, 'rank')} with {engine}, {outlook}"
    footprint, tokens, computed = task.batcher.footprint, 0, 0
    # The weights and their two moments, in the Keras model and as the engine holds them.
    weights = task.estimates.weights * _FLOAT * (3 + 3 / ranks)
    for rank in range(ranks):
        micro_batches = [
            data.lengths[batch][each]
            for batch in batches
            for each in plan_step(data.lengths[batch], rank, ranks, task.batcher)
        ]
        own = sum(int(each.sum()) for each in micro_batches)
        tokens += own
        pads = footprint.per_padded_pair > 0
        computed += sum(len(each) * int(each.max()) for each in micro_batches) if pads else own
        largest = max(map(footprint.of, micro_batches), default=0)
        # Rank 0 also holds the project, as this process does now.
        base = psutil.Process().memory_info().rss if team[rank] == 0 else idle
        examples = sum(map(len, micro_batches))
        yield (
            f"  rank {team[rank]}: {counted(examples, 'example')}, {counted(own, 'token')}, "
            f"{len(micro_batches):,} micro-batches of up to {readable_size(largest)}; "
            f"expected peak {readable_size(base + weights + largest)}"
        )
    stock = sum(len(batch) * int(np.max(data.lengths[batch])) for batch in batches)
    yield f"  padding: {1 - tokens / computed:.0%} (stock Rasa: {1 - tokens / stock:.0%})"
    yield f"  memory budget for a micro-batch: {readable_size(task.batcher.budget)}"
    yield from (f"  {line}" for line in fit.outliers or ["no outliers"])
