"""The loss and the error rates on a rank's share of the validation clips, and their totals."""

from __future__ import annotations

from collections import Counter

import jiwer
import numpy as np
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.tokenizers import Tokenizer

from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.asr.fit.updater import Loss, Step
from hvd_rasa.frameworks.asr.step.program import Program
from hvd_rasa.loop.epochs import Logs
from hvd_rasa.util.console import logger

_MEASURES = {"wer": jiwer.process_words, "cer": jiwer.process_characters}


class Validation:
    def __init__(self, model: BaseModel, program: Program) -> None:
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
