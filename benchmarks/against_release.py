"""This checkout against another, on two ranks and the same two cores. The two take turns.

launch/with-env rasa python -m benchmarks.against_release OTHER DATA OUT [CASE...]
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
from pathlib import Path
from typing import Any, Callable, Sequence

from benchmarks import rasa_runs, speech_speed
from benchmarks.runs import Edit, copy_project, watch

_CHECKOUT = Path(__file__).resolve().parents[1]
_CORES = sorted(os.sched_getaffinity(0))[:2]
# It gets a checkout, the data and a folder, and returns each measure by its name.
Case = Callable[[Path, Path, Path], "dict[str, float]"]


@functools.lru_cache(maxsize=None)
def _variables(checkout: Path, stack: str) -> dict[str, str]:
    """Builds the checkout's environment if it is missing, so that no run is charged for that."""
    command = [str(checkout / "launch/with-env"), stack, "printenv", "PATH"]
    path = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {"PATH": path.strip(), "PYTHONPATH": str(checkout)}


def _rasa(
    project: str, *edits: Edit, ranks: int = 2, cores: Sequence[int] = _CORES, **settings: str
) -> Case:
    def case(checkout: Path, data: Path, folder: Path) -> dict[str, float]:
        copy_project(data / project, folder, [rasa_runs.with_epochs(10), *edits])
        command = ["train"] if project == "sara" else ["train", "nlu"]
        variables = {**_variables(checkout, "rasa"), **settings}
        run = rasa_runs.train(folder, command, ranks, cores, **variables)
        measures = {"whole command": run.seconds, "peak GiB": run.memory / 2**30}
        for rank in run.report["ranks"]:
            for name, component in rank["components"].items():
                if later := component["epoch_seconds"][1:]:
                    measures[f"steady epoch of {name}"] = statistics.mean(later)
        return measures

    return case


def _first_step(project: str, checkout: Path, data: Path, folder: Path) -> dict[str, float]:
    """No release logs its first step, but each can be told to take a snapshot after it."""
    copy_project(data / project, folder, [])
    pinned = ["taskset", "-c", ",".join(map(str, _CORES))]
    command = [*pinned, "horovodrun", "-np", "2", "rasa", "train", *["nlu"] * (project != "sara")]
    variables = {**_variables(checkout, "rasa"), "HVD_RASA_SNAPSHOT_SECONDS": "0.001"}
    run = watch(command, folder, lambda: any(folder.glob(".rasa/*/*.snapshot")), **variables)
    return {"until the first step is done": run.seconds}


def _speech(checkout: Path, data: Path, folder: Path) -> dict[str, float]:
    runs = speech_speed.Runs(data / "an4", "ctc", global_batch=16, epochs=3, every=2)
    return {
        "steady epoch": runs.train(folder, 2, variables=_variables(checkout, "asr")).steady_epoch
    }


def _script(
    stack: str, arguments: list[str], checkout: Path, data: Path, folder: Path
) -> dict[str, float]:
    folder.mkdir(parents=True, exist_ok=True)
    pinned = ["taskset", "-c", ",".join(map(str, _CORES))]
    command = [*pinned, "horovodrun", "-np", "2", "python", *arguments]
    watch(command, folder, **_variables(checkout, stack))
    first, *later = json.loads((folder / "result.json").read_text())[0]["seconds"]
    return {"first round": first, "later rounds": statistics.median(later)}


_SHORT = rasa_runs.with_epochs(3), rasa_runs.with_diet(batch_size=160)
_SPLIT: dict[str, Any] = {"HVD_RASA_PLACEMENT": "split"}
_KERAS_JOB = str(_CHECKOUT / "benchmarks/keras_job.py")
_PIPELINE_JOB = ["-m", "benchmarks.pipeline_job", "384", "4", "64", "10", "1f1b"]
CASES: dict[str, Case] = {
    "hwu64": _rasa("hwu64"),
    "sara": _rasa("sara"),
    "sara-split": _rasa("sara", **_SPLIT),
    "no-entities": _rasa("hwu64", *_SHORT, rasa_runs.without_entities),
    "one-on-one-core": _rasa("hwu64", *_SHORT, ranks=1, cores=_CORES[:1]),
    "eight-on-one-core": _rasa("hwu64", *_SHORT, ranks=8, cores=_CORES[:1], **_SPLIT),
    "graph": _rasa("hwu64", *_SHORT, HVD_RASA_ENGINE="graph"),
    "xla": _rasa("hwu64", *_SHORT, HVD_RASA_ENGINE="xla"),
    "hwu64-start": functools.partial(_first_step, "hwu64"),
    "sara-start": functools.partial(_first_step, "sara"),
    "speech": _speech,
    "keras-2-fit": functools.partial(_script, "rasa", [_KERAS_JOB, "fit"]),
    "keras-3-fit": functools.partial(_script, "asr", [_KERAS_JOB, "fit"]),
    "keras-loop": functools.partial(_script, "rasa", [_KERAS_JOB, "loop"]),
    "pipeline": functools.partial(_script, "rasa", _PIPELINE_JOB),
}


def compare(name: str, other: Path, data: Path, out: Path, rounds: int) -> None:
    checkouts = {"this": _CHECKOUT, "other": other}
    runs: dict[str, list[dict[str, float]]] = {side: [] for side in checkouts}
    for number in range(rounds):
        # Going first in turn cancels a steady change in the machine's speed.
        for side in sorted(checkouts, reverse=bool(number % 2)):
            runs[side].append(CASES[name](checkouts[side], data, out / f"{name}-{side}"))
    for measure in runs["this"][0]:
        mine, theirs = ([run[measure] for run in runs[side]] for side in checkouts)
        listed = [", ".join(f"{x:.2f}" for x in seconds) for seconds in (mine, theirs)]
        ratio = statistics.median(mine) / statistics.median(theirs)
        print(f"{name}, {measure}: {ratio:.3f} ({listed[0]} against {listed[1]})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("data", type=Path, help="the folder that holds hwu64, sara and an4")
    parser.add_argument("out", type=Path, help="where projects are copied")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each checkout")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    other, data, out = (x.resolve() for x in (arguments.other, arguments.data, arguments.out))
    for name in arguments.cases or CASES:
        compare(name, other, data, out, arguments.rounds)


if __name__ == "__main__":
    main()
