"""Exports the compiled programs of a DIET update, with inputs and this CPU's results.

launch/with-env rasa python -m benchmarks.gpu_replay.export PROJECT FILE
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks.gpu_replay.baseline import stock_step
from benchmarks.gpu_replay.bundle import Bundle
from benchmarks.gpu_replay.exporter import GRADIENT, Exporter
from benchmarks.rasa_fits import fits_in, runner_for
from benchmarks.runs import copy_project
from hvd_rasa.frameworks.rasa.fit.task import Fit


def export(fit: Fit) -> Bundle:
    """The batch is the first of the last epoch, in the shape that training would give it."""
    runner, data = runner_for(fit, on_gpu=True), fit.task.training
    batch, model = data.sampler.batches(fit.task.epochs - 1)[0], runner.model
    shares = runner.shares(data, batch)
    if len(shares) > 1:
        raise SystemExit("The batch needs micro-batches. Raise HVD_RASA_MEMORY_BUDGET.")
    weights = model.trainable_variables
    length = sum(weight.shape.num_elements() for weight in weights)
    exporter = Exporter(f"{fit.task.name}, {length:,} weights, {len(batch)} examples", weights)

    (upload,) = runner.gradients.upload(shares, 0)
    program = runner.gradients.program(upload, forward_only=False, is_alone=True)
    exporter.add("passes", program.function, program.arguments(upload, None), GRADIENT)
    gradient = exporter.seed(GRADIENT, [length], 0.01)
    exporter.add("update", runner.synchroniser.compiled_update, [gradient])
    runner.end_training()
    exporter.add("baseline", *stock_step(model, data.examples.collate(batch, batch)), "loss")
    exporter.bundle.updates = {"hvd-rasa": ["passes", "update"], "baseline": ["baseline"]}
    return exporter.bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a Rasa project with a DIETClassifier")
    parser.add_argument("file", type=Path, help="the file to write")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        copy_project(arguments.project, Path(scratch, "project"), [])
        fits = fits_in(Path(scratch, "project"), "xla")
    fit = next((fit for fit in fits if "DIET" in fit.task.name), None)
    if not fit:
        parser.error(f"{arguments.project} trains no DIETClassifier")
    export(fit).save(arguments.file)
    print(f"wrote {arguments.file}: {arguments.file.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
