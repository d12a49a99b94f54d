"""Stock TensorFlowASR and hvd-rasa on the same two cores. docs/benchmarks.md has the method.

launch/with-env asr python -m benchmarks.speech_speed DATA OUT CASE...
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping, Sequence

from benchmarks.runs import copy_project, watch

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
_GLOBAL_BATCHES = {"ctc": 16, "transducer": 16, "long-clips": 4}
_CASES = (*_GLOBAL_BATCHES, "accuracy", "buckets")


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
    every: int = 1  # Only one clip in so many is used.
    ga_steps: int = 1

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
        program = [sys.executable, "-c", _OURS_WITH_SEED if ranks else _STOCK]
        if ranks:
            ours = ["tensorflow_asr"] if seed == _STOCKS_SEED else program
            program = ["horovodrun", "-np", str(ranks), *ours]
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        size = self.global_batch // max(ranks, 1) // self.ga_steps
        options = f"--bs {size} --epochs {self.epochs}".split()
        if self.ga_steps > 1:
            options += ["--ga-steps", str(self.ga_steps)]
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
            times = report["ranks"][0]["components"]["conformer"]["epoch_seconds"]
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

    def compare_speed(self, folder: Path) -> None:
        ours, stock = self.train(folder, 2), self.train(Path(f"{folder}-stock"), 0)
        print(
            f"{folder.name}: steady epoch {stock.steady_epoch / ours.steady_epoch:.2f}x",
            f"memory {ours.memory / stock.memory:.2f} of stock's",
            f"time to the first update {ours.first_update / stock.first_update:.2f} of stock's",
            sep=", ",
            flush=True,
        )

    def compare_errors(self, out: Path, seeds: Sequence[int], sides: Sequence[int]) -> None:
        for ranks in sides:
            for seed in seeds:
                folder = out / f"{ranks or 'stock'}-seed-{seed}"
                self.train(folder, ranks, seed)
                self._score(folder, 10)

    def compare_buckets(self, out: Path) -> None:
        for buckets, ga_steps in (1, 1), (64, 1), (64, 4):
            folder, runs = out / f"buckets-{buckets}-{ga_steps}", replace(self, ga_steps=ga_steps)
            runs.train(folder, 2, variables={"HVD_RASA_BUCKETS": str(buckets)})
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the manifests and configs")
    parser.add_argument("out", type=Path, help="where the data is copied")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(_CASES)}")
    parser.add_argument("--epochs", type=int, default=3, help="of which the first is not counted")
    parser.add_argument("--every", type=int, default=1, help="times only one clip in so many")
    parser.add_argument("--seeds", type=int, nargs="+", default=[_STOCKS_SEED, 1, 2])
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[2, 0], help="for accuracy; 0 is stock"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(_CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    data, out = arguments.data, arguments.out.absolute()
    for case in arguments.cases or ["ctc", "transducer", "accuracy"]:
        if case == "accuracy":
            Runs(data, "ctc", 16, 20).compare_errors(out, arguments.seeds, arguments.ranks)
        elif case == "buckets":
            Runs(data, "ctc", 16, 20).compare_buckets(out)
        else:
            config, length = (
                case.replace("long-clips", "transducer"),
                (arguments.epochs, arguments.every),
            )
            Runs(data, config, _GLOBAL_BATCHES[case], *length).compare_speed(out / case)


if __name__ == "__main__":
    main()
