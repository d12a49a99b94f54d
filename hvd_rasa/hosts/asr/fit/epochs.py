"""The loop over epochs and updates, with validation."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Iterator, Sequence

import numpy as np

from hvd_rasa.batching.buckets import BucketPlan, Pass
from hvd_rasa.callbacks.progress import Progress
from hvd_rasa.cluster.ranks import world
from hvd_rasa.hosts.asr.data.corpus import Corpus
from hvd_rasa.hosts.asr.fit.callbacks import LedCallbacks
from hvd_rasa.hosts.asr.fit.resume import Resume
from hvd_rasa.hosts.asr.fit.trainer import Loss, Step, Trainer
from hvd_rasa.hosts.asr.project import SEED, Project
from hvd_rasa.report import stopwatch


class Epochs:
    def __init__(
        self,
        project: Project,
        trainer: Trainer,
        corpora: dict[str, Corpus],
        plans: dict[str, BucketPlan],
        resume: Resume,
    ) -> None:
        self._project, self._trainer, self._resume = project, trainer, resume
        self._corpora, self._plans = corpora, plans
        self._count = project.config.learning_config.num_epochs
        self._length = steps = len(self._steps(0))
        self._callbacks = LedCallbacks(project, steps)
        self._progress = Progress()
        self._progress.set_params({"epochs": self._count, "steps": steps})
        self._progress.examples = np.zeros((), int)

    def run(self) -> None:
        callbacks, model, logs = self._callbacks, self._project.model, None
        first, done, loss = callbacks.begin_training(), 0, Loss()
        if self._resume.snapshot and self._resume.snapshot.epoch >= first:
            first, done, loss = self._resume.restore(callbacks.hooks.callbacks, self._length)
        for epoch in range(first, self._count):
            callbacks.begin_epoch(epoch, broadcasts=not done)
            self._progress.on_epoch_begin(epoch)
            logs = {"loss": self._train(epoch, done, loss)}
            done, loss = 0, Loss()
            self._trainer.average_statistics()
            if "validation" in self._plans:
                logs["val_loss"] = self._validate()
            if self._project.flags.verbose:
                self._progress.on_epoch_end(epoch, logs)
            callbacks.hooks.on_epoch_end(epoch, logs)
            if callbacks.must_stop():
                break
        model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.hooks.on_train_end(logs)

    def _steps(self, epoch: int) -> list[list[Pass]]:
        shuffles = self._project.config.data_config.train_dataset_config.shuffle
        seed = [SEED, epoch if shuffles else 0]
        return self._plans["training"].steps(seed, world().rank, self._project.ga_steps)

    def _train(self, epoch: int, done: int, loss: Loss) -> float:
        hooks, steps = self._callbacks.hooks, self._steps(epoch)
        # As in stock, callbacks hear only of each group of `--spx` updates.
        group = self._project.flags.spx if self._project.ga_steps == 1 else 1
        start = time.perf_counter()
        for number, step in enumerate(_collated(self._corpora["training"], steps[done:]), done):
            self._resume.consider(epoch, number, len(steps), loss, hooks.callbacks)
            if number % group == 0:
                hooks.on_train_batch_begin(number)
                if self._callbacks.must_stop():
                    break
            loss = loss.plus(self._trainer.update(step, (epoch, number)))
            stopwatch.account.steps += 1
            self._progress.examples += sum(len(part.clips) for part, _ in step)
            if self._project.flags.verbose:
                self._progress.on_train_batch_end(number)
            if (number + 1) % group == 0 or number + 1 == len(steps):
                # Before any update there is no loss, and NaN would trip TerminateOnNaN.
                hooks.on_train_batch_end(number, {"loss": loss.mean} if loss.clips else {})
        stopwatch.account.examples += loss.clips
        stopwatch.account.epoch_seconds.append(time.perf_counter() - start)
        return loss.mean

    def _validate(self) -> float:
        hooks, mine = self._callbacks.hooks, Loss()
        hooks.on_test_begin()
        steps = self._plans["validation"].steps([SEED], world().rank)
        for number, step in enumerate(_collated(self._corpora["validation"], steps)):
            hooks.on_test_batch_begin(number)
            mine = mine.plus(self._trainer.evaluate(step))
            hooks.on_test_batch_end(number, {"loss": mine.mean})
        with stopwatch.phase("waiting"):
            loss = Loss().plus(*world().allgather("validating", mine))
        hooks.on_test_end({"loss": loss.mean})
        return loss.mean


def _collated(corpus: Corpus, steps: Sequence[Sequence[Pass]]) -> Iterator[Step]:
    """Collates a step ahead, which hides the decoding of clips that are not in the cache."""

    def collate(step: Sequence[Pass]) -> Step:
        return [(part, corpus.collate(part)) for part in step]

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(collate, steps[0])
        for following in [*steps[1:], []]:
            with stopwatch.phase("input"):
                ready = coming.result()
            coming = pool.submit(collate, following)
            yield ready
