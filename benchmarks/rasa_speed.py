"""Stock Rasa and hvd-rasa on the same two cores. docs/benchmarks.md explains the measures.

launch/with-env rasa python -m benchmarks.rasa_speed DATA OUT [CASE...]
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Sequence

from benchmarks import rasa_runs as runs
from benchmarks.runs import Edit, Measured, copy_project

# Otherwise no more ranks would train than there are cores.
_SPLIT = {"HVD_RASA_PLACEMENT": "split"}
_GIB = 2**30


class Bench:
    def __init__(self, data: Path, out: Path) -> None:
        self._data, self.out = data, out
        self.cores = sorted(os.sched_getaffinity(0))[:2]
        self._results: dict[str, Any] = {"runs": {}, "figures": {}}

    def train(
        self,
        name: str,
        project: str,
        ranks: int,
        edits: Sequence[Edit] = (),
        score: Callable[[Path], dict[str, float]] | None = None,
        settings: dict[str, str] | None = None,
        core: int | None = None,
    ) -> Measured:
        folder = self.out / name
        copy_project(self._data / project, folder, edits)
        command = ["train"] if (folder / "domain.yml").exists() else ["train", "nlu"]
        cores = self.cores if core is None and ranks != 1 else [self.cores[core or 0]]
        measured = runs.train(folder, command, ranks, cores, **settings or {})
        measured.scores = score(folder) if score else {}
        self._results["runs"][name] = dataclasses.asdict(measured)
        print(
            f"  {name}: {measured.seconds:.0f} s, steady epoch {measured.steady_epoch:.2f} s, "
            f"{measured.updates} updates, {measured.memory / _GIB:.2f} GiB",
            *(f"{key} {value:.1f}" for key, value in measured.scores.items()),
            sep=", ",
            flush=True,
        )
        return measured

    def figure(self, name: str, value: float, target: str) -> None:
        print(f"{name}: {value:.2f} (target: {target})", flush=True)
        self._results["figures"][name] = value
        self.save()

    def save(self) -> None:
        (self.out / "results.json").write_text(json.dumps(self._results, indent=1))


def hwu64(bench: Bench) -> None:
    ours = bench.train("hwu64", "hwu64", 2, score=runs.score_nlu)
    stock = bench.train("hwu64-stock", "hwu64", 0, score=runs.score_nlu)
    bench.figure("hwu64, steady epoch", stock.steady_epoch / ours.steady_epoch, "7")
    bench.figure("hwu64, whole command", stock.seconds / ours.seconds, "5")
    bench.figure("hwu64, memory against stock's", ours.memory / stock.memory, "under 0.5")


def sara(bench: Bench) -> None:
    edits = [runs.with_epochs(10)]
    ours = bench.train("sara", "sara", 2, edits, runs.score_stories)
    stock = bench.train("sara-stock", "sara", 0, edits, runs.score_stories)
    bench.figure("sara, whole command", stock.seconds / ours.seconds, "12")
    bench.figure("sara, memory against stock's", ours.memory / stock.memory, "0.75")
    for rank in ours.report["ranks"]:
        waited = sum(each["seconds"]["waiting"] for each in rank["components"].values())
        bench.figure(f"sara, share that rank {rank['rank']} waits", waited / ours.seconds, "0.1")


def no_crf(bench: Bench) -> None:
    edits = [runs.with_epochs(2), runs.without_entities]
    ours = bench.train("no-crf", "hwu64", 2, edits)
    stock = bench.train("no-crf-stock", "hwu64", 0, edits)
    bench.figure(
        "hwu64 without entities, steady epoch", stock.steady_epoch / ours.steady_epoch, "2.5"
    )


def scaling(bench: Bench) -> None:
    edits = [runs.with_epochs(3)]
    one, two = (bench.train(f"ranks-{ranks}", "hwu64", ranks, edits) for ranks in (1, 2))
    bench.figure("two ranks against one", one.steady_epoch / two.steady_epoch, "1.8")
    with ThreadPoolExecutor(2) as pool:
        both = pool.map(lambda n: bench.train(f"apart-{n}", "hwu64", 1, edits, core=n), (0, 1))
        slower = max(run.steady_epoch for run in both)
    bench.figure("two unconnected jobs against one", 2 * one.steady_epoch / slower, "none")
    tenth = bench.train("tenth", "hwu64", 2, [*edits, runs.with_a_tenth])
    preparation = [run.seconds - sum(run.epochs) for run in (two, tenth)]
    bench.figure(
        "ten times the examples, epoch", two.steady_epoch / tenth.steady_epoch, "at most 11"
    )
    bench.figure(
        "ten times the examples, preparation", preparation[0] / preparation[1], "at most 11"
    )


def long_message(bench: Bench) -> None:
    long = bench.train("long", "long_message", 2)
    usual = bench.train("long-removed", "long_message", 2, [runs.without_long_message])
    bench.figure("long_message, GiB in the largest rank", long.largest_process / _GIB, "under 2")
    bench.figure("long_message, time against none", long.seconds / usual.seconds, "at most 1.2")


def one_core(bench: Bench) -> None:
    """With all ranks on one core, a run takes as long as the work of all of them together."""
    edits = [runs.with_diet(batch_size=160)]
    one, eight = (
        bench.train(f"one-core-{n}", "hwu64", n, edits, settings=_SPLIT, core=0) for n in (1, 8)
    )
    bench.figure("work of eight ranks, epoch", eight.steady_epoch / one.steady_epoch, "at most 1.7")
    bench.figure("work of eight ranks, whole command", eight.seconds / one.seconds, "at most 2")
    for name, run in {"one rank": one, "rank 0 of eight": eight}.items():
        for component, account in run.report["ranks"][0]["components"].items():
            phases = (f"{phase} {x:.1f} s" for phase, x in account["seconds"].items())
            print(f"  {name}, {component}:", ", ".join(phases))


def _slow_project(bench: Bench, name: str, *edits: Edit) -> None:
    ours, stock = bench.train(name, name, 2, edits), bench.train(f"{name}-stock", name, 0, edits)
    bench.figure(f"{name}, whole command", stock.seconds / ours.seconds, "4")


def slow_projects(bench: Bench) -> None:
    _slow_project(bench, "lookup")
    _slow_project(bench, "rules")


def texts(bench: Bench) -> None:
    _slow_project(bench, "texts", runs.with_two_intents)


def _with_dense_features(bench: Bench, name: str, edit: Edit, target: str) -> None:
    edits = [runs.without_long_message, runs.with_epochs(10), edit]
    ours = bench.train(name, "long_message", 2, edits)
    stock = bench.train(f"{name}-stock", "long_message", 0, edits)
    bench.figure(f"{name}, whole command", stock.seconds / ours.seconds, target)


def spacy(bench: Bench) -> None:
    _with_dense_features(bench, "spacy", runs.with_spacy, "4")


def bert(bench: Bench) -> None:
    _with_dense_features(bench, "bert", runs.with_bert, "2.5")


def relative_attention(bench: Bench) -> None:
    relative = runs.with_diet(use_key_relative_attention=True, use_value_relative_attention=True)
    usual = bench.train("absolute", "hwu64", 2, [runs.with_epochs(3)])
    ours = bench.train("relative", "hwu64", 2, [runs.with_epochs(3), relative])
    bench.figure("relative attention, epoch", ours.steady_epoch / usual.steady_epoch, "at most 1.5")


def accuracy(bench: Bench) -> None:
    bench.train("eight-ranks", "hwu64", 8, score=runs.score_nlu, settings=_SPLIT)
    per_rank = {"HVD_RASA_BATCH_SIZE": "per-rank"}
    bench.train("per-rank-batch", "hwu64", 4, score=runs.score_nlu, settings=per_rank)


def seeds(bench: Bench) -> None:
    quick = {"QUICK_CRF": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    for seed, side in itertools.product((1, 2, 3), ("native", "xla", "stock")):
        ranks, settings = (0, quick) if side == "stock" else (2, {"HVD_RASA_ENGINE": side})
        edits = [runs.with_diet(random_seed=seed)]
        bench.train(f"{side}-seed-{seed}", "hwu64", ranks, edits, runs.score_nlu, settings)


def engines(bench: Bench) -> None:
    stock = bench.train("hwu64-stock", "hwu64", 0, score=runs.score_nlu)
    for engine, target in {"graph": "4", "xla": "2.5"}.items():
        settings = {"HVD_RASA_ENGINE": engine}
        ours = bench.train(f"hwu64-{engine}", "hwu64", 2, [], runs.score_nlu, settings)
        bench.figure(f"{engine}, steady epoch", stock.steady_epoch / ours.steady_epoch, target)


def engines_sara(bench: Bench) -> None:
    for engine in ("graph", "xla"):
        edits, settings = [runs.with_epochs(10)], {"HVD_RASA_ENGINE": engine}
        bench.train(f"sara-{engine}", "sara", 2, edits, runs.score_stories, settings)


def options(bench: Bench) -> None:
    """Each against the defaults, on `long_message`."""
    for name, settings in {
        "defaults": {},
        "horovod-transport": {"HVD_RASA_TRANSPORT": "horovod"},
        "onednn": {"TF_ENABLE_ONEDNN_OPTS": "1"},
    }.items():
        bench.train(name, "long_message", 2, [runs.with_epochs(2)], settings=settings)


def _test_against_stock(bench: Bench, name: str, command: Sequence[str]) -> None:
    folder, title = bench.out / name, f"{name}, rasa {' '.join(command[:2])}"
    options = ["--no-plot", "--successes", "--out"]
    ours, stock = (
        runs.command_time(folder, [*command, *options, out], ranks, bench.cores)
        for out, ranks in (("ours", 2), ("stock", 0))
    )
    print(f"  {title}: {ours:.1f} s against {stock:.1f} s")
    bench.figure(f"{title}, whole command", stock / ours, "3")
    reports = (
        {path.name: json.loads(path.read_text()) for path in (folder / out).glob("*.json")}
        for out in ("ours", "stock")
    )
    difference = runs.largest_difference(*reports)
    bench.figure(f"{title}, largest difference in millionths", difference * 1e6, "under 100")


def predicting(bench: Bench) -> None:
    bench.train("hwu64-tested", "hwu64", 2)
    _test_against_stock(bench, "hwu64-tested", ["test", "nlu", "-u", "tests/nlu.yml"])
    bench.train("sara-tested", "sara", 2, [runs.with_epochs(2)])
    stories = ["test", "core", "-s", "tests/test_conversations.yml"]
    _test_against_stock(bench, "sara-tested", stories)
    ours, stock = (
        runs.until_first_answer(bench.out / "sara-tested", ranks, bench.cores) for ranks in (2, 0)
    )
    for start in ours:
        title = f"sara, from the start of {start} to the first answer"
        print(f"  {title}: {ours[start]:.1f} s against {stock[start]:.1f} s")
        bench.figure(title, stock[start] / ours[start], "4")


def retraining(bench: Bench) -> None:
    edits = [runs.without_long_message, runs.with_epochs(100)]
    cold = bench.train("cold", "long_message", 2, edits)
    runs.with_a_new_example(bench.out / "cold")
    command = ["train", "nlu", "--finetune", "--epoch-fraction", "0.2"]
    tuned = runs.train(bench.out / "cold", command, 2, bench.cores)
    bench.figure("fine-tuning against a cold run", tuned.seconds / cold.seconds, "at most 0.4")
    edits.append(runs.with_diet(tensorboard_log_directory="board"))
    watched = bench.train("tensorboard", "long_message", 2, edits)
    bench.figure("with TensorBoard against without", watched.seconds / cold.seconds, "at most 1.15")


_MAIN = hwu64, sara, no_crf, scaling, long_message, accuracy, seeds, predicting, retraining
_PIPELINES = slow_projects, texts, spacy, bert, relative_attention
CASES = {
    case.__name__: case for case in (*_MAIN, one_core, *_PIPELINES, engines, engines_sara, options)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the Rasa projects")
    parser.add_argument("out", type=Path, help="where projects are copied, and results.json goes")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    bench = Bench(arguments.data, arguments.out.absolute())
    for name in arguments.cases or CASES:
        CASES[name](bench)
        bench.save()


if __name__ == "__main__":
    main()
