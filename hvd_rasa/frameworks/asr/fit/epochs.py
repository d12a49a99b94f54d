"""The epoch loop's `Trainer` for a speech model. The config's callbacks run on rank 0."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Iterator, Sequence

import jiwer
import numpy as np
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.tokenizers import Tokenizer

from hvd_rasa.batching.buckets import BucketPlan, MicroBatch
from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.data_parallel.agreement.changes import state_of
from hvd_rasa.data_parallel.batch_norm import average_moving_statistics
from hvd_rasa.frameworks.asr.data.corpus import Corpus
from hvd_rasa.frameworks.asr.fit.updater import Loss, SpeechUpdater, Step
from hvd_rasa.frameworks.asr.project import SEED, Callbacks, Project
from hvd_rasa.frameworks.asr.step.program import SpeechPass
from hvd_rasa.loop.epochs import Hooks, Logs
from hvd_rasa.util.console import logger

_MEASURES = {"wer": jiwer.process_words, "cer": jiwer.process_characters}


class SpeechTrainer:
    def __init__(
        self,
        project: Project,
        updater: SpeechUpdater,
        corpora: dict[str, Corpus],
        plans: dict[str, BucketPlan],
    ) -> None:
        self._project, self._updater = project, updater
        self._corpora, self._plans = corpora, plans
        self._validation = Validation(project.model, updater.evaluation)
        self.length = self.begin_epoch(0)

    def make_hooks(self, callbacks: Callbacks) -> Hooks:
        project, model = self._project, self._project.model
        learning = project.config.learning_config
        verbose = project.flags.verbose
        params = {"verbose": verbose, "epochs": learning.num_epochs, "steps": self.length}
        self._hooks = Hooks(
            world(), model, callbacks, lambda: state_of(model, [model.optimizer]), **params
        )
        return self._hooks

    def begin_epoch(self, epoch: int) -> int:
        shuffles = self._project.config.data_config.train_dataset_config.shuffle
        seed = [SEED, epoch if shuffles else 0]
        self._epoch, self.loss = epoch, Loss()
        self._updates = self._plans["training"].updates(seed)
        return len(self._updates)

    def clips_from(self, step: int) -> np.ndarray:
        """All ranks' clips that the epoch has left."""
        return np.array([n for x in self._updates[step:] for batch in x for n in batch], np.int64)

    def go_on_with(self, clips: np.ndarray, step: int) -> None:
        """For a resume. With another global batch, the epoch's plan would leave other clips."""
        if not np.array_equal(clips, self.clips_from(step)):
            self._updates[step:] = self._plans["training"].updates_of(clips)

    def steps(self, first: int) -> Iterator[None]:
        steps = self._plans["training"].steps(self._updates, world().rank)
        collated = _collated(self._corpora["training"], steps[first:])
        for number, step in enumerate(collated, first):
            self._number, self._step = number, step
            yield

    def update(self) -> int:
        loss = self._updater.update(self._step, (self._epoch, self._number))
        self.loss = self.loss.plus(loss)
        return loss.clips

    def batch_logs(self) -> Logs:
        """Leaves the loss out until there is one, since NaN would trip TerminateOnNaN."""
        return {"loss": self.loss.mean} if self.loss.clips else {}

    def end_epoch(self) -> Logs:
        average_moving_statistics(self._project.model)
        return {"loss": self.loss.mean}

    def validates(self, epoch: int) -> bool:
        return "validation" in self._plans

    def validate(self) -> Logs:
        hooks, validation = self._hooks.local, self._validation
        plan = self._plans["validation"]
        steps = plan.steps(plan.updates([SEED]), world().rank)
        for number, step in enumerate(_collated(self._corpora["validation"], steps)):
            hooks.on_test_batch_begin(number)
            validation.add(step)
            hooks.on_test_batch_end(number, {"loss": validation.loss.mean})
        return validation.finish()

    def end_training(self) -> None:
        model = self._project.model
        self._updater.guard.end_training()
        model.optimizer.finalize_variable_values(model.trainable_weights)


def _collated(corpus: Corpus, steps: Sequence[Sequence[MicroBatch]]) -> Iterator[Step]:
    """Prefetches one step in a thread, which hides the decoding of clips that are not cached."""

    def collate(step: Sequence[MicroBatch]) -> Step:
        return [(micro_batch, corpus.collate(micro_batch)) for micro_batch in step]

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(collate, steps[0] if steps else [])
        for number in range(1, len(steps) + 1):
            with stopwatch.phase("input"):
                ready = coming.result()
            coming = pool.submit(collate, steps[number] if number < len(steps) else [])
            yield ready


class Validation:
    """The loss and the error rates on a rank's share of the clips, and their totals."""

    def __init__(self, model: BaseModel, program: SpeechPass) -> None:
        self._model, self._program = model, program
        self.loss, self._errors = Loss(), Counter[str]()
        self._cannot_decode = ""

    def add(self, step: Step) -> None:
        with stopwatch.phase("compute"):
            for micro_batch, batch in step:
                if not (clips := len(micro_batch.clips)):
                    continue
                mean = float(self._program.run(batch).loss)
                self.loss = self.loss.plus(Loss(mean * clips, clips))
                if self._cannot_decode:
                    continue
                try:
                    tokens = self._program.decode(batch)
                except Exception as error:  # A user's model need only be able to train.
                    self._cannot_decode = f"{type(error).__name__}: {error}".splitlines()[0]
                    if world().rank == 0:
                        logger.warning(f"no error rates: decoding failed ({self._cannot_decode})")
                else:
                    self._errors += count_errors(self._model.tokenizer, batch.labels, tokens)

    def finish(self) -> Logs:
        """A collective. Returns all ranks' figures, and starts afresh."""
        mine = self.loss, self._errors, self._cannot_decode
        with stopwatch.phase("waiting"):
            losses, errors, failures = zip(*world().allgather("validating", mine))
        self.loss, self._errors = Loss(), Counter()
        rates = {} if any(failures) else rates_of(sum(errors, Counter()))
        return {"loss": Loss().plus(*losses).mean, **rates}


def count_errors(tokenizer: Tokenizer, labels: np.ndarray, tokens: np.ndarray) -> Counter[str]:
    """As in `tensorflow_asr test`, the truth is what the labels spell."""
    truths, guesses = (tokenizer.detokenize(x).numpy() for x in (labels, tokens))
    counts: Counter[str] = Counter()
    for truth, guess in zip(truths, guesses):
        for name, align in _MEASURES.items() if truth.strip() else ():
            found = align(truth.decode(), guess.decode())
            counts[name] += found.substitutions + found.deletions + found.insertions
            counts[f"{name} length"] += found.hits + found.substitutions + found.deletions
    return counts


def rates_of(counts: Counter[str]) -> dict[str, float]:
    lengths = {name: counts[f"{name} length"] for name in _MEASURES}
    return {name: counts[name] / length for name, length in lengths.items() if length}
