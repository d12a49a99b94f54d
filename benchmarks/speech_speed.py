"""Stock TensorFlowASR and hvd-rasa on the same two cores. docs/benchmarks.md has the method.

launch/with-env asr python -m benchmarks.speech_speed AN4 OUT [CASE...]
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import sys
from pathlib import Path

from benchmarks.runs import copy_project, watch

# Stock TensorFlowASR, with a clock on each update.
_TIMED_STOCK = """
import json, time, keras
from tensorflow_asr import callbacks, scripts
class Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None): self.start = time.perf_counter()
    def on_train_batch_end(self, batch, logs=None): self.end = time.perf_counter()
    def on_epoch_end(self, epoch, logs=None):
        with open("epochs.jsonl", "a") as file: print(self.end - self.start, file=file)
deserialize = callbacks.deserialize
callbacks.deserialize = lambda config: [Clock(), *deserialize(config)]
scripts.main()
"""
_GLOBAL_BATCH = 16
_CASES = ("ctc", "transducer", "accuracy")


def flags(head: str) -> list[str]:
    return f"--config-path {head}.yml.j2 --repodir . --datadir . --dataset-type slice".split()


def train(
    data: Path, folder: Path, head: str, ranks: int, epochs: int, every: int = 1, **settings: str
) -> float:
    """Returns the seconds of a steady epoch, on one clip in `every`. No `ranks` means stock."""
    copy_project(data, folder, [])
    header, *lines = (folder / "train.tsv").read_text().splitlines(keepends=True)
    (folder / "train.tsv").write_text("".join([header, *lines[::every]]))
    ours = ["horovodrun", "-np", str(ranks), "tensorflow_asr"]
    program = ours if ranks else [sys.executable, "-c", _TIMED_STOCK]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    options = f"--modeldir model --device-type cpu --bs {_GLOBAL_BATCH // max(ranks, 1)}".split()
    command = ["taskset", "-c", cores, *program, "train", *flags(head), *options]
    settings["HVD_RASA_REPORT"] = "report.json"
    measured = watch([*command, "--epochs", str(epochs)], folder, **settings)
    if ranks:
        report = json.loads((folder / "report.json").read_text())
        times = report["ranks"][0]["components"]["conformer"]["epoch_seconds"]
    else:
        times = list(map(float, (folder / "epochs.jsonl").read_text().split()))
    steady = statistics.mean(times[1:])
    print(
        f"  {folder.name}: {measured.seconds:.0f} s, first epoch {times[0]:.1f} s",
        f"steady epoch {steady:.1f} s, {measured.memory / 2**30:.2f} GiB",
        *re.findall(r"padding [\d.]+%", (folder / "log.txt").read_text()),
        sep=", ",
        flush=True,
    )
    return steady


def accuracy(data: Path, folder: Path) -> None:
    train(data, folder, "ctc", 2, 20)
    scoring = ["--h5", "model/checkpoints/20.weights.h5", "--outputdir", "scores", "--bs", "10"]
    watch(["tensorflow_asr", "test", *flags("ctc"), *scoring], folder)
    print((folder / "log.txt").read_text().rpartition("Results:")[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of AN4's manifests and configs")
    parser.add_argument("out", type=Path, help="where the data is copied")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(_CASES)}")
    parser.add_argument("--epochs", type=int, default=3, help="of which the first is not counted")
    parser.add_argument("--every", type=int, default=1, help="times only one clip in so many")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(_CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    data, out = arguments.data, arguments.out.absolute()
    for case in arguments.cases or _CASES:
        if case == "accuracy":
            accuracy(data, out / case)
            continue
        length = arguments.epochs, arguments.every
        ours = train(data, out / case, case, 2, *length)
        stock = train(data, out / f"{case}-stock", case, 0, *length)
        bucketed = train(data, out / f"{case}-buckets", case, 2, *length, HVD_RASA_BUCKETS="64")
        ratios = f"{stock / ours:.2f}, and {stock / bucketed:.2f} with buckets"
        print(f"{case}, steady epoch: {ratios} (target: 3)", flush=True)


if __name__ == "__main__":
    main()
