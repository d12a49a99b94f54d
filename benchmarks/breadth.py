"""Two ranks against stock on the same two cores, for every kind of model and call, worst first.

launch/with-env rasa python -m benchmarks.breadth DATA OUT [WORD...]

Only the cases whose names contain one of the words are run. The table also shows those that
earlier runs have left in OUT.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Callable, Iterator

from benchmarks import rasa_runs, speech_speed
from benchmarks.runs import Row, copy_project, run_quietly, watch

_CHECKOUT = Path(__file__).resolve().parents[1]
_TWO_RANKS = ["horovodrun", "-np", "2"]
# It gets the data and a folder, and runs in its stack's environment.
Case = Callable[[Path, Path], Iterator[Row]]


def _speech(case: str, data: Path, out: Path) -> Iterator[Row]:
    clips = "an4" if case in speech_speed.FAMILIES else case
    yield from speech_speed.rows(data / clips, out, case)


def _speech_test(data: Path, out: Path) -> Iterator[Row]:
    runs, folder = speech_speed.Runs(data / "an4", "ctc", 16, epochs=2, steps=2), out / "ctc"
    runs.train(folder, 2)
    shutil.copyfile(data / "an4/train.tsv", folder / "test.tsv")  # It has seven times the clips.
    test = ["tensorflow_asr", "test", *runs.flags, "--h5", "model/checkpoints/02.weights.h5"]
    stock = watch([*test, "--bs", "10", "--outputdir", "stock"], folder)
    ours = watch([*_TWO_RANKS, *test, "--bs", "10", "--outputdir", "ours"], folder)
    yield Row("whole command", stock.seconds, ours.seconds)


def _keras(size: str, data: Path, out: Path) -> Iterator[Row]:
    job = [sys.executable, "-m", "benchmarks.keras_calls", size]
    # A shared host has slow spells that last as long as these calls, so the better turn counts.
    turns = [[run_quietly([*start, *job], out) for start in ([], _TWO_RANKS)] for _ in range(2)]
    for name in turns[0][0]:
        yield Row(name, *(min(turn[name] for turn in side) for side in zip(*turns)))


def _pipeline(data: Path, out: Path) -> Iterator[Row]:
    job = [sys.executable, "-m", "benchmarks.pipeline_job", "384", "4", "64", "6"]
    sides = run_quietly([*job, "keras"], out), run_quietly([*_TWO_RANKS, *job, "1f1b"], out)
    yield Row("a step", *(statistics.median(ranks[0]["seconds"][1:]) for ranks in sides))


def _lingvo(data: Path, out: Path) -> Iterator[Row]:
    from benchmarks import lingvo_job

    lines = (data / "shakespeare/input.txt").read_text().splitlines(keepends=True)
    (out / "lines.txt").write_text("".join(filter(str.strip, lines)))
    stock = run_quietly([sys.executable, "-m", lingvo_job.__name__], out)
    model = f"{lingvo_job.__name__}.Timed"
    run_quietly([*_TWO_RANKS, "hvd-rasa", "lingvo", "--model", model, "--logdir", "logs"], out)
    ours = lingvo_job.logged_steps(out / "logs")
    yield Row("a step", statistics.median(stock[1:]), statistics.median(ours[1:]))


def _rasa(commands: list[str], data: Path, out: Path) -> Iterator[Row]:
    """Each side runs the commands in order, in its own copy of the project."""
    sides = {out / "stock": [], out / "ours": _TWO_RANKS}
    edits = [rasa_runs.without_long_message, rasa_runs.with_epochs(5)]
    for folder in sides:
        copy_project(data / "long_message", folder, edits)
    for command in commands:
        runs = [watch([*sides[folder], "rasa", *command.split()], folder) for folder in sides]
        yield Row(f"`{command}`", *(run.seconds for run in runs))


_TRAINING = ["train nlu", "train nlu --finetune", "test nlu --no-plot"]
_FOLDS = ["test nlu --cross-validation --folds 2 --no-plot"]
CASES: dict[str, tuple[str, Case]] = {
    **{
        f"speech-{name}": ("asr", functools.partial(_speech, name))
        for name in (*speech_speed.FAMILIES, "long-clips")
    },
    "speech-test": ("asr", _speech_test),
    **{
        f"keras-{version}-{size}": (stack, functools.partial(_keras, size))
        for version, stack in {2: "rasa", 3: "asr"}.items()
        for size in ("small", "medium", "large", "wide")
    },
    "pipeline": ("rasa", _pipeline),
    "lingvo": ("lingvo", _lingvo),
    "rasa-model": ("rasa", functools.partial(_rasa, _TRAINING)),
    "rasa-folds": ("rasa", functools.partial(_rasa, _FOLDS)),
}


def table(out: Path) -> str:
    rows = [
        Row(f"{path.stem}: {name}", *seconds)
        for path in out.glob("*.json")
        for name, *seconds in json.loads(path.read_text())
    ]
    lines = ["| what is timed | stock | two ranks | gain |", "|---|---|---|---|"]
    for row in sorted(rows, key=lambda row: row.gain):
        times = (f"{x:,.1f} s" if x >= 1 else f"{1000 * x:.3g} ms" for x in (row.stock, row.ours))
        lines.append(f"| {row.name} | {' | '.join(times)} | {row.gain:.2f}x |")
    return "\n".join(lines)


def _run_here(name: str, data: Path, out: Path) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["PYTHONPATH"] = str(_CHECKOUT)
    shutil.rmtree(out / name, ignore_errors=True)
    (out / name).mkdir(parents=True)
    rows = list(CASES[name][1](data, out / name))
    (out / f"{name}.json").write_text(json.dumps(rows))


def main() -> None:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=raw)
    parser.add_argument("data", type=Path, help="holds an4, long-clips, long_message, shakespeare")
    parser.add_argument("out", type=Path, help="where the cases run, and leave their rows")
    parser.add_argument("words", nargs="*", metavar="WORD", help=f"part of: {', '.join(CASES)}")
    parser.add_argument(
        "--with-env",
        default=str(_CHECKOUT / "launch/with-env"),
        help="the program that runs a command in a stack's environment",
    )
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    data, out, words = arguments.data.resolve(), arguments.out.resolve(), arguments.words or [""]
    if arguments.here:
        return _run_here(words[0], data, out)
    if unknown := [word for word in words if not any(word in name for name in CASES)]:
        parser.error(f"no such case: {', '.join(unknown)}")
    failed = []
    for name, (stack, _) in CASES.items():
        if any(word in name for word in words):
            print(name, flush=True)
            (out / f"{name}.json").unlink(missing_ok=True)
            inner = ["python", "-m", "benchmarks.breadth", "--here", str(data), str(out), name]
            if subprocess.call([arguments.with_env, stack, *inner], cwd=_CHECKOUT):
                failed.append(name)
    print(table(out))
    raise SystemExit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
