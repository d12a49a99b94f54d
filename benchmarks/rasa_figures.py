"""From rasa_speed's results: the plot, and an estimate for more devices.

launch/with-env rasa python -m benchmarks.rasa_figures PLOT.png RESULTS.json...
"""

from __future__ import annotations

import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# The link model. An estimate rests on it, and nothing here has measured it.
BYTES_A_SECOND = 10e9 / 8
LATENCY = 50e-6
SECONDS_A_MESSAGE = 5e-6
ROUNDS_A_STEP = 8  # Two losses and two transfers, each with a barrier.
BLOCKS = 3


def plot(runs: dict[str, Any], path: str) -> None:
    def steady(name: str) -> float:
        return statistics.mean(runs[name]["epochs"][1:])

    panels = {
        "hwu64, steady epoch (s)": [steady("hwu64-stock"), steady("hwu64")],
        "hwu64, whole command (s)": [runs[name]["seconds"] for name in ("hwu64-stock", "hwu64")],
        "sara, whole command (s)": [runs[name]["seconds"] for name in ("sara-stock", "sara")],
        "hwu64, peak memory (GiB)": [runs[x]["memory"] / 2**30 for x in ("hwu64-stock", "hwu64")],
    }
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(2, 2).flat, panels.items()):
        bars = axes.barh(["stock Rasa", "two ranks"], values, color=["#999999", "#1f6fb2"])
        axes.bar_label(bars, [f"{x:,.0f}" if x > 20 else f"{x:.1f}" for x in values], padding=3)
        axes.set(xlim=(0, values[0] * 1.15), xticks=[])
        axes.set_title(title, loc="left", fontsize=11)
        axes.invert_yaxis()
        for side in ("top", "right", "bottom"):
            axes.spines[side].set_visible(False)
    figure.savefig(path, dpi=110)


def estimate(runs: dict[str, Any]) -> None:
    """A step is work that every rank repeats, work that they divide, and traffic."""

    def account(name: str) -> Any:
        components = runs[name]["report"]["ranks"][0]["components"]
        return next(value for key, value in components.items() if key.startswith("DIET"))

    def busy(name: str) -> float:
        seconds = account(name)["seconds"]
        return (seconds["input"] + seconds["compute"]) / account(name)["steps"]

    # One rank is measured while the other core is busy too, as it is with two ranks.
    one, two = statistics.mean(map(busy, ("apart-0", "apart-1"))), busy("ranks-2")
    repeated, divided = 2 * two - one, 2 * (one - two)
    volume = account("ranks-2")["bytes_sent"] / account("ranks-2")["steps"]
    print(f"a step: {repeated * 1e3:.1f} ms repeated, {divided * 1e3:.1f} ms divided,")
    print(f"and {volume / 1e6:.1f} MB of active weights")
    for ranks in (8, 64):
        traffic = 2 * volume * (ranks - 1) / ranks / BYTES_A_SECOND
        traffic += ROUNDS_A_STEP * LATENCY * math.log2(ranks)
        traffic += 2 * BLOCKS * (ranks - 1) * SECONDS_A_MESSAGE
        step = repeated + divided / ranks + traffic
        print(f"{ranks} ranks: {step * 1e3:.0f} ms a step, {one / step:.1f} times one rank")


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    runs: dict[str, Any] = {}
    for results in sys.argv[2:]:
        runs.update(json.loads(Path(results).read_text())["runs"])
    plot(runs, sys.argv[1])
    estimate(runs)


if __name__ == "__main__":
    main()
