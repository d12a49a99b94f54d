"""Plans a speech project's buckets, for training and for `hvd-rasa plan`."""

from __future__ import annotations

from typing import Sequence

from hvd_rasa.batching.buckets import BucketPlan
from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.conformer.encoder import is_supported
from hvd_rasa.frameworks.asr.data.cache import AudioCache
from hvd_rasa.frameworks.asr.data.checks import load_corpora
from hvd_rasa.frameworks.asr.data.corpus import Corpus
from hvd_rasa.frameworks.asr.flags import read_flags
from hvd_rasa.frameworks.asr.project import SEED, Project, load_project
from hvd_rasa.frameworks.asr.step.probe import Probe
from hvd_rasa.util.console import counted, logger, readable_size

# A Conformer compiles in seconds, and any other model may take minutes for each shape.
_CONFORMER_SHAPES = 3
_MIXED_BUCKETS = 4  # In an update. With so many, the AN4 model was as good as without buckets.


def make_plans(
    project: Project, corpora: dict[str, Corpus], probe: Probe, ranks: int
) -> dict[str, BucketPlan]:
    job, plans = current_job(), {}
    budget, most_buckets = job.memory_budget, job.settings.buckets
    for use, corpus in corpora.items():
        static = 0
        if project.flags.jit_compile and use == "training":
            static = _CONFORMER_SHAPES if is_supported(project.model) else 1
        plans[use] = BucketPlan(
            corpus.sizes, probe.footprint, budget, ranks, project.batch_size, most_buckets, static
        )
        if use == "training" and len(plans[use].buckets) > 1 and job.world.rank == 0:
            logger.warning(_bucket_warning(project.ga_steps))
        for _, samples, labels in (bucket.shape for bucket in plans[use].buckets):
            if static and (size := probe.footprint(samples, labels)) > budget:
                raise HvdRasaError(
                    f"With --jit-compile, a clip is padded to {samples / corpus.rate:.1f} s and "
                    f"{labels} labels, which needs {readable_size(size)}. Raise "
                    f"HVD_RASA_MEMORY_BUDGET from {readable_size(budget)}."
                )
    return plans


def _bucket_warning(ga_steps: int) -> str:
    padding = "score the model with --bs 1, since it will have seen little padding"
    if ga_steps >= _MIXED_BUCKETS:
        return f"with HVD_RASA_BUCKETS, {padding}"
    return (
        "HVD_RASA_BUCKETS can multiply the error rate if an update has few buckets. Mix them with "
        f"--ga-steps {_MIXED_BUCKETS} and a smaller --bs, and {padding}."
    )


def summary(use: str, corpus: Corpus, plan: BucketPlan) -> str:
    minutes = corpus.sizes[:, 0].sum() / corpus.rate / 60
    return (
        f"{use}: {counted(len(corpus.clips), 'clip')} ({minutes:,.1f} min) in "
        f"{counted(len(plan.buckets), 'bucket')}, padding {plan.padding([SEED, 0]):.1%}"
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
        print("   clips  longest  labels  micro-batches x rows  peak memory")
        for bucket in plan.buckets:
            rows, samples, labels = bucket.shape
            print(
                f"{len(bucket.clips):8,} {samples / corpora[use].rate:6.2f} s {labels:7} "
                f"{bucket.micro_batches:14} x {rows:<4} "
                f"{readable_size(rows * probe.footprint(samples, labels)):>12}"
            )
        shares = [
            sum(len(each.clips) for step in plan.steps([SEED, 0], rank) for each in step)
            for rank in range(ranks)
        ]
        print(f"  each rank takes {min(shares):,} to {max(shares):,} clips an epoch")
