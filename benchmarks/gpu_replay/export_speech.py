"""Exports the compiled programs of a speech model's update, with inputs and this CPU's results.

launch/with-env asr python -m benchmarks.gpu_replay.export_speech FILE CONFIG DATADIR [FLAG...]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Sequence

import tensorflow as tf
from tensorflow_asr.schemas import TrainData, TrainInput, TrainLabel

from benchmarks.gpu_replay.bundle import Bundle
from benchmarks.gpu_replay.exporter import GRADIENT, Exporter
from hvd_rasa.cluster.job import current_job
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.frameworks.asr.data.audio import AudioCache
from hvd_rasa.frameworks.asr.data.checks import load_corpora
from hvd_rasa.frameworks.asr.flags import read_flags
from hvd_rasa.frameworks.asr.planning import make_plans
from hvd_rasa.frameworks.asr.project import SEED, Project, load_project
from hvd_rasa.frameworks.asr.step.probe import Probe
from hvd_rasa.frameworks.asr.step.program import SpeechPass


def export(project: Project, with_baseline: bool) -> Bundle:
    """The batch is the first of the first epoch, in the shape that training would give it."""
    model, probe = project.model, Probe(project.model)
    corpora = load_corpora(project, probe, AudioCache(current_job().node, None))
    plan = make_plans(project, corpora, probe, 1)["training"]
    (step,) = plan.steps([plan.updates([SEED, 0])[0][:1]], 0)
    if len(step) > 1:
        raise SystemExit("The batch needs micro-batches. Raise HVD_RASA_MEMORY_BUDGET.")
    weights, batch = model.trainable_weights, corpora["training"].collate(step[0])
    layout, clips = Layout(weights), len(step[0].clips)
    title = f"{model.name}, {layout.length:,} weights, {clips} clips"
    exporter = Exporter(title, [weight.value for weight in weights])
    program = SpeechPass(model, training=True, xla=True, on_cpu=False)
    inputs = program.inputs_for(batch)
    # The width decides shapes, so it is a constant.
    loose = inputs._replace(batch=inputs.batch._replace(width=None))
    places = [at for at, x in enumerate(tf.nest.flatten(loose)) if x is not None]
    arguments = [x for x in tf.nest.flatten(loose) if x is not None]

    def joined(gradients: Sequence[tf.Tensor | None]) -> tf.Tensor:
        return layout.join(layout.arrange(gradients, weights))

    def passes(*tensors: tf.Tensor) -> tf.Tensor:
        flat = [dict(zip(places, tensors)).get(at) for at in range(len(tf.nest.flatten(loose)))]
        given = tf.nest.pack_sequence_as(loose, flat)
        given = given._replace(batch=given.batch._replace(width=int(batch.width)))
        return joined(program.step(given).gradients)

    def update(gradient: tf.Tensor) -> tf.Tensor:
        model.optimizer.apply(layout.split(gradient), weights)
        return model.optimizer.iterations.value.read_value()

    def baseline(audio: tf.Tensor) -> tf.Tensor:
        labels, lengths = tf.constant(batch.labels), tf.constant(batch.label_lengths)
        previous = tf.pad(labels, [[0, 0], [1, 0]])
        given = TrainInput(audio, tf.constant(batch.audio_lengths), previous, lengths + 1)
        return joined(model._train_step(TrainData(given, TrainLabel(labels, lengths))))

    def add(name: str, function: object, tensors: Sequence[tf.Tensor], result: str | None) -> None:
        print(f"compiling {name}", flush=True)
        compiled = tf.function(function, autograph=False, jit_compile=True)
        exporter.add(name, compiled, tensors, result)

    add("passes", passes, arguments, GRADIENT)
    model.optimizer.build(weights)
    add("update", update, [exporter.seed(GRADIENT, [layout.length], 0.01)], None)
    exporter.bundle.updates = {"hvd-rasa": ["passes", "update"]}
    if with_baseline:
        add("baseline", baseline, [tf.constant(batch.audio[:, : batch.width])], GRADIENT)
        exporter.bundle.updates["baseline"] = ["baseline", "update"]
    return exporter.bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file", type=Path, help="the file to write")
    parser.add_argument("config", help="the project's config")
    parser.add_argument("datadir")
    parser.add_argument("--baseline", action="store_true", help="also compiles stock's passes")
    arguments, others = parser.parse_known_args()
    flags = [arguments.config, ".", arguments.datadir, "slice", *others, "--jit-compile"]
    export(load_project(read_flags(flags)), arguments.baseline).save(arguments.file)
    print(f"wrote {arguments.file}: {arguments.file.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
