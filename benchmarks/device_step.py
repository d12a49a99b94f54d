"""What the `xla` engine costs the host: compilations in 100 epochs, and preparing a step.

taskset -c 0 launch/with-env rasa python -m benchmarks.device_step PROJECT
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Callable, TypeVar

import numpy as np

from benchmarks.rasa_fits import engine_of, fits_in
from benchmarks.rasa_runs import with_epochs
from benchmarks.runs import copy_project
from hvd_rasa.frameworks.rasa.fit.task import Fit
from hvd_rasa.frameworks.rasa.models.inputs import Step

_EPOCHS = 100
T = TypeVar("T")


def _timed(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def measure(fit: Fit) -> None:
    engine, data = engine_of(fit), fit.task.training
    seconds = []
    for epoch in (0, _EPOCHS // 2, _EPOCHS - 1):
        step = Step.of(data.sampler.batches(epoch)[0], 0, 0, training=True)
        seconds.append(_timed(engine.step, data, step, True, 1.0)[1])
    print("the first step of each shape:", ", ".join(f"{x:.0f} s" for x in seconds))
    own = [np.arange(len(step.examples))]
    steps = [step._replace(examples=batch) for batch in data.sampler.batches(epoch)[:-1]]
    seconds = [_timed(engine.source.calls, data, each, own)[1] for each in steps * 5]
    print(f"preparing a step of {len(own[0])}: {statistics.median(seconds) * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="its first neural model is measured")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "project")
        copy_project(parser.parse_args().project, folder, [with_epochs(_EPOCHS)])
        fit = fits_in(folder, "xla")[0]
    measure(fit)


if __name__ == "__main__":
    main()
