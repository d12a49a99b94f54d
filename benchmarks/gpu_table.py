"""Trains a project with stock Rasa and on 1 to N ranks, and writes a table that you can send us.

launch/with-env rasa python -m benchmarks.gpu_table PROJECT OUT
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
from pathlib import Path

from benchmarks import rasa_runs
from benchmarks.runs import Measured, copy_project
from hvd_rasa.cluster.devices.gpus import visible_gpus

_HEAD = (
    "| run | GPUs used | whole command | against stock | steady epoch | against stock | updates |"
)


def _without_cache(folder: Path) -> None:
    shutil.rmtree(folder / ".rasa", ignore_errors=True)


def _row(ranks: int, run: Measured, stock: Measured) -> str:
    gpus = {rank["gpu"] for rank in run.report["ranks"]} - {None} if ranks else None
    cells = [f"`-np {ranks}`" if ranks else "stock", "at most 1" if gpus is None else len(gpus)]
    cells += [f"{run.seconds:.0f} s", f"{stock.seconds / run.seconds:.1f}x"]
    cells += [f"{run.steady_epoch:.2f} s", f"{stock.steady_epoch / run.steady_epoch:.1f}x"]
    return f"| {' | '.join(map(str, cells))} | {run.updates} |"


def main() -> None:
    gpus = max(len(visible_gpus()), 1)
    doubling = sorted({gpus, *(2**power for power in range(gpus.bit_length()))})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a Rasa project whose DIET has several epochs")
    parser.add_argument("out", type=Path, help="where the project is copied, and table.md goes")
    parser.add_argument("--ranks", type=int, nargs="+", default=doubling, help="each is a run")
    parser.add_argument("--epochs", type=int, help="replaces each `epochs` of config.yml")
    arguments = parser.parse_args()
    if arguments.project.resolve() in (arguments.out / "copy").resolve().parents:
        parser.error("OUT must be outside PROJECT")
    edits = [_without_cache, *[rasa_runs.with_epochs(arguments.epochs)] * bool(arguments.epochs)]
    doctor = subprocess.run(["hvd-rasa", "doctor"], stdout=subprocess.PIPE, text=True).stdout
    lines, runs = ["```", doctor.strip(), "```", "", _HEAD, "|---" * 7 + "|"], {}
    print(*lines, sep="\n", flush=True)
    for ranks in (0, *arguments.ranks):
        folder = arguments.out.absolute() / (f"ranks-{ranks}" if ranks else "stock")
        copy_project(arguments.project, folder, edits)
        runs[ranks] = rasa_runs.train(folder, ["train"], ranks, sorted(os.sched_getaffinity(0)))
        if len(runs[ranks].epochs) < 2:
            parser.error("the project needs a DIETClassifier with at least two epochs")
        lines.append(_row(ranks, runs[ranks], runs[0]))
        print(lines[-1], flush=True)
        (arguments.out / "table.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
