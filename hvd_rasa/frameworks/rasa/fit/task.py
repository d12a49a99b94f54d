"""A `Task` is what any rank needs to train one model. A `Fit` adds what stays with its owner."""

from __future__ import annotations

import pickle
import weakref
from dataclasses import dataclass, field
from typing import Callable, Dict, NamedTuple, Sequence, Tuple, Union

import cloudpickle
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.batching.plan import MicroBatcher
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import layers_of
from hvd_rasa.data_parallel.options import AdamSettings
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.data.dataset import Dataset, Examples
from hvd_rasa.frameworks.rasa.fit.estimates import Estimates
from hvd_rasa.loop.progress import JobPart
from hvd_rasa.snapshots.store import Snapshot

Call = Tuple[Tuple[object, ...], Dict[str, object]]  # Positional and keyword arguments.
Callbacks = Sequence[keras.callbacks.Callback]
_arguments: weakref.WeakKeyDictionary[RasaModel, Call] = weakref.WeakKeyDictionary()


def remember_arguments(stock: Stock, kind: type, *args: object, **kwargs: object) -> RasaModel:
    """Wraps `RasaModel.__new__`, so that another rank can make the same model."""
    model = stock(kind, *args, **kwargs)
    _arguments[model] = args, kwargs
    return model


def twin_of(model: RasaModel) -> RasaModel:
    """The model as it was made, before its component could change it."""
    args, kwargs = _arguments[model]
    return type(model)(*args, **kwargs)


def label_data_of(model: RasaModel) -> RasaModelData:
    args, kwargs = _arguments[model]
    return next(x for x in (*args, *kwargs.values()) if isinstance(x, RasaModelData))


class Recipe:
    """Makes the same model on another rank. The weights are sent separately."""

    def __init__(self, model: RasaModel) -> None:
        self._optimizer = cloudpickle.dumps((type(model.optimizer), model.optimizer.get_config()))
        self._call = cloudpickle.dumps((type(model), *_arguments[model]))
        self.seed = model.random_seed
        self._logged = list(model.metrics_to_log)
        self._trainable = [layer.trainable for layer in layers_of(model)]
        # Fine-tuning on a larger vocabulary changes the signature after the model is made.
        self._signature = pickle.dumps(model.data_signature)

    def make(self) -> RasaModel:
        kind, args, kwargs = pickle.loads(self._call)
        model = kind(*args, **kwargs)
        model.random_seed, model.metrics_to_log = self.seed, self._logged
        model.data_signature = pickle.loads(self._signature)
        for layer, trainable in zip(layers_of(model), self._trainable):
            layer.trainable = trainable
        model.compile(optimizer=(optimizer := self.optimizer()))
        model.optimizer = optimizer  # A subclass's `compile` may have put another in its place.
        return model

    def optimizer(self) -> keras.optimizers.Optimizer:
        kind, config = pickle.loads(self._optimizer)
        return kind.from_config(dict(config))


class EngineOptions(NamedTuple):
    engine: str
    on_gpu: bool
    bfloat16: bool
    is_own_model: bool  # If so, its own `batch_loss` is traced.


@dataclass(frozen=True)
class Task:
    name: str
    recipe: Recipe
    options: EngineOptions
    training: Dataset
    validation: Dataset | None
    labels: Examples | None  # Those of one of Rasa's own models.
    estimates: Estimates
    batcher: MicroBatcher
    epochs: int
    validation_epochs: Sequence[int]
    adam: (
        AdamSettings | None
    )  # None for a user's own optimizer, or for callbacks that may steer it.
    rate_scale: float
    shown_epochs: Sequence[int]  # After these epochs, callbacks read the model's weights.
    logs_each_step: bool
    saves: bool = False  # Whether snapshots are written.
    resume: Snapshot | None = None
    share: JobPart = JobPart()


@dataclass(frozen=True)
class Fit:
    """A call of `model.fit`, on the rank that made it."""

    task: Task
    component: type
    model: RasaModel
    callbacks: Callbacks
    outliers: list[str]
    # Lets the component go on and save the model, once that is trained.
    proceed: Callable[[], object] = lambda: None
    # A digest of each file and variable that a user's component has read.
    reads: dict[str, str] = field(default_factory=dict)

    @property
    def movable(self) -> bool:
        """Whether another rank can train it alone, from nothing but the task."""
        return not (self.callbacks or self.model.trainable_variables or self.task.adam is None)


@dataclass(frozen=True)
class Chore:
    """Long work that is no neural model's. Its owner does it while other ranks train."""

    name: str
    seconds: float  # A rough estimate.
    run: Callable[[], object]


Work = Union[Fit, Chore]
