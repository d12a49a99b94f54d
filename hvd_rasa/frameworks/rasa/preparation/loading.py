"""Loads Rasa's own models without tracing, and has the kernels predict with them.

Stock makes a model's variables by fitting it to one example, and then traces a prediction.
"""

from __future__ import annotations

import inspect
from typing import Callable, TypeVar

import tensorflow as tf
from rasa.core.policies.ted_policy import TEDPolicy
from rasa.core.policies.unexpected_intent_policy import IntentTED
from rasa.nlu.classifiers.diet_classifier import DIETClassifier
from rasa.nlu.selectors.response_selector import ResponseSelector
from rasa.shared.nlu.constants import TEXT
from rasa.shared.nlu.training_data.message import Message
from rasa.utils.tensorflow.constants import FEATURIZERS
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.models import RasaModel, TransformerRasaModel

from hvd_rasa.compat.fitting import generator_adapter_class
from hvd_rasa.data_parallel.user_code import is_users
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.engines import trains_with_kernels
from hvd_rasa.frameworks.rasa.engines.weights import STOCK_MODELS, Weights
from hvd_rasa.frameworks.rasa.fit.request import is_rasas_own
from hvd_rasa.frameworks.rasa.fit.task import remember_arguments
from hvd_rasa.frameworks.rasa.graph import archive
from hvd_rasa.frameworks.rasa.graph.nodes import with_stock_fit
from hvd_rasa.kernels import compiler
from hvd_rasa.util.patching import Patch, attach, installed, replaced

T = TypeVar("T")


def patches() -> list[Patch]:
    return [
        *archive.patches(),
        Patch(RasaModel, "__new__", remember_arguments),
        Patch(RasaModel, "load", _load),
        *(Patch(kind, "load", _load_component) for kind in (DIETClassifier, TEDPolicy)),
        *(Patch(kind, "process", _process_together) for kind in (DIETClassifier, ResponseSelector)),
        Patch(IntentTED, "run_bulk_inference", _predict_training_data),
        Patch(TransformerRasaModel, "_compile_and_fit", _fit_wider_layers),
        Patch(generator_adapter_class(), "get_dataset", _without_tuning),
    ]


def _load(stock: Callable[..., T], kind: type, *args: object, **kwargs: object) -> T:
    is_tuned = inspect.signature(stock).bind(kind, *args, **kwargs).arguments.get("finetune_mode")

    def make_variables(fit: Stock, model: RasaModel, *example: object, **options: object) -> None:
        """The saved values then replace them all, so the update is left out."""
        if not is_rasas_own(model, kind):
            fit(model, *example, **options)
            return
        Weights(model).read()
        if is_tuned:
            model.optimizer.build(model.trainable_variables)

    def restore(load_weights: Stock, *arguments: object) -> None:
        status = load_weights(*arguments)
        if not is_tuned:  # Adam's moments are two thirds of the file, and are not read.
            status.expect_partial()

    with installed([Patch(kind, "fit", make_variables), Patch(kind, "load_weights", restore)]):
        return with_stock_fit(stock, kind, *args, **kwargs)


def _load_component(stock: Stock, kind: type, *args: object, **kwargs: object) -> object:
    """A subclass may read the diagnostic data. And tracing takes less long than compiling."""
    context = inspect.signature(stock).bind(kind, *args, **kwargs).arguments["execution_context"]
    if is_users(kind) or context.should_add_diagnostic_data or not compiler.are_compiled():
        return stock(kind, *args, **kwargs)
    # Stock predicts once as it loads, where it would take an error for a model that is not there.
    calls: list[tuple[RasaModel, RasaModelData]] = []
    with installed([Patch(RasaModel, "run_inference", lambda _, *call: calls.append(call))]):
        component = stock(kind, *args, **kwargs)
    for model, example in calls:
        if is_rasas_own(model, kind):
            attach(model, "run_inference", _by_kernels(model))
        model.run_inference(example)
    return component


def _by_kernels(model: RasaModel) -> Stock:
    from hvd_rasa.frameworks.rasa.engines.prediction import Predictor  # This loads the kernels.

    return Predictor(model).run_inference


def _process_together(stock: Stock, component: DIETClassifier, messages: list[Message]) -> object:
    if len(messages) < 2 or not component.model or "run_inference" not in vars(component.model):
        return stock(component, messages)
    featurizers = component.component_config.get(FEATURIZERS)
    known = [message for message in messages if message.features_present(TEXT, featurizers)]
    outputs = {}
    if known:
        whole = component.model.run_inference(component._create_model_data(known, training=False))
        for row, message in enumerate(known):
            outputs[id(message)] = {name: x[row : row + 1] for name, x in whole.items()}
    with replaced(component, "_predict", lambda message: outputs.get(id(message))):
        return stock(component, messages)


def _predict_training_data(stock: Stock, model: IntentTED, data: RasaModelData) -> object:
    """UnexpecTED does that once it is trained, to set its thresholds."""
    if not (trains_with_kernels() and is_rasas_own(model, type(model))):
        return stock(model, data)
    with replaced(model, "run_inference", _by_kernels(model)):
        return {"similarities": stock(model, data)["similarities"]}


def _fit_wider_layers(stock: Callable[..., None], model: RasaModel, example: object) -> None:
    """After a vocabulary has grown, stock keeps its update. One step is quicker run than traced."""

    def eagerly(fit: Callable[..., object], *args: object, **kwargs: object) -> None:
        with replaced(model, "_run_eagerly", True), replaced(model, "train_function", None):
            fit(*args, **kwargs)

    with installed([Patch(model, "fit", eagerly)] * (type(model) in STOCK_MODELS)):
        with_stock_fit(stock, model, example)


def _without_tuning(stock: Callable[..., tf.data.Dataset], adapter: object) -> tf.data.Dataset:
    """Keeps the iterator of Keras's `fit` from holding up the process when it is freed.

    One that tunes itself has a thread, whose sleeps double up to a minute. On a busy node that can
    miss the call to stop, and the garbage collector, or the exit, then waits for it to wake. Keras
    prefetches a fixed number of batches, so there is nothing to tune.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return stock(adapter).with_options(options)
