"""`tensorflow_asr train`, from the config to the last epoch. Every rank runs this."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Iterator

from hvd_rasa.batching.buckets import BucketPlan, MicroBatch
from hvd_rasa.cluster.installation import require_alike
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import check_report_path, stopwatch
from hvd_rasa.data_parallel.agreement.broadcasting import broadcast
from hvd_rasa.frameworks.asr.data import manifest
from hvd_rasa.frameworks.asr.data.audio import AudioCache
from hvd_rasa.frameworks.asr.data.checks import datasets_of, load_corpora
from hvd_rasa.frameworks.asr.data.corpus import Corpus
from hvd_rasa.frameworks.asr.fit import resume
from hvd_rasa.frameworks.asr.fit.epochs import SpeechTrainer
from hvd_rasa.frameworks.asr.fit.outputs import OutputFiles, clean, using_folder
from hvd_rasa.frameworks.asr.fit.updater import SpeechUpdater
from hvd_rasa.frameworks.asr.flags import Flags
from hvd_rasa.frameworks.asr.planning import make_plans, summary
from hvd_rasa.frameworks.asr.project import Project, load_callbacks, load_pretrained, load_project
from hvd_rasa.frameworks.asr.step.probe import Probe
from hvd_rasa.frameworks.asr.step.stock_layers import optimising_graphs
from hvd_rasa.loop.epochs import EpochLoop, Hooks
from hvd_rasa.loop.progress import ProgressPrinter
from hvd_rasa.snapshots.checkpointer import Checkpointer
from hvd_rasa.snapshots.store import digest, report_leftovers
from hvd_rasa.util.console import logger, readable_size


def train(flags: Flags) -> None:
    job = current_job()
    folder = using_folder(flags.modeldir) if job.world.rank == 0 else contextlib.nullcontext(bool)
    # On a CPU, only the functions that a step calls gain from Grappler what it costs to run.
    with folder as check, optimising_graphs(job.device.gpu is not None or "auto" in flags.mxp):
        if flags.clean:
            check()
        _train(flags, check)


def _train(flags: Flags, require_alone: Callable[[], object]) -> None:
    job = current_job()
    is_root = job.world.rank == 0
    project = load_project(flags)
    _require_same_config(project)
    pretrained = load_pretrained(project) if is_root else ""
    probe, cache = Probe(project.model), AudioCache(job.node, job.settings.audio_cache)
    stopwatch.begin("reading the clips")
    corpora = load_corpora(project, probe, cache)
    plans = make_plans(project, corpora, probe, job.world.size)
    if is_root:
        _describe(corpora, plans)
    with stopwatch.phase("preparation", project.model.name):
        updater = SpeechUpdater(project, corpora["training"], plans["training"])
        _compile(updater, corpora["training"], plans["training"])
        broadcast(project.model)
        epochs = SpeechTrainer(project, updater, corpora, plans)
        callbacks = load_callbacks(project) if is_root else []
        identity = resume.identity_of(project, corpora, pretrained, callbacks)
        store, outputs = resume.open_store(project, identity) if is_root else None, None
        resumed = resume.latest_snapshot(project, store, epochs.length)
        if store:
            # This comes last, so that a run that cannot start deletes nothing.
            if flags.clean and not resumed:
                store.close(succeeded=False)
                require_alone()
                clean(flags.modeldir, _inputs(project, corpora))
                # These had made folders there.
                store, callbacks = resume.open_store(project, identity), load_callbacks(project)
                check_report_path(job.settings.report)
            _write_missing_records(project, corpora)
            outputs = OutputFiles(project, callbacks, digest([identity.names, pretrained]))
        state = resume.SpeechState(project, epochs, outputs)
        checkpointer = Checkpointer(world(), state, store.save if store else None, resumed)
        _run(project, epochs, epochs.make_hooks(callbacks), checkpointer)
    if store and outputs:
        stopwatch.model = outputs.trained_weights()
        store.close(succeeded=True)
        report_leftovers(resume.snapshot_folder(project))


def _inputs(project: Project, corpora: dict[str, Corpus]) -> Iterator[str]:
    config, flags = project.config, project.flags
    named = [
        ".",
        flags.config_path,
        config.learning_config.pretrained,
        config.decoder_config.vocabulary,
    ]
    for use, corpus in corpora.items():
        dataset = datasets_of(project)[use]
        named += dataset.data_paths or ()
        named += [clip.path for clip in corpus.clips]
        if not os.path.exists(corpus.clips[0].path):  # They are the only copy.
            named += manifest.record_files(dataset)
    return map(str, filter(None, named))


def _run(project: Project, epochs: SpeechTrainer, hooks: Hooks, checkpointer: Checkpointer) -> None:
    flags, count = project.flags, project.config.learning_config.num_epochs
    progress = ProgressPrinter() if flags.verbose and world().rank == 0 else None
    # As in stock, batch callbacks are called once for each `--spx` updates.
    group = flags.spx if project.ga_steps == 1 else 1
    loop = EpochLoop(world(), epochs, hooks, range(count), progress, checkpointer, group)
    if progress:
        progress.hurry()  # The first update is the end of the wait.
    with current_job().stopper.catching_signals():
        loop.run()


def _require_same_config(project: Project) -> None:
    job, learning = current_job(), project.config.learning_config
    mine = {name: value.encode() for name, value in project.digests.items()}
    numbers = {"batch_size": str(project.batch_size), "num_epochs": str(learning.num_epochs)}
    require_alike("config", job.node_names, job.world.allgather({**mine, **numbers}))


def _describe(corpora: dict[str, Corpus], plans: dict[str, BucketPlan]) -> None:
    for use, corpus in corpora.items():
        logger.info(summary(use, corpus, plans[use]))
        if left_out := sum(not clip.slot for clip in corpus.clips):
            logger.info(
                f"{left_out:,} of them do not fit HVD_RASA_AUDIO_CACHE "
                f"({readable_size(corpus.cache.limit)}), and are decoded in every epoch"
            )


def _compile(updater: SpeechUpdater, corpus: Corpus, plan: BucketPlan) -> None:
    shortest = corpus.sizes[:, 0].argmin(keepdims=True)
    for number, shape in enumerate(plan.static_shapes, 1):
        if current_job().world.rank == 0:
            sizes = f"{shape.rows} x {shape.samples / corpus.rate:.2f} s x {shape.labels} labels"
            logger.info(f"compiling shape {number} of {len(plan.static_shapes)}: {sizes}")
        updater.dry_run(corpus.collate(MicroBatch(shortest, shape, shortest[0], shape.samples)))


def _write_missing_records(project: Project, corpora: dict[str, Corpus]) -> None:
    if project.flags.dataset_type == "tfrecord":
        for use, corpus in corpora.items():
            dataset = datasets_of(project)[use]
            if dataset.tfrecords_dir and not manifest.record_files(dataset):
                logger.info(f"writing records to {dataset.tfrecords_dir}")
                manifest.write_records(dataset, len(corpus.clips), corpus.as_records())
