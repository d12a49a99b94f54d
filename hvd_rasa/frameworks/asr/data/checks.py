"""Finds every bad clip before the first step, and makes sure that all nodes hold the same data."""

from __future__ import annotations

import os
from collections import Counter
from typing import Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow_asr.configs import DatasetConfig

from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.data.audio import AudioCache
from hvd_rasa.frameworks.asr.data.corpus import Clip, Corpus, Problem, manifest_items, read_clips
from hvd_rasa.frameworks.asr.data.manifest import ManifestEntry, record_files, unquoted
from hvd_rasa.frameworks.asr.project import Project
from hvd_rasa.frameworks.asr.step.probe import Probe
from hvd_rasa.util.console import counted, logger, readable_size

_MOST_LINES = 1000


def datasets_of(project: Project) -> dict[str, DatasetConfig]:
    """The config's datasets for training and, if there is one, for validation."""
    data = project.config.data_config
    both = {"training": data.train_dataset_config, "validation": data.eval_dataset_config}
    for dataset, stage in zip(both.values(), ("train", "eval")):
        dataset.stage = dataset.stage or stage
    used = {use: x for use, x in both.items() if x.enabled and (x.data_paths or x.tfrecords_dir)}
    if "training" not in used:
        raise HvdRasaError(f"{project.flags.config_path}: train_dataset_config names no data.")
    return used


def load_corpora(project: Project, probe: Probe, cache: AudioCache) -> dict[str, Corpus]:
    corpora, lines = {}, []
    for use, dataset in datasets_of(project).items():
        has_records = project.flags.dataset_type == "tfrecord"
        files, listed = _records_for(dataset) if has_records else ([], [])
        if not files and not dataset.data_paths and use == "validation":
            continue
        clips, problems = read_clips(dataset, files, project.tokenizer, cache)
        if files and listed and not problems:
            _require_as_listed(dataset, clips, listed)
        problems = _on_any_node([*problems, *_wrong_lengths(clips, probe, dataset.sample_rate)])
        bad = {problem.place[:2] for problem in problems}
        clips = [clip for clip in clips if clip.place[:2] not in bad]
        lines += [f"  {problem.place}: {problem.cause}" for problem in problems]
        corpora[use] = Corpus(clips, dataset.sample_rate, cache)
        if files and cache.limit and not all(clip.slot for clip in clips):
            raise HvdRasaError(
                f"Compressed records cannot be read out of order, and those in "
                f"{dataset.tfrecords_dir} do not fit the cache of {readable_size(cache.limit)}. "
                "Raise HVD_RASA_AUDIO_CACHE, or use `--dataset-type slice`."
            )
    _stop_or_skip(lines)
    for use, corpus in corpora.items():
        if not corpus.clips:
            raise HvdRasaError(f"{project.flags.config_path}: there is no usable clip for {use}.")
        _require_same(use, corpus)
        _check_labels(project, corpus.clips, probe)
    return corpora


def _records_for(dataset: DatasetConfig) -> tuple[list[str], list[ManifestEntry]]:
    """The record files to read, and what any manifests list. A collective.

    Records are a copy that nothing updates, so the manifests are read if their audio is there.
    """
    files, listed = record_files(dataset), []
    if any(tf.io.gfile.exists(os.path.expanduser(str(x))) for x in dataset.data_paths or ()):
        listed = [item for _, item in manifest_items(dataset) if isinstance(item, ManifestEntry)]
    has_audio = any(os.path.exists(os.path.expanduser(entry.path)) for entry in listed)
    is_only_copy = all(current_job().world.allgather(bool(files) and not has_audio))
    return files if is_only_copy or not dataset.data_paths else [], listed


def _require_as_listed(
    dataset: DatasetConfig, clips: Sequence[Clip], listed: list[ManifestEntry]
) -> None:
    recorded, wanted = (Counter(unquoted(x.transcript) for x in each) for each in (clips, listed))
    if differences := (wanted - recorded) + (recorded - wanted):
        raise HvdRasaError(
            f"The records in {dataset.tfrecords_dir} were not made from {dataset.data_paths}, "
            f"whose audio is missing: they differ in {next(iter(differences))[:200]!r}. Bring the "
            "audio back, or remove data_paths to train on the records."
        )


def _wrong_lengths(clips: Sequence[Clip], probe: Probe, rate: int) -> Iterator[Problem]:
    budget = current_job().memory_budget
    needed = np.array([probe.frames_needed(clip.labels) for clip in clips])
    frames = probe.frames_up_to(np.array([clip.samples for clip in clips]), needed)
    for clip, needs, has in zip(clips, needed, frames):
        about = f"{clip.samples / rate:.2f} s with {counted(len(clip.labels), 'label')}"
        if has < needs:
            yield Problem(clip.place, f"too short: {about} needs {needs} frames, and gives {has}")
        elif (size := probe.footprint(clip.samples, len(clip.labels))) > budget:
            yield Problem(
                clip.place,
                f"too long: {about} needs {readable_size(size)}, and HVD_RASA_MEMORY_BUDGET is "
                f"{readable_size(budget)}",
            )


def _on_any_node(mine: list[Problem]) -> list[Problem]:
    job = current_job()
    everyones = job.world.allgather(mine if job.node.rank == 0 else [])
    found = {problem.place[:2]: problem for problem in everyones[0]}
    for device, problems in zip(job.devices, everyones):
        for place, cause in problems:
            found.setdefault(place[:2], Problem(place, f"on {device.node}, {cause}"))
    return sorted(found.values())


def _stop_or_skip(lines: list[str]) -> None:
    job = current_job()
    listing = "\n".join([f"{counted(len(lines), 'bad clip')}:", *lines[:_MOST_LINES]])
    if len(lines) > _MOST_LINES:
        listing += f"\n  and {len(lines) - _MOST_LINES:,} more"
    if lines and job.settings.bad_clips == "stop":
        raise HvdRasaError(f"{listing}\nMend them, or set HVD_RASA_BAD_CLIPS=skip.")
    if lines and job.world.rank == 0:
        logger.warning(f"skipping {listing}")


def _require_same(use: str, corpus: Corpus) -> None:
    job = current_job()
    everyones = job.world.allgather((len(corpus.clips), corpus.digest))
    for device, theirs in zip(job.devices, everyones):
        if theirs != everyones[0]:
            raise HvdRasaError(
                f"The {use} data on {device.node} ({counted(theirs[0], 'clip')}) differs from "
                f"that on {job.devices[0].node} ({counted(everyones[0][0], 'clip')})."
            )


def _check_labels(project: Project, clips: Sequence[Clip], probe: Probe) -> None:
    for clip in clips:
        if clip.labels.max() >= probe.vocabulary:
            raise HvdRasaError(
                f"{project.flags.config_path}: the model's vocab_size is {probe.vocabulary}, but "
                f"the tokenizer gives label {clip.labels.max()} for {clip.place}."
            )
