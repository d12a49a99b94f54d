"""`rasa test`: messages are parsed in batches, and other ranks take stories, batches and plots.

Rasa's own loops then run on those results, and so write the same reports.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import io
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Coroutine, Iterator, Sequence, TypeVar

import rasa.core.test
import rasa.nlu.test
import rasa.utils.plotting
from rasa.core.agent import Agent
from rasa.core.channels import UserMessage
from rasa.core.processor import MessageProcessor
from rasa.engine.constants import PLACEHOLDER_MESSAGE, PLACEHOLDER_TRACKER
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.nlu.constants import SPACY_DOCS
from rasa.shared.core.events import UserUttered
from rasa.shared.core.trackers import DialogueStateTracker
from rasa.shared.nlu.constants import TEXT
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData

from hvd_rasa.cluster.control.remote_calls import Item, Result, map_on_free_cores
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.data_parallel.user_code import is_users
from hvd_rasa.frameworks.rasa import Stock, logs
from hvd_rasa.frameworks.rasa.graph.runner import leads_other_ranks
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.files import whole_file
from hvd_rasa.util.patching import Patch, attach, installed

T = TypeVar("T")
_MESSAGES, _STORIES = 256, 4  # In a batch.
_PLOTS = ("plot_confusion_matrix", "plot_paired_histogram")
_plots: dict[str, tuple[str, dict[str, object]]] = {}  # By file: a function, and its arguments.


def patches() -> list[Patch]:
    """A command that installs them must end with `draw_plots`."""
    return [
        Patch(MessageProcessor, "__init__", _time_loading),
        Patch(rasa.nlu.test, "get_eval_data", _test_messages),
        Patch(rasa.core.test, "_collect_story_predictions", _test_stories),
        *(Patch(rasa.utils.plotting, name, _plot_later) for name in _PLOTS),
    ]


def wait_for(coroutine: Coroutine[None, None, T]) -> T:
    with ThreadPoolExecutor(1) as thread:  # On rank 0 an event loop is already running.
        return thread.submit(asyncio.run, coroutine).result()


def _time_loading(stock: Stock, processor: MessageProcessor, *args: object, **kw: object) -> None:
    stopwatch.begin("loading the model")
    start = time.perf_counter()
    stock(processor, *args, **kw)
    attach(processor, "seconds_to_load", time.perf_counter() - start)
    stopwatch.begin("reading the tests")


def _has_users_components(processor: MessageProcessor) -> bool:
    """Those may expect one message at a time, or keep something from one to the next."""
    return any(is_users(x.uses) for x in processor.model_metadata.predict_schema.nodes.values())


async def _test_messages(stock: Stock, processor: MessageProcessor, data: TrainingData) -> object:
    texts = [example.get(TEXT) for example in data.nlu_examples]
    stopwatch.begin(f"testing {counted(len(texts), 'message')}")
    distinct = [] if _has_users_components(processor) else list(dict.fromkeys(texts))
    with stopwatch.phase("compute"):  # noqa: SIM117
        with _answering(processor, _in_batches(_parse, processor, distinct, _MESSAGES)):
            results = await stock(processor, data)
    stopwatch.begin("scoring the predictions")
    return results


def _parse(processor: MessageProcessor, texts: Sequence[str]) -> list[tuple[str, Message]]:
    messages = list(map(UserMessage, texts))
    target = processor.model_metadata.nlu_target
    blank = DialogueStateTracker.from_events("default", [])
    inputs = {PLACEHOLDER_MESSAGE: messages, PLACEHOLDER_TRACKER: blank}
    parsed = processor.graph_runner.run(inputs=inputs, targets=[target])[target]
    for message in parsed:  # No report reads these, and they are large.
        message.features = []
        message.data.pop(SPACY_DOCS[TEXT], None)
    return [(message.text, result) for message, result in zip(messages, parsed)]


@contextlib.contextmanager
def _answering(processor: MessageProcessor, parsed: list[tuple[str, Message]]) -> Iterator[None]:
    known = dict(parsed)

    def run(stock: Stock, inputs: dict[str, Any], targets: list[str]) -> object:
        if PLACEHOLDER_MESSAGE in inputs and (text := inputs[PLACEHOLDER_MESSAGE][0].text) in known:
            return {targets[0]: [known[text]]}
        return stock(inputs=inputs, targets=targets)

    with installed([Patch(processor.graph_runner, "run", run)]):
        yield


async def _test_stories(
    stock: Stock,
    trackers: list[DialogueStateTracker],
    agent: Agent,
    fail_on_prediction_errors: bool = False,
    use_e2e: bool = False,
) -> object:
    stopwatch.begin("testing the stories")
    patches = []
    if not (fail_on_prediction_errors or _has_users_components(agent.processor)):
        play = functools.partial(_play, use_e2e)
        found = _in_batches(play, agent.processor, trackers, _STORIES)
        played = dict(zip(map(id, trackers), found))

        async def known(_: Stock, tracker: DialogueStateTracker, *__: object) -> object:
            return played[id(tracker)]

        patches.append(Patch(rasa.core.test, "_predict_tracker_actions", known))
    with installed(patches):
        results = await stock(trackers, agent, fail_on_prediction_errors, use_e2e)
    stopwatch.begin("scoring the predictions")
    return results


def _play(
    use_e2e: bool, processor: MessageProcessor, trackers: Sequence[DialogueStateTracker]
) -> list[object]:
    """A turn may depend on what was predicted for the last, but a message does not."""
    said = (x.text for tracker in trackers for x in tracker.events if isinstance(x, UserUttered))
    texts = list(dict.fromkeys(filter(None, said))) if use_e2e else []
    agent = SimpleNamespace(processor=processor, domain=processor.domain)
    play = rasa.core.test._predict_tracker_actions
    with _answering(processor, _parse(processor, texts) if texts else []):
        return [wait_for(play(tracker, agent, False, use_e2e)) for tracker in trackers]


def _in_batches(
    function: Callable[[MessageProcessor, Sequence[Item]], list[Result]],
    processor: MessageProcessor,
    items: Sequence[Item],
    size: int,
) -> list[Result]:
    """Other ranks must first load the model, so they are asked once more than that is left."""
    batches = [items[at : at + size] for at in range(0, len(items), size)]
    results: list[Result] = []
    start = time.perf_counter()
    for done, batch in enumerate(batches):
        left = (time.perf_counter() - start) / max(done, 1) * (len(batches) - done)
        if leads_other_ranks() and _is_worth_help(processor, left):
            logger.info("other ranks load the model too, and take a share of the tests")
            path = processor.model_path
            path = path if path.is_file() else path / processor.model_filename
            helper = functools.partial(_helper, function, path, processor.model_metadata.model_id)
            rest = map_on_free_cores(functools.partial(function, processor), helper, batches[done:])
            return results + [result for some in rest for result in some]
        results += function(processor, batch)
    return results


def _is_worth_help(processor: MessageProcessor, seconds_left: float) -> bool:
    return seconds_left > 1.5 * processor.seconds_to_load


def _helper(function: Callable[..., T], path: Path, model_id: str) -> Callable[..., T] | None:
    """A rank whose node lacks the same model leaves the work to the others."""
    if path.is_file() and LocalModelStorage.metadata_from_archive(path).model_id == model_id:
        return functools.partial(function, Agent.load(path).processor)
    return None


def _plot_later(stock: Stock, *args: object, **kwargs: object) -> None:
    arguments = dict(inspect.signature(stock).bind(*args, **kwargs).arguments)
    if leads_other_ranks() and isinstance(file := arguments.get("output_file"), (str, Path)):
        _plots[str(file)] = stock.__name__, arguments
    else:
        stock(*args, **kwargs)


def draw_plots() -> None:
    """For rank 0. A confusion matrix can take longer than all the predictions."""
    if not _plots:
        return
    stopwatch.begin(f"drawing {counted(len(_plots), 'plot')}")
    files = sorted(_plots, key=lambda file: _PLOTS.index(_plots[file][0]))  # The slow ones first.
    helper = functools.partial(_draw_on_another_rank, logger.level)
    for file, image in zip(files, map_on_free_cores(_draw, helper, list(map(_plots.pop, files)))):
        if image:
            with whole_file(file) as output:
                output.write(image)


def _draw(plot: tuple[str, dict[str, object]]) -> bytes:
    (name, arguments), image = plot, io.BytesIO()
    getattr(rasa.utils.plotting, name)(**{**arguments, "output_file": image})
    return image.getvalue()


def _draw_on_another_rank(log_level: int) -> Callable[..., bytes]:
    logs.follow_level(log_level)
    return logs.silenced(False)(_draw)  # Rasa logs each matrix that it draws.
