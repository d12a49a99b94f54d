"""Plans a speech project's batches, for training and for `hvd-rasa plan`."""

from __future__ import annotations

from typing import Sequence

from hvd_rasa.batching.buckets import BucketPlan
from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.conformer.encoder import is_supported
from hvd_rasa.frameworks.asr.data.audio import AudioCache
from hvd_rasa.frameworks.asr.data.checks import load_corpora
from hvd_rasa.frameworks.asr.data.corpus import Corpus
from hvd_rasa.frameworks.asr.flags import read_flags
from hvd_rasa.frameworks.asr.project import SEED, Project, load_project
from hvd_rasa.frameworks.asr.step.probe import Probe
from hvd_rasa.frameworks.asr.step.program import can_compile
from hvd_rasa.util.console import counted, logger, readable_size

# A Conformer compiles in seconds, and any other model may take minutes for each shape.
_CONFORMER_SHAPES = 3


def make_plans(
    project: Project, corpora: dict[str, Corpus], probe: Probe, ranks: int
) -> dict[str, BucketPlan]:
    job, model, static = current_job(), project.model, 0
    if project.flags.jit_compile and can_compile(model, ranks):
        static = _CONFORMER_SHAPES if is_supported(model) else 1
    elif project.flags.jit_compile and job.world.rank == 0:
        logger.info(f"{model.name} is not compiled: XLA cannot synchronise its batch norm")
    budget, options = (
        job.memory_budget,
        {"training": (project.ga_steps, job.settings.buckets, static)},
    )
    plans = {
        use: BucketPlan(
            x.sizes, probe.footprint, budget, ranks, project.batch_size, *options.get(use, ())
        )
        for use, x in corpora.items()
    }
    _, samples, labels = plans["training"].shape
    if static and (size := probe.footprint(samples, labels)) > budget:
        raise HvdRasaError(
            f"With --jit-compile, a clip is padded to {samples / corpora['training'].rate:.1f} s "
            f"and {labels} labels, which needs {readable_size(size)}. Raise "
            f"HVD_RASA_MEMORY_BUDGET from {readable_size(budget)}."
        )
    return plans


def summary(use: str, corpus: Corpus, plan: BucketPlan) -> str:
    minutes = corpus.sizes[:, 0].sum() / corpus.rate / 60
    return (
        f"{use}: {counted(len(corpus.clips), 'clip')} ({minutes:,.1f} min) in "
        f"{counted(plan.buckets, 'bucket')}, padding {plan.padding([SEED, 0]):.1%}"
    )


def show_plan(ranks: int, train_arguments: Sequence[str]) -> None:
    project = load_project(read_flags(["--modeldir=.", "--dataset-type=slice", *train_arguments]))
    probe, job = Probe(project.model), current_job()
    corpora = load_corpora(project, probe, AudioCache(job.node, 0))
    print(
        f"{counted(ranks, 'rank')} x {counted(project.batch_size, 'clip')} x "
        f"{counted(project.ga_steps, 'accumulation step')} an update, and a memory budget of "
        f"{readable_size(job.memory_budget)}"
    )
    for use, plan in make_plans(project, corpora, probe, ranks).items():
        print(summary(use, corpora[use], plan))
        rows, samples, labels = plan.shape
        print(
            f"  an update has up to {plan.micro_batches} x {counted(rows, 'row')} on each rank, "
            f"of up to {samples / corpora[use].rate:.2f} s and {labels} labels, and a peak memory "
            f"of {readable_size(rows * probe.footprint(samples, labels))}"
        )
        updates = plan.updates([SEED, 0])
        shares = [
            sum(len(each.clips) for step in plan.steps(updates, rank) for each in step)
            for rank in range(ranks)
        ]
        print(f"  each rank takes {min(shares):,} to {max(shares):,} clips an epoch")
