"""Reads the project sooner, and safely beside another job. `rasa train` reads it many times."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import marshal
import os
import pickle
import threading
from types import SimpleNamespace
from typing import Callable, TypeVar

import rasa.cli.utils
import rasa.shared.utils.common
import rasa.shared.utils.io
import rasa.shared.utils.validation
from pykwalify.core import Core
from pykwalify.rule import Rule
from rasa.engine.recipes.default_recipe import DefaultV1Recipe
from rasa.shared.core.training_data.story_reader.yaml_story_reader import YAMLStoryReader
from rasa.shared.exceptions import YamlException
from rasa.shared.nlu.constants import ACTION_NAME, ACTION_TEXT, INTENT, TEXT
from rasa.shared.nlu.training_data import training_data
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.util.patching import Patch, installed, replaced

T = TypeVar("T")


def patches() -> list[Patch]:
    """For one training. A file may name variables, which may have other values in the next."""
    return [
        *_config_patches(),
        *_yaml_patches(),
        Patch(YAMLStoryReader, "read_from_parsed_yaml", _with_known_events),
        Patch(TrainingData, "sanitize_examples", _sanitise),
        Patch(TrainingData, "merge", _merge),
    ]


def _config_patches() -> list[Patch]:
    """Rasa adds an id and its default components to the config file, in several steps. Another job
    that read or wrote in between would find it empty, or leave it with a key twice."""
    outermost = threading.Lock()

    def in_turn(stock: Callable[..., T], *args: object, **kwargs: object) -> T:
        with contextlib.ExitStack() as stack:
            if outermost.acquire(blocking=False):
                stack.callback(outermost.release)
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    stack.callback(os.close, project := os.open(".", os.O_RDONLY))
                    fcntl.flock(project, fcntl.LOCK_EX)
            return stock(*args, **kwargs)

    return [
        Patch(rasa.shared.utils.io, "read_config_file", in_turn),
        Patch(rasa.shared.utils.io, "read_model_configuration", in_turn),
        Patch(rasa.cli.utils, "validate_assistant_id_in_config", in_turn),
        Patch(DefaultV1Recipe, "_dump_config", in_turn),
    ]


def _yaml_patches() -> list[Patch]:
    """Each text is parsed and validated once."""
    parsed = functools.lru_cache(maxsize=None)(lambda stock, text: pickle.dumps(stock(text)))

    def read(stock: Callable[..., object], content: str, reader_type: object = "safe") -> object:
        if reader_type != "safe":
            return stock(content, reader_type)
        return pickle.loads(parsed(stock, content))  # A copy, since callers change it.

    validate = functools.lru_cache(maxsize=None)(_validate)
    io = rasa.shared.utils.io
    return [
        Patch(io, "read_yaml", read),
        Patch(rasa.shared.utils.validation, "validate_yaml_schema", validate),
    ]


def _validate(stock: Callable[..., object], content: str, *args: str, **kwargs: str) -> None:
    """Stock parses it again in pure Python, only to know the line numbers for an error."""
    if "\t" not in content:  # That parser refuses some tabs, which libyaml accepts.
        by_libyaml = Patch(
            rasa.shared.utils.io, "read_yaml", lambda read, text, *_, **__: read(text)
        )
        with contextlib.suppress(YamlException), installed([by_libyaml, *_each_step_once()]):
            stock(content, *args, **kwargs)
            return
    stock(content, *args, **kwargs)


def _each_step_once() -> list[Patch]:
    """Stories repeat the same steps, and pykwalify tries each against every kind of step."""
    passed: set[tuple[int, str]] = set()

    def validate(
        stock: Stock, core: Core, items: object, rule: Rule, *args: object, **kw: object
    ) -> None:
        if not isinstance(items, list) or len(rule.sequence) == 1 or rule.func or rule.range:
            stock(core, items, rule, *args, **kw)
            return
        new = {key: item for item in items if (key := (id(rule), repr(item))) not in passed}
        errors = len(core.errors)
        stock(core, list(new.values()), rule, *args, **kw)
        if len(core.errors) == errors:
            passed.update(new)

    return [Patch(Core, "_validate_sequence", validate)]


def _with_known_events(stock: Callable[..., T], *args: object, **kwargs: object) -> T:
    """For each step of each story, stock lists all classes of event anew."""
    common = rasa.shared.utils.common
    with replaced(common, "all_subclasses", functools.lru_cache(None)(common.all_subclasses)):
        return stock(*args, **kwargs)


def _sanitise(stock: Callable[..., T], examples: list[Message]) -> T:
    """Rasa drops repeated messages whenever it merges or filters them, and for that hashes all that
    each holds. With this hash it need compare only those that have the same text and labels."""

    def by_text(_: object, message: Message) -> int:
        get = message.data.get
        return hash(f"{get(TEXT)} {get(INTENT)} {get(ACTION_NAME)} {get(ACTION_TEXT)}")

    with installed([Patch(Message, "__hash__", by_text)]):
        return stock(examples)


def _plain_content(message: Message) -> bytes | None:
    """None unless it holds only Python's own types, as it does until it is tokenised."""
    if type(message) is not Message or message.features:
        return None
    try:
        return marshal.dumps(message.data, 2)  # Later versions depend on reference counts.
    except ValueError:
        return None


def _merge(stock: Callable[..., TrainingData], *parts: TrainingData | None) -> TrainingData:
    with replaced(training_data, "copy", SimpleNamespace(**{**vars(copy), "deepcopy": _copy})):
        return stock(*parts)


def _copy(value: object) -> object:
    return list(map(_copy_one, value)) if type(value) is list else copy.deepcopy(value)


def _copy_one(item: object) -> object:
    if not (isinstance(item, Message) and (content := _plain_content(item))):
        return copy.deepcopy(item)
    return Message(marshal.loads(content), set(item.output_properties), item.time)
