"""`hvd-rasa report`: summarises a JSON report, and draws each rank's timeline and the losses."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_rasa.cluster.report import (
    OUTSIDE_COMPONENTS,
    PHASES,
    VERSION,
    Report,
    TimelineSpan,
    summarise_report,
)
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.files import whole_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARK = "A report of hvd-rasa"
_COLOURS = dict(zip(PHASES, ("#e9b949", "#5ba8d9", "#2e8b57", "#a35fb5", "#d0d0d0")))


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("report", help="draw the file that HVD_RASA_REPORT names")
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--out", type=Path, help="a .png, .svg or .pdf (default: FILE as .png)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    path, out = arguments.file, arguments.out or arguments.file.with_suffix(".png")
    if out.suffix not in (".png", ".svg", ".pdf"):
        raise HvdRasaError(f"--out {out} is not valid: expected a .png, .svg or .pdf file.")
    if not arguments.out and out.exists() and _MARK.encode() not in out.read_bytes():
        raise HvdRasaError(f"{out} exists, and this command did not draw it. Name a file in --out.")
    try:
        report = json.loads(path.read_bytes())
        if report["version"] != VERSION:
            raise HvdRasaError(f"{path} has version {report['version']}. Upgrade hvd-rasa.")
        print(summarise_report(report))
    except OSError as error:
        raise HvdRasaError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError) as error:
        raise HvdRasaError(f"{path} is not a report of hvd-rasa: {error!r}") from None
    _draw(report, out)
    print(f"The timeline and the losses are drawn in {out}")


def _draw(report: Report, out: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise HvdRasaError("Drawing needs matplotlib: pip install matplotlib") from None

    epochs = {
        name: account["epoch_logs"]
        for rank in report["ranks"]
        for name, account in rank["components"].items()
        if account.get("epoch_logs")
    }
    heights = [1.2 + 0.4 * len(report["ranks"]), *([3] if epochs else [])]
    figure = Figure(figsize=(11, sum(heights)), constrained_layout=True)
    grid = figure.add_gridspec(len(heights), len(epochs) or 1, height_ratios=heights)
    _draw_timeline(figure.add_subplot(grid[0, :]), report)
    for column, (name, logs) in enumerate(epochs.items()):
        axes = figure.add_subplot(grid[1, column], title=name, xlabel="epoch")
        for key in dict.fromkeys(key for each in logs for key in each if key.endswith("loss")):
            known = [each for each in logs if each.get(key) is not None]
            axes.plot([x["epoch"] for x in known], [x[key] for x in known], ".-", label=key)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
    with whole_file(out) as file:
        figure.savefig(file, format=out.suffix[1:], metadata={"Title": _MARK})


def _draw_timeline(axes: Axes, report: Report) -> None:
    for rank in report["ranks"]:
        # A report without a timeline has only each component's totals, which go end to end.
        totals: list[TimelineSpan] = [
            {"component": name, "seconds": account["seconds"]}
            for name, account in rank["components"].items()
        ]
        now, row = 0.0, rank["rank"]
        starts: list[tuple[float, str]] = []
        bars: dict[str, list[tuple[float, float]]] = {phase: [] for phase in PHASES}
        for span in rank.get("timeline") or totals:
            if not starts or starts[-1][1] != span["component"]:
                starts.append((now, span["component"]))
            for phase, seconds in span["seconds"].items():
                bars[phase].append((now, seconds))
                now += seconds
        for phase, extents in bars.items():
            label = None if row else phase
            axes.broken_barh(extents, (row - 0.1, 0.5), facecolor=_COLOURS[phase], label=label)
        for (start, name), (end, _) in zip(starts, [*starts[1:], (now, "")]):
            if name != OUTSIDE_COMPONENTS and end - start > now / 20:
                axes.text(start, row - 0.15, f"|{name}", fontsize=8)
    rows = range(len(report["ranks"]))
    axes.set(yticks=rows, yticklabels=[f"rank {row}" for row in rows], xlabel="seconds")
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.legend(ncol=len(PHASES), loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
