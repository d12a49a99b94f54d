"""Loads Rasa's own models without tracing a training step, for `--finetune` and for each fold.

Stock makes a model's variables by fitting it to one example.
"""

from __future__ import annotations

from typing import Callable, TypeVar

import tensorflow as tf
from rasa.utils.tensorflow.data_generator import RasaBatchDataGenerator
from rasa.utils.tensorflow.models import RasaModel, TransformerRasaModel

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.engines.weights import STOCK_MODELS, Weights
from hvd_rasa.frameworks.rasa.fit.request import is_rasas_own
from hvd_rasa.frameworks.rasa.graph.nodes import with_stock_fit
from hvd_rasa.keras_compat import generator_adapter_class
from hvd_rasa.util.patching import Patch, installed, replaced

T = TypeVar("T")


def patches() -> list[Patch]:
    return [
        Patch(RasaModel, "load", _load),
        Patch(TransformerRasaModel, "_compile_and_fit", _fit_wider_layers),
        Patch(generator_adapter_class(), "get_dataset", _without_tuning),
    ]


def _load(stock: Callable[..., T], kind: type, *args: object, **kwargs: object) -> T:
    with installed([Patch(kind, "fit", _make_variables)]):
        return with_stock_fit(stock, kind, *args, **kwargs)


def _make_variables(
    stock: Stock, model: RasaModel, example: RasaBatchDataGenerator, **options: object
) -> None:
    """The saved values then replace them all, so the update is left out."""
    if not is_rasas_own(model, type(model)):
        stock(model, example, **options)
        return
    Weights(model).read()
    model.optimizer.build(model.trainable_variables)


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
