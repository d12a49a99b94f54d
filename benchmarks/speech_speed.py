"""Stock TensorFlowASR and hvd-rasa on the same two cores. docs/benchmarks.md has the method.

launch/with-env asr python -m benchmarks.speech_speed DATA OUT CASE...
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from benchmarks.runs import Row, copy_project, watch
from hvd_rasa.batching.buckets import BucketPlan

# Stock TensorFlowASR with another seed, and with a clock on each update.
_STOCK = """
import functools, os, time, keras
from tensorflow_asr import callbacks, scripts
from tensorflow_asr.utils import env_util
class Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None): self.start = time.perf_counter()
    def on_train_batch_end(self, batch, logs=None):
        self.end = time.perf_counter()
        if not batch: print("batch 1/", flush=True)
    def on_epoch_end(self, epoch, logs=None):
        with open("epochs.jsonl", "a") as file: print(self.end - self.start, file=file)
deserialize = callbacks.deserialize
callbacks.deserialize = lambda config: [Clock(), *deserialize(config)]
env_util.setup_seed = functools.partial(env_util.setup_seed, int(os.environ["SEED"]))
scripts.main()
"""
# Neither side has a setting for the seed.
_OURS_WITH_SEED = """
import os, sys, hvd_rasa
hvd_rasa.init()
from hvd_rasa.frameworks.asr import command, project
project.SEED = int(os.environ["SEED"])
command.run_command(sys.argv[1:])
"""
_STOCKS_SEED = 42
# The global batch, and the steps of an epoch. The batches are those of TensorFlowASR's examples.
FAMILIES = {
    "deepspeech2": (16, 3),
    "jasper": (16, 2),
    "transformer": (8, 8),
    "rnnt": (4, 5),
    "contextnet": (4, 12),
    "streaming": (8, 8),
}
_SIZES = {**FAMILIES, "long-clips": (4, 8), "ctc": (16, 16), "transducer": (16, 16)}
_CASES = (*_SIZES, "accuracy", "buckets")


@dataclass
class Figures:
    steady_epoch: float
    first_update: float
    memory: int


@dataclass
class Runs:
    data: Path
    config: str
    global_batch: int
    epochs: int
    steps: int | None = None  # If given, both sides take the same few batches in every epoch.
    every: int = 1  # Only one clip in so many is used.

    @property
    def flags(self) -> list[str]:
        folders = "--repodir . --datadir . --dataset-type slice"
        return f"--config-path {self.config}.yml.j2 {folders}".split()

    def train(
        self,
        folder: Path,
        ranks: int,
        seed: int = _STOCKS_SEED,
        variables: Mapping[str, str] | None = None,
    ) -> Figures:
        """No `ranks` means stock."""
        copy_project(self.data, folder, [])
        header, *lines = (folder / "train.tsv").read_text().splitlines(keepends=True)
        (folder / "train.tsv").write_text("".join([header, *lines[:: self.every]]))
        if self.steps:
            self._shorten(folder, self.steps, is_stock=not ranks)
        program = [sys.executable, "-c", _OURS_WITH_SEED if ranks else _STOCK]
        if ranks:
            ours = ["tensorflow_asr"] if seed == _STOCKS_SEED else program
            program = ["horovodrun", "-np", str(ranks), *ours]
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        size = self.global_batch // max(ranks, 1)
        options = f"--bs {size} --epochs {self.epochs}".split()
        command = ["taskset", "-c", cores, *program, "train", *self.flags, *options]
        command += ["--modeldir", "model", "--device-type", "cpu"]
        start = time.perf_counter()
        first_update: list[float] = []

        def note_first_update() -> bool:
            if not first_update and re.search(
                r"batch \d+/|epoch 1/", (folder / "log.txt").read_text(errors="replace")
            ):
                first_update.append(time.perf_counter() - start)
            return False

        settings = {"SEED": str(seed), "HVD_RASA_REPORT": "report.json", **(variables or {})}
        measured = watch(command, folder, note_first_update, **settings)
        if ranks:
            report = json.loads((folder / "report.json").read_text())
            (name,) = report["placement"]
            times = report["ranks"][0]["components"][name]["epoch_seconds"]
        else:
            times = list(map(float, (folder / "epochs.jsonl").read_text().split()))
        figures = Figures(statistics.mean(times[1:]), first_update[0], measured.memory)
        print(
            f"  {folder.name}: first update after {figures.first_update:.0f} s",
            f"steady epoch {figures.steady_epoch:.1f} s, {figures.memory / 2**30:.2f} GiB",
            sep=", ",
            flush=True,
        )
        return figures

    def _shorten(self, folder: Path, steps: int, is_stock: bool) -> None:
        header, *lines = (folder / "train.tsv").read_text().splitlines(keepends=True)
        if self.config in FAMILIES:
            shutil.copytree(Path(__file__).with_name("speech"), folder, dirs_exist_ok=True)
            _learn_pieces([line.split("\t")[2] for line in lines], folder)
        config = folder / f"{self.config}.yml.j2"
        config.write_text(config.read_text().replace("shuffle: true", "shuffle: false"))
        count = steps * self.global_batch
        chosen = np.random.default_rng(0).permutation(len(lines))[:count]
        if is_stock:  # It takes the clips in order, and we draw them.
            plan = BucketPlan(np.ones((count, 2)), np.multiply, count, 1, self.global_batch)
            chosen = chosen[np.ravel(plan.updates([_STOCKS_SEED, 0]))]
        (folder / "train.tsv").write_text("".join([header, *(lines[n] for n in chosen)]))

    def compare_errors(self, out: Path, seeds: Sequence[int], sides: Sequence[int]) -> None:
        for ranks in sides:
            for seed in seeds:
                folder = out / f"{ranks or 'stock'}-seed-{seed}"
                self.train(folder, ranks, seed)
                self._score(folder, 10)

    def compare_buckets(self, out: Path) -> None:
        for buckets in 1, 64:
            folder = out / f"buckets-{buckets}"
            self.train(folder, 2, variables={"HVD_RASA_BUCKETS": str(buckets)})
            for batch_size in 10, 1:
                self._score(folder, batch_size)

    def _score(self, folder: Path, batch_size: int) -> None:
        weights = f"model/checkpoints/{self.epochs:02}.weights.h5"
        scoring = f"--h5 {weights} --outputdir scores-{batch_size} --bs {batch_size}".split()
        # Stock fails on a batch that has only one token.
        launcher = ["mpirun", "-np", "2"] if batch_size == 1 else []
        watch([*launcher, "tensorflow_asr", "test", *self.flags, *scoring], folder)
        log = (folder / "log.txt").read_text(errors="replace")
        words, characters = re.findall(r"greedy +\| +([\d.]+) +\| +([\d.]+)", log)[-1]
        rates = f"characters {float(characters):.1%}, words {float(words):.1%}"
        print(f"{folder.name}, in batches of {batch_size}: {rates}", flush=True)


def _learn_pieces(transcripts: Sequence[str], folder: Path) -> None:
    import sentencepiece

    special = {"unk_id": 0, "bos_id": -1, "eos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(str.lower, transcripts),
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=256,
        minloglevel=2,
        **special,
    )


def rows(data: Path, out: Path, case: str, epochs: int = 2) -> list[Row]:
    """A steady step and the time to the first update. `data` is AN4, or the long clips."""
    batch, steps = _SIZES[case]
    runs = Runs(data, case.replace("long-clips", "transducer"), batch, epochs, steps)
    # A snapshot takes at most 2% of a long run, but might fall within these few steps.
    ours = runs.train(out / case, 2, variables={"HVD_RASA_SNAPSHOT_SECONDS": "3600"})
    stock = runs.train(out / f"{case}-stock", 0)
    return [
        Row("a step", stock.steady_epoch / steps, ours.steady_epoch / steps),
        Row("the first update", stock.first_update, ours.first_update),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the manifests and configs")
    parser.add_argument("out", type=Path, help="where the data is copied")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(_CASES)}")
    parser.add_argument("--epochs", type=int, default=2, help="of which the first is not counted")
    parser.add_argument("--seeds", type=int, nargs="+", default=[_STOCKS_SEED, 1, 2])
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[2, 0], help="for accuracy; 0 is stock"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(_CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    data, out = arguments.data, arguments.out.absolute()
    for case in arguments.cases or FAMILIES:
        if case == "accuracy":
            Runs(data, "ctc", 16, 20).compare_errors(out, arguments.seeds, arguments.ranks)
        elif case == "buckets":
            Runs(data, "ctc", 16, 20).compare_buckets(out)
        else:
            for name, stock, ours in rows(data, out, case, arguments.epochs):
                print(f"{case}, {name}: {stock:.2f} s against {ours:.2f} s, {stock / ours:.2f}x")


if __name__ == "__main__":
    main()
