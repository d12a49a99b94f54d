"""Cross-validation and comparisons of configs, in which each rank takes one whole run at a time.

For `rasa test nlu --config A B` and `rasa train core --config A B`, Rasa's own loops go first, with
training patched out, and so list the runs and write their data.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Awaitable, Callable, Dict, List, Mapping, TypeVar

import rasa.core.train
import rasa.model_training
import rasa.nlu.test
from rasa.core.agent import Agent
from rasa.engine.caching import CACHE_SIZE_ENV
from rasa.shared.nlu.training_data.formats.rasa_yaml import RasaYAMLWriter
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.shared.utils.io import read_config_file, write_yaml

from hvd_rasa.cluster.control.remote_calls import claims, rank0_server, run_everywhere
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.rasa import Stock, logs
from hvd_rasa.frameworks.rasa.commands.evaluation import wait_for
from hvd_rasa.frameworks.rasa.fit import snapshot_service
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from hvd_rasa.util.console import logger
from hvd_rasa.util.files import whole_file
from hvd_rasa.util.patching import Patch, installed

T = TypeVar("T")
_Scores = Dict[str, List[List[float]]]  # By config, run and share of the data.


def patches() -> list[Patch]:
    return [
        Patch(rasa.nlu.test, "cross_validate", _cross_validate),
        Patch(rasa.nlu.test, "compare_nlu", _compare_nlu),
        Patch(rasa.core.train, "train_comparison_models", _compare_policies),
    ]


def _spread(runs: Mapping[str, Callable[[], T]]) -> list[T]:
    """For rank 0. The keys name the runs in the log, and the results are in their order."""
    take = functools.partial(_take_runs, runs, uuid.uuid4().hex, logger.level)
    results = {name: result for some in run_everywhere(take) for name, result in some.items()}
    stopwatch.model = None
    stopwatch.begin("writing the reports")
    return [results[name] for name in runs]


def _take_runs(runs: Mapping[str, Callable[[], T]], queue: str, log_level: int) -> dict[str, T]:
    rank, names = current_job().world.rank, list(runs)
    results: dict[str, T] = {}
    snapshot_service.close()  # They go by the component's name, which the runs have in common.
    if rank != 0:
        logs.follow_level(log_level)
        os.environ[CACHE_SIZE_ENV] = "0"  # Only rank 0 writes to the project.
    each_rank = math.ceil(len(names) / current_job().world.size)
    for name in claims(queue, names[rank:] + names[:rank]):
        logger.info(f"{name} runs on rank {rank}")
        stopwatch.begin("reading its data")
        later = max(each_rank - len(results) - 1, 0)
        with on_this_rank(), logs.one_of_several(name, len(results), later):
            results[name] = runs[name]()
    return results


async def _cross_validate(
    stock: Any, data: TrainingData, n_folds: int, nlu_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Scores the folds on all ranks, and has Rasa's function add them up and write the reports."""
    stopwatch.begin("dividing the data into folds")
    folds = list(rasa.nlu.test.generate_folds(n_folds, data))
    config = nlu_config if isinstance(nlu_config, dict) else read_config_file(nlu_config)
    runs = {
        f"fold {number} of {len(folds)}": functools.partial(_score_fold, fold, config)
        for number, fold in enumerate(folds, 1)
    }
    scores = {
        id(split): score
        for fold, pair in zip(folds, _spread(runs))
        for split, score in zip(fold, pair)
    }

    async def known_scores(stock: object, processor: None, split: TrainingData) -> object:
        return scores[id(split)]

    replay = [
        Patch(rasa.nlu.test, "generate_folds", lambda *_: folds),
        Patch(RasaYAMLWriter, "dump", lambda *_: None),
        Patch(rasa.model_training, "train_nlu", lambda *_: None),
        Patch(Agent, "load", lambda *_: SimpleNamespace(processor=None)),
        Patch(rasa.nlu.test, "compute_metrics", known_scores),
    ]
    with installed(replay):
        return await stock(data, n_folds, nlu_config, *args, **kwargs)


def _score_fold(fold: tuple[TrainingData, TrainingData], config: dict[str, Any]) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        stopwatch.begin("writing its data")
        config_file, data_file = (str(Path(folder, name)) for name in ("config.yml", "nlu.yml"))
        write_yaml(config, config_file)
        RasaYAMLWriter().dump(data_file, fold[0])
        stopwatch.begin("reading its data")
        model = rasa.model_training.train_nlu(config_file, data_file, folder)
        processor = Agent.load(model).processor
        return [wait_for(rasa.nlu.test.compute_metrics(processor, split)) for split in fold]


class _Files:
    """A file or a folder, read so that it can be written on another node."""

    def __init__(self, path: str | Path) -> None:
        top = Path(path).absolute()
        found = top.rglob("*") if top.is_dir() else [top]
        self._name = top.name
        self._contents = {x.relative_to(top.parent): x.read_bytes() for x in found if x.is_file()}

    def write_in(self, folder: str | Path) -> str:
        for name, content in self._contents.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            with whole_file(Path(folder, name)) as file:
                file.write(content)
        return str(Path(folder, self._name))


def _in_own_folder(
    train: Callable[..., float | None], output: str, *inputs: _Files
) -> float | None:
    """Gives `train` an output folder and the inputs' paths, and has rank 0 keep what it writes."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [each.write_in(Path(folder, str(place))) for place, each in enumerate(inputs)]
        made = Path(folder, "made", Path(output).name)
        result = train(str(made), *paths)
        rank0_server().call(_Files.write_in, _Files(made), Path(output).parent)
    return result


async def _compare_nlu(
    stock: Callable[..., Awaitable[list[int]]], *args: object, **kwargs: object
) -> list[int]:
    runs: dict[str, Callable[[], float | None]] = {}
    read = functools.lru_cache(maxsize=None)(_Files)
    asked: list[str] = []

    def note(_: Stock, config: str, data: str, output: str, fixed_model_name: str) -> None:
        asked[:] = config, data, output, fixed_model_name

    async def number_as_score(_: Stock, test: str, *__: object, **___: object) -> object:
        config, data, output, name = asked
        train = functools.partial(_train_and_score, name)
        run = functools.partial(_in_own_folder, train, output, *map(read, (config, data, test)))
        runs[f"comparison {len(runs) + 1} ({Path(output, name)})"] = run
        return {"intent_evaluation": {"f1_score": len(runs) - 1}}

    listing = [
        Patch(rasa.model_training, "train_nlu", note),
        Patch(Agent, "load", lambda *_, **__: SimpleNamespace(processor=None)),
        Patch(rasa.nlu.test, "run_evaluation", number_as_score),
    ]
    with installed(listing):
        sizes = await stock(*args, **kwargs)
    found = _spread(runs)
    scores: _Scores = inspect.signature(stock).bind(*args, **kwargs).arguments["f_score_results"]
    for numbers in (numbers for by_run in scores.values() for numbers in by_run):
        numbers[:] = [found[int(number)] or 0.0 for number in numbers]
    return sizes


def _train_and_score(name: str, output: str, config: str, data: str, test: str) -> float | None:
    try:
        model = rasa.model_training.train_nlu(config, data, output, fixed_model_name=name)
    except Exception as error:  # As in stock, since a config may not suit the smallest share.
        logger.warning(f"{name} scores 0, since it cannot be trained: {error.__cause__ or error}")
        return None
    processor, reports = Agent.load(model).processor, str(Path(output, f"{name}_report"))
    evaluation = rasa.nlu.test.run_evaluation(test, processor, reports, errors=True)
    return wait_for(evaluation)["intent_evaluation"]["f1_score"]


def _compare_policies(stock: Stock, story_file: str, domain: str, **kwargs: object) -> None:
    """Wraps `train_comparison_models`."""
    rasa.core.train.get_no_of_stories(story_file, domain)  # An error in them is then shown once.
    runs: dict[str, Callable[[], float | None]] = {}
    read = functools.lru_cache(maxsize=None)(_Files)

    def note(_: Stock, domain: str, config: str, stories: str, output: str, **rest: object) -> None:
        train = functools.partial(_train_policies, rest)
        run = functools.partial(
            _in_own_folder, train, output, *map(read, (domain, config, stories))
        )
        runs[f"comparison {len(runs) + 1} ({output}/{rest['fixed_model_name']})"] = run

    with installed([Patch(rasa.model_training, "train_core", note)]):
        stock(story_file, domain, **kwargs)
    _spread(runs)


def _train_policies(options: dict[str, object], output: str, *paths: str) -> None:
    rasa.model_training.train_core(*paths, output, **options)
