"""HVD_RASA_VALIDATION_FILE: validates models on the user's own examples and stories.

Its messages follow the training data through each featurizer, which has learnt nothing from them.
A component makes its arrays of both together, so that they match, and they are parted before `fit`.
"""

from __future__ import annotations

import functools
import inspect
import os
from typing import Callable, Sequence, TypeVar

import numpy as np
import rasa.shared.data
import rasa.shared.utils.io
import rasa.utils.train_utils
from rasa.core.policies.ted_policy import TEDPolicy
from rasa.core.policies.unexpected_intent_policy import UnexpecTEDIntentPolicy
from rasa.engine.graph import GraphNode
from rasa.nlu.classifiers.diet_classifier import DIETClassifier
from rasa.nlu.utils.bilou_utils import apply_bilou_schema
from rasa.shared.core.domain import Domain
from rasa.shared.core.events import ActionExecuted, UserUttered
from rasa.shared.core.generator import TrackerWithCachedStates, TrainingDataGenerator
from rasa.shared.core.training_data.story_reader.yaml_story_reader import YAMLStoryReader
from rasa.shared.core.training_data.structures import StoryGraph
from rasa.shared.exceptions import RasaException
from rasa.shared.nlu.constants import TEXT
from rasa.shared.nlu.training_data.formats.rasa_yaml import RasaYAMLReader
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.utils.tensorflow.constants import BILOU_FLAG, FEATURIZERS, SEQUENCE
from rasa.utils.tensorflow.model_data import RasaModelData
from ruamel.yaml import YAMLError

from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.settings import TextFile
from hvd_rasa.util.patching import Patch, attach, installed

T = TypeVar("T")
_MESSAGES = "hvd_rasa_validation"  # An attribute of the training data.
_HELD_OUT = "hvd_rasa_held_out"  # An attribute of a model's data: how many examples at its end.


class ValidationData(TrainingData):
    """Lets a featurizer that caches its work keep this apart."""


def patches() -> list[Patch]:
    if not current_job().settings.validation_file:
        return []
    return [
        Patch(rasa.shared.data, "get_data_files", _without_the_file),
        Patch(GraphNode, "__call__", _featurise_too),
        Patch(DIETClassifier, "train", _with_messages),
        Patch(TEDPolicy, "_prepare_for_training", _with_stories),
        Patch(rasa.utils.train_utils, "create_data_generators", _part),
    ]


def _file() -> TextFile:
    file = current_job().settings.validation_file
    assert file
    return file


def _without_the_file(stock: Callable[..., list[str]], *args: object) -> list[str]:
    """Wraps `get_data_files`, since the file may lie, or be linked, among the training data."""
    own = os.path.expanduser(_file().path)
    return [x for x in stock(*args) if not (os.path.exists(own) and os.path.samefile(x, own))]


def _refusal(reason: str) -> HvdRasaError:
    return HvdRasaError(f"HVD_RASA_VALIDATION_FILE={_file().path}: {reason}")


def _read(section: str, read: Callable[[str], T]) -> T | None:
    try:
        content = rasa.shared.utils.io.read_yaml(_file().text)
        if not isinstance(content, dict) or not (content.get("nlu") or content.get("stories")):
            raise _refusal("it has neither `nlu` nor `stories`, in Rasa's YAML format.")
        return read(_file().text) if content.get(section) else None
    except (RasaException, YAMLError) as error:
        raise _refusal(str(error)) from None


def _read_messages(training: TrainingData) -> TrainingData:
    found = _read("nlu", RasaYAMLReader().reads) or TrainingData()
    data = ValidationData(found.training_examples, responses=training.responses)

    def labels(some: TrainingData) -> set[str]:
        intents = {f"intent {x.get_full_intent()}" for x in some.intent_examples}
        tags = {"entity": some.entities, "role": some.entity_roles, "group": some.entity_groups}
        return intents | {f"{kind} {name}" for kind, names in tags.items() for name in names}

    if unknown := sorted(labels(data) - labels(training)):
        raise _refusal(f"no training example has the {', '.join(unknown)}.")
    return data


def _featurise_too(stock: Callable[..., T], node: GraphNode, *inputs: object) -> T:
    """Wraps `GraphNode.__call__`."""
    if node._fn_name != "process_training_data" or node._node_name.startswith("e2e_"):
        return stock(node, *inputs)

    def both(
        process: Stock, component: object, training_data: TrainingData, **rest: object
    ) -> object:
        messages = vars(training_data).get(_MESSAGES) or _read_messages(training_data)
        processed = process(component, training_data, **rest)
        if messages.training_examples:
            messages = process(component, messages, **rest)
        attach(processed, _MESSAGES, messages)
        return processed

    with installed([Patch(node, "_fn", both)]):
        return stock(node, *inputs)


def _with_messages(
    stock: Callable[..., T], classifier: DIETClassifier, training_data: TrainingData
) -> T:
    """Wraps `DIETClassifier.train`."""
    config, messages = classifier.component_config, vars(training_data).get(_MESSAGES)
    if not messages:
        return stock(classifier, training_data)
    if config[BILOU_FLAG]:
        apply_bilou_schema(messages)

    def create(
        create_stock: Callable[..., RasaModelData],
        examples: list[Message],
        ids: dict[str, int],
        label_attribute: str | None,
    ) -> RasaModelData:
        usable = [
            each
            for each in messages.nlu_examples
            if (not label_attribute or each.get(label_attribute) in ids)
            and each.features_present(TEXT, config.get(FEATURIZERS))
        ]
        data = create_stock([*examples, *usable], ids, label_attribute)
        vars(data)[_HELD_OUT] = len(usable)
        return data

    with installed([Patch(classifier, "_create_model_data", create)]):
        return stock(classifier, training_data)


def _read_trackers(domain: Domain) -> list[TrackerWithCachedStates]:
    reader = YAMLStoryReader(domain, _file().path)
    steps = _read("stories", functools.partial(reader.read_from_string, skip_validation=False))
    for event in (event for step in steps or () for event in step.events):
        if isinstance(event, UserUttered) and event.intent_name not in domain.intents:
            raise _refusal(f"a story has {event.intent_name or event.text!r}, which is no intent.")
        if isinstance(event, ActionExecuted) and str(event) not in domain.action_names_or_texts:
            raise _refusal(f"a story has {str(event)!r}, which is no action of the domain.")
        if isinstance(event, UserUttered):  # A test story also has the text, which is not read.
            event.text, event.use_text_for_featurization = None, False
    generator = TrainingDataGenerator(StoryGraph(steps or []), domain, augmentation_factor=0)
    return [x for x in generator.generate_story_trackers() if steps]


def _with_stories(
    stock: Callable[..., tuple[RasaModelData, np.ndarray]],
    policy: TEDPolicy,
    trackers: object,
    domain: Domain,
    *args: object,
    **kwargs: object,
) -> tuple[RasaModelData, np.ndarray]:
    """Wraps `_prepare_for_training`. UnexpecTED would take its thresholds from the stories too."""
    own = [] if isinstance(policy, UnexpecTEDIntentPolicy) else _read_trackers(domain)
    counts = [0]

    def featurise(
        stock: Callable[..., Sequence[list[object]]], training: object, *args: object, **kw: object
    ) -> Sequence[object]:
        states, labels, tags = featurised = stock(training, *args, **kw)
        if not (own and states):
            return featurised
        more = stock(own, *args, **kw)
        counts.append(len(more[0]))
        return states + more[0], [*labels, *more[1]], tags + more[2]

    with installed([Patch(policy, "_featurize_for_training", featurise)]):
        data, labels = stock(policy, trackers, domain, *args, **kwargs)
    vars(data)[_HELD_OUT] = counts[-1]
    return data, labels


def _part(
    stock: Callable[..., tuple[T, T | None]], *args: object, **kwargs: object
) -> tuple[T, T | None]:
    """Wraps `create_data_generators`."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    data = given.pop("model_data")
    if not (count := vars(data).get(_HELD_OUT)):
        return stock(*args, **kwargs)
    training, validation = (
        RasaModelData(data.label_key, data.label_sub_key, data._data_for_ids(data.data, numbers))
        for numbers in np.split(np.arange(data.number_of_examples()), [-count])
    )
    given["eval_num_examples"] = 0
    # Balanced batches would repeat some examples, and a small last batch must count too.
    plainly = {"batch_strategy": SEQUENCE, "batch_sizes": given["batch_sizes"]}
    return stock(training, **given)[0], stock(validation, epochs=given["epochs"], **plainly)[0]
