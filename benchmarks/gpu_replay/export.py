"""Exports the compiled programs of a Rasa model's update, with inputs and this CPU's results.

launch/with-env rasa python -m benchmarks.gpu_replay.export PROJECT FILE [--model TED]
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from rasa.nlu.classifiers.diet_classifier import DIET

from benchmarks.gpu_replay.baseline import stock_step
from benchmarks.gpu_replay.bundle import Bundle
from benchmarks.gpu_replay.exporter import GRADIENT, Exporter
from benchmarks.rasa_fits import engine_of, fits_in
from benchmarks.runs import copy_project
from hvd_rasa.data_parallel.update.synchroniser import synchroniser_of
from hvd_rasa.frameworks.rasa.engines.own_model import OwnModel
from hvd_rasa.frameworks.rasa.fit.task import Fit
from hvd_rasa.frameworks.rasa.models.inputs import Step


def export(fit: Fit) -> Bundle:
    """The batch is the first of the last epoch, in the shape that training would give it."""
    engine, data = engine_of(fit, on_gpu=True), fit.task.training
    batch, model = data.sampler.batches(fit.task.epochs - 1)[0], engine.model
    step, weights = Step.of(batch, 0, 0, training=True), model.trainable_variables
    length = sum(weight.shape.num_elements() for weight in weights)
    exporter = Exporter(f"{fit.task.name}, {length:,} weights, {len(batch)} examples", weights)

    (call,) = engine.source.calls(data, step, [np.arange(len(batch))])
    if not call.program.is_whole_update:
        raise SystemExit("The batch needs micro-batches. Raise HVD_RASA_MEMORY_BUDGET.")

    @tf.function(jit_compile=True, autograph=False)
    def passes(buffer: tf.Tensor) -> tf.Tensor:
        return engine.gradient([call._replace(arguments=[buffer])], decodes=False).gradient

    used = [*model.variables, call.program.sums]
    exporter.add("passes", passes, [tf.constant(call.arguments[0])], GRADIENT, used)
    gradient = exporter.seed(GRADIENT, [length], 0.01)
    synchroniser = synchroniser_of(model.optimizer)
    assert synchroniser
    exporter.add("update", synchroniser.compiled_update, [gradient])
    engine.end_training()
    exporter.bundle.updates = {"hvd-rasa": ["passes", "update"]}
    if isinstance(model, DIET):  # The shapes of stock's TED depend on values, which XLA refuses.
        arrays = OwnModel.arguments(data, step, np.arange(len(batch)))
        exporter.add("baseline", *stock_step(model, arrays), "loss")
        exporter.bundle.updates["baseline"] = ["baseline"]
    return exporter.bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a Rasa project")
    parser.add_argument("file", type=Path, help="the file to write")
    parser.add_argument("--model", default="DIET", help="how its name begins (default: DIET)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        copy_project(arguments.project, Path(scratch, "project"), [])
        fits = fits_in(Path(scratch, "project"), "xla")
    fit = next((fit for fit in fits if fit.task.name.startswith(arguments.model)), None)
    if not fit:
        parser.error(f"{arguments.project} trains only {[fit.task.name for fit in fits]}")
    export(fit).save(arguments.file)
    print(f"wrote {arguments.file}: {arguments.file.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
