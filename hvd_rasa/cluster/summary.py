"""The closing summary of a training command: what it made, where the time went, and advice."""

from __future__ import annotations

from hvd_rasa.cluster.report import OUTSIDE_COMPONENTS, Report, placement_of
from hvd_rasa.util.console import counted, duration

# Shorter jobs are mostly start-up, and there is little to gain.
_WORTH_ADVICE_SECONDS = 30
_WAITING_TOO_MUCH = 0.4


def summarise_report(report: Report) -> str:
    ranks, first = report["ranks"], report["ranks"][0]["components"]
    wall = sum(sum(account["seconds"].values()) for account in first.values())
    made = f"trained {report['model']}" if report.get("model") else "finished"
    lines = [f"{made} in {duration(wall)} on {counted(len(ranks), 'rank')}"]
    outside = first[OUTSIDE_COMPONENTS]["seconds"]
    busy = sum(outside.values()) - outside["waiting"] - outside["compute"]
    lines.append(f"  starting, preparing and saving: {duration(busy)}")
    for name, team in placement_of(ranks).items():
        account = ranks[team[0]]["components"][name]
        total = sum(account["seconds"].values())
        shares = [
            f"{phase} {seconds / total:.0%}"
            for phase, seconds in account["seconds"].items()
            if seconds >= total / 20
        ]
        where = f"rank {team[0]}" if len(team) == 1 else counted(len(team), "rank")
        lines.append(f"  {name}: {duration(total)} on {where} ({', '.join(shares)})")
    if outside["compute"]:
        lines.append(f"  testing: {duration(outside['compute'])} on rank 0")
    if hits := report.get("cache_hits"):
        lines.append(f"  from the cache: {', '.join(hits)}")
    if advice := _advice(report, wall):
        lines.append(f"  advice: {advice}")
    return "\n".join(lines)


def _advice(report: Report, wall: float) -> str | None:
    ranks = report["ranks"]
    if slow_paths := [line for rank in ranks for line in rank.get("slow_paths", ())]:
        return slow_paths[0]
    waited = sum(x["seconds"]["waiting"] for rank in ranks for x in rank["components"].values())
    share = waited / (wall * len(ranks))
    if wall < _WORTH_ADVICE_SECONDS or len(ranks) == 1:
        return None
    if share < _WAITING_TOO_MUCH:
        return _too_small(ranks)
    enough = min(len(ranks) - 1, max(1, round((1 - share) * len(ranks))))
    return f"the ranks waited for {share:.0%} of their time, so try {counted(enough, 'rank')}."


def _too_small(ranks: list[Report]) -> str | None:
    for name, team in placement_of(ranks).items():
        seconds = ranks[team[0]]["components"][name]["seconds"]
        fixed = seconds["communication"] + seconds["waiting"]
        steps = fixed + seconds["compute"] + seconds["input"]
        if len(team) > 1 and steps >= _WORTH_ADVICE_SECONDS and fixed >= steps / 2:
            return (
                f"{name} is too small to gain from more ranks: communication and waiting took "
                f"{fixed / steps:.0%} of its steps' time."
            )
    return None
