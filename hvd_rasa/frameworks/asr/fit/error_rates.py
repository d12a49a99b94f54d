"""Word and character errors of greedy decoding, as counts that add up over batches and ranks."""

from __future__ import annotations

from collections import Counter

import jiwer
import numpy as np
from tensorflow_asr.tokenizers import Tokenizer

_MEASURES = {"wer": jiwer.process_words, "cer": jiwer.process_characters}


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
