"""A pipeline against one process, in time and in memory. docs/benchmarks.md has the method.

launch/with-env rasa python -m benchmarks.pipeline_speed OUT [speed] [memory]
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from pathlib import Path
from typing import Any, Sequence

from matplotlib.figure import Figure

from benchmarks.runs import run_quietly
from hvd_rasa.pipeline.engine.schedules import SCHEDULES

_MEMORY = ["1024", "8", "16", "2"]  # Width, blocks, rows and steps.
_COLOURS = {"forward": "#9ecae1", "backward": "#fdae6b", "weights": "#a1d99b"}


def measure(out: Path, ranks: int, cores: int, *arguments: str) -> list[dict[str, Any]]:
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    launcher = ["horovodrun", "-np", str(ranks)] if ranks > 1 else []
    job = [sys.executable, "-m", "benchmarks.pipeline_job", *arguments]
    command = ["taskset", "-c", allowed, *launcher, *job]
    return run_quietly(command, out, PYTHONPATH=str(Path(__file__).parents[1]))


def speed(out: Path, rows: int, schedules: Sequence[str], rounds: int) -> None:
    contenders = {
        "plain Keras": (1, "keras"),
        **{f"two stages, {schedule}": (2, schedule) for schedule in schedules},
        "one stage": (1, "1f1b"),
    }
    steps: dict[str, list[float]] = {name: [] for name in contenders}
    timelines = {}
    for _ in range(rounds):
        for name, (ranks, schedule) in contenders.items():
            results = measure(out, ranks, ranks, "384", "4", str(rows), "4", schedule)
            steps[name] += results[0]["seconds"][1:]
            if ranks > 1:
                timelines[schedule] = [result["timeline"] for result in results]
    seconds = {name: statistics.median(times) for name, times in steps.items()}
    for name, step in seconds.items():
        ratios = (f"{seconds[other] / step:.2f}x {other}" for other in ("plain Keras", "one stage"))
        print(f"{name}: {step:.2f} s a step", *ratios, sep=", ")
    draw(timelines, out / "timeline.png")


def memory(out: Path) -> None:
    (alone,) = (result["memory"] for result in measure(out, 1, 2, *_MEMORY, "keras"))
    stages = [result["memory"] for result in measure(out, 4, 2, *_MEMORY, "1f1b", "--recompute")]
    print("MiB above idle:", alone >> 20, "in one process, and", *(size >> 20 for size in stages))
    print(f"the largest stage: {max(stages) / alone:.2f}")


def draw(timelines: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 0.6 + 1.3 * len(timelines)), layout="constrained")
    panels: Any = figure.subplots(len(timelines), sharex=True, squeeze=False)[:, 0]
    for axes, (schedule, stages) in zip(panels, timelines.items()):
        zero = stages[0][0][1]
        for stage, turns in enumerate(stages):
            for (kind, number), start, end in turns:
                style = {"color": _COLOURS[kind], "edgecolor": "white"}
                axes.barh(stage, end - start, left=start - zero, **style)
                axes.text(
                    (start + end) / 2 - zero, stage, number + 1, size=6, ha="center", va="center"
                )
        axes.set(yticks=range(len(stages)), ylabel=schedule, ylim=(len(stages) - 0.5, -0.5))
    panels[-1].set_xlabel("seconds (blue: forward, orange: backward, green: weights' gradients)")
    figure.savefig(path, dpi=110)


def main() -> None:
    cases = ("speed", "memory")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(cases)}")
    parser.add_argument("--rows", type=int, default=256, help="in a batch of the speed case")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=list(SCHEDULES))
    parser.add_argument("--rounds", type=int, default=2, help="of three timed steps each")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    if "speed" in (arguments.cases or cases):
        speed(arguments.out.absolute(), arguments.rows, arguments.schedules, arguments.rounds)
    if "memory" in (arguments.cases or cases):
        memory(arguments.out.absolute())


if __name__ == "__main__":
    main()
