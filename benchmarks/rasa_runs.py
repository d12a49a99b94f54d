"""Runs one Rasa command, stock or ours, on a fresh copy of a project, and measures it."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import math
import random
import re
import socket
import sys
import time
from pathlib import Path
from typing import Any, Callable, Sequence

import yaml

from benchmarks.runs import Edit, Measured, watch

# Stock Rasa, with a clock on its epochs and a count of its updates.
_TIMED_STOCK = """
import json, os, sys, time
from rasa.__main__ import main
from rasa.utils.tensorflow.callback import RasaTrainingLogger as Logger
def begin(self, epoch, logs=None): self.start = time.perf_counter()
def end(self, epoch, logs=None, stock=Logger.on_epoch_end):
    stock(self, epoch, logs)
    row = [self.model.name, time.perf_counter() - self.start, int(self.model.optimizer.iterations)]
    with open("epochs.jsonl", "a") as file: print(json.dumps(row), file=file)
Logger.on_epoch_begin, Logger.on_epoch_end = begin, end
if "QUICK_CRF" in os.environ:
    from benchmarks import quick_crf
main()
"""


def with_epochs(count: int) -> Edit:
    def edit(folder: Path) -> None:
        config = folder / "config.yml"
        config.write_text(re.sub(r"epochs: \d+", f"epochs: {count}", config.read_text()))

    return edit


def _with_pipeline(change: Callable[[list[dict[str, object]]], object], folder: Path) -> None:
    config = yaml.safe_load((folder / "config.yml").read_text())
    change(config["pipeline"])
    (folder / "config.yml").write_text(yaml.safe_dump(config))


def with_diet(**settings: object) -> Edit:
    def change(pipeline: list[dict[str, object]]) -> None:
        next(each for each in pipeline if each["name"] == "DIETClassifier").update(settings)

    return functools.partial(_with_pipeline, change)


def with_spacy(folder: Path) -> None:
    def change(pipeline: list[dict[str, object]]) -> None:
        model = {"name": "SpacyNLP", "model": "en_core_web_md"}
        pipeline[:1] = [{**model}, {"name": "SpacyTokenizer"}, {"name": "SpacyFeaturizer"}]

    _with_pipeline(change, folder)


def with_bert(folder: Path) -> None:
    model = {"model_name": "bert", "model_weights": "google-bert/bert-base-uncased"}
    _with_pipeline(lambda x: x.insert(1, {"name": "LanguageModelFeaturizer", **model}), folder)


def without_entities(folder: Path) -> None:
    for path in (folder / "data").rglob("*.yml"):
        path.write_text(re.sub(r"\[([^]]+)\](\([^)]*\)|\{[^}]*\})", r"\1", path.read_text()))


def with_a_tenth(folder: Path) -> None:
    for path in (folder / "data").rglob("*.yml"):
        lines = path.read_text().splitlines(keepends=True)
        examples = [number for number, line in enumerate(lines) if re.match(r"\s{3,}- ", line)]
        dropped = set(examples) - set(random.Random(0).sample(examples, len(examples) // 10))
        # An intent's first example stays, so that none is empty.
        dropped -= {number for number in examples if "examples:" in lines[number - 1]}
        path.write_text("".join(line for n, line in enumerate(lines) if n not in dropped))


def with_two_intents(folder: Path) -> None:
    """Stock crashes on end-to-end stories unless the project has some NLU data."""
    nlu = [{"intent": name, "examples": f"- {name}\n- {name} there\n"} for name in ("hi", "bye")]
    (folder / "data/nlu.yml").write_text(yaml.safe_dump({"version": "3.1", "nlu": nlu}))


def with_a_new_example(folder: Path) -> None:
    """It has new words, so the input layers grow."""
    intent = yaml.safe_load((folder / "data/nlu.yml").read_text())["nlu"][0]["intent"]
    nlu = [{"intent": intent, "examples": "- a quokka on a zeppelin\n"}]
    (folder / "data/new.yml").write_text(yaml.safe_dump({"version": "3.1", "nlu": nlu}))


def without_long_message(folder: Path) -> None:
    (folder / "data/long.yml").unlink()


def train(
    folder: Path, command: Sequence[str], ranks: int, cores: Sequence[int], **settings: str
) -> Measured:
    """No `ranks` means stock."""
    ours = ["horovodrun", "-np", str(ranks), "rasa"]
    program = ours if ranks else [sys.executable, "-c", _TIMED_STOCK]
    pinned = ["taskset", "-c", ",".join(map(str, cores))]
    measured = watch(
        [*pinned, *program, *command], folder, HVD_RASA_REPORT="report.json", **settings
    )
    if ranks:
        measured.report = json.loads((folder / "report.json").read_text())
        for rank in measured.report["ranks"]:
            for name, component in rank["components"].items():
                if name.startswith("DIET") and component["steps"]:
                    measured.epochs, measured.updates = (
                        component["epoch_seconds"],
                        component["steps"],
                    )
    else:
        rows = [json.loads(line) for line in (folder / "epochs.jsonl").read_text().splitlines()]
        if diet := _longest_diet(rows):
            measured.epochs, measured.updates = [row[1] for row in diet], diet[-1][2]
    return measured


def command_time(folder: Path, command: Sequence[str], ranks: int, cores: Sequence[int]) -> float:
    return watch([*_rasa_on(ranks, cores), *command], folder).seconds


def _rasa_on(ranks: int, cores: Sequence[int]) -> list[str]:
    launcher = ["hvd-rasa", "run", "-np", str(ranks)] if ranks else []
    return ["taskset", "-c", ",".join(map(str, cores)), *launcher, "rasa"]


def until_first_answer(folder: Path, ranks: int, cores: Sequence[int]) -> dict[str, float]:
    """The seconds that a server takes, from two starting points."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (log := folder / "log.txt").write_text("")
    began: list[float] = []

    def answers() -> bool:
        if not began and "Loading model" in log.read_text():
            began.append(time.perf_counter())
        with contextlib.suppress(ConnectionError):
            server = http.client.HTTPConnection("127.0.0.1", port)
            server.request("POST", "/model/parse", json.dumps({"text": "what can you do"}))
            return server.getresponse().status == 200
        return False

    serve = ["run", "--enable-api", "--interface", "127.0.0.1", "--port", str(port)]
    whole = watch([*_rasa_on(ranks, cores), *serve], folder, answers).seconds
    return {"the command": whole, "the load": time.perf_counter() - began[0]}


def largest_difference(found: Any, expected: Any) -> float:
    """Between the numbers of two reports. It is infinite if anything else differs."""
    if isinstance(expected, list):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if isinstance(expected, dict) and found.keys() == expected.keys():
        return max((largest_difference(found[key], expected[key]) for key in found), default=0)
    if isinstance(expected, float):
        return abs(found - expected)
    return 0 if found == expected else math.inf


def _longest_diet(rows: list[Any]) -> list[Any]:
    """A ResponseSelector's model has the same name, and fewer updates."""
    fits: list[list[Any]] = []
    for row in (row for row in rows if row[0] == "DIET"):
        if not fits or row[2] <= fits[-1][-1][2]:
            fits.append([])
        fits[-1].append(row)
    return max(fits, key=lambda fit: fit[-1][2], default=[])


def score_nlu(folder: Path) -> dict[str, float]:
    watch(["rasa", "test", "nlu", "-u", "tests/nlu.yml", "--no-plot"], folder)
    intents = json.loads((folder / "results/intent_report.json").read_text())
    entities = json.loads((folder / "results/DIETClassifier_report.json").read_text())
    return {
        "intent accuracy": 100 * intents["accuracy"],
        "entity F1": 100 * entities["micro avg"]["f1-score"],
    }


def score_stories(folder: Path) -> dict[str, float]:
    watch(["rasa", "test", "core", "-s", "tests/test_conversations.yml", "--no-plot"], folder)
    stories = json.loads((folder / "results/story_report.json").read_text())[
        "conversation_accuracy"
    ]
    return {"stories passed": stories["correct"], "stories": stories["total"]}
