"""Turns a call of `model.fit` into a `Fit`, or says why stock Rasa must train the model."""

from __future__ import annotations

import inspect
import math
import sys
from dataclasses import replace
from typing import Any, Container

import numpy as np
import tensorflow as tf
from rasa.nlu.classifiers.diet_classifier import DIET
from rasa.shared.nlu.training_data.message import Message
from rasa.utils.tensorflow.callback import RasaModelCheckpoint, RasaTrainingLogger
from rasa.utils.tensorflow.constants import MASKED_LM
from rasa.utils.tensorflow.data_generator import RasaBatchDataGenerator
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.batching.plan import Footprint, MicroBatcher, outlier_length
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat.layers import layers_of
from hvd_rasa.data_parallel.agreement.changes import has_batch_hook
from hvd_rasa.data_parallel.options import AdamSettings
from hvd_rasa.data_parallel.user_code import is_users
from hvd_rasa.frameworks.rasa.data.attributes import dialogues_of, messages_of
from hvd_rasa.frameworks.rasa.data.dataset import BatchSampler, Dataset, Examples
from hvd_rasa.frameworks.rasa.engines.weights import STOCK_MODELS
from hvd_rasa.frameworks.rasa.fit import probe
from hvd_rasa.frameworks.rasa.fit.callbacks import KeepBest
from hvd_rasa.frameworks.rasa.fit.estimates import describe_outliers, estimate
from hvd_rasa.frameworks.rasa.fit.task import (
    Call,
    EngineOptions,
    Fit,
    Recipe,
    Task,
    label_data_of,
    twin_of,
)
from hvd_rasa.kernels import compiler
from hvd_rasa.util.console import logger

# These read the weights after a validation, and change none while the model trains.
_HARMLESS = (RasaModelCheckpoint, KeepBest)
_FIT_ARGS = {"x", "epochs", "validation_data", "validation_freq", "callbacks", "verbose", "shuffle"}
# Starting a micro-batch costs as much as computing this many bytes. Filler makes `xla`'s all alike.
_OVERHEAD = {"native": 32 << 20, "graph": 256 << 20, "xla": math.inf}


class LeftToStock(Exception):
    """The model must be trained by stock Rasa's `fit`. The message says why."""


def read_fit(
    name: str, component: type, messages: list[Message], ranks: int, model: RasaModel, call: Call
) -> Fit:
    given = inspect.signature(tf.keras.Model.fit).bind(model, *call[0], **call[1]).arguments
    del given["self"]
    _check_call(model, given)
    settings, epochs = current_job().settings, given.get("epochs", 1)
    callbacks = [x for x in given.get("callbacks") or [] if type(x) is not RasaTrainingLogger]
    boards = [x for x in callbacks if type(x) is tf.keras.callbacks.TensorBoard]
    foreign = [x for x in callbacks if x not in boards and type(x) not in _HARMLESS]
    adam = None if foreign else _plain_adam(model.optimizer)
    options = choose_engine(name, model, not is_rasas_own(model, component), adam is not None)

    scale, labels = (
        ranks if settings.batch_size == "per-rank" else 1,
        Examples(label_data_of(model)),
    )
    datasets = [
        _dataset(model, each, labels, scale, options)
        for each in (given["x"], given.get("validation_data"))
        if each is not None
    ]
    estimates = estimate(model, datasets[0], labels, epochs, options.engine)
    batcher = _batcher(options, estimates.footprint, np.concatenate([x.lengths for x in datasets]))
    outliers = describe_outliers(name, datasets, batcher, messages)

    validation = datasets[1] if len(datasets) > 1 else None
    validated = _validation_epochs(given.get("validation_freq", 1), epochs) if validation else []
    task = Task(
        name=name,
        recipe=Recipe(model),
        options=options,
        training=datasets[0],
        validation=validation,
        labels=labels if type(model) in STOCK_MODELS else None,
        estimates=estimates,
        batcher=batcher,
        epochs=epochs,
        validation_epochs=validated,
        adam=adam,
        rate_scale=math.sqrt(scale),
        shown_epochs=sorted({*validated, *_pictured_epochs(boards, epochs)}) if callbacks else [],
        logs_each_step=any(map(_hears_of_batches, boards)) or has_batch_hook(foreign),
    )
    if options.is_own_model and (reason := probe.obstacle(task, model)):
        raise LeftToStock(reason)
    if options.engine == "native" and compiler.are_compiled():
        compiler.load_all()  # That is no part of setting up this model.
    return Fit(task, component, model, callbacks, outliers)


def is_rasas_own(model: RasaModel, component: type) -> bool:
    """Whether `models/` has this very model: nothing of it is subclassed, patched or replaced."""
    if type(model) not in STOCK_MODELS:
        return False
    parts = [model, *layers_of(model)]
    kinds = {
        kind for part in parts for kind in type(part).__mro__ if kind.__module__.startswith("rasa.")
    }
    modules = {sys.modules[kind.__module__] for kind in kinds}
    members = [
        getattr(x, "__func__", x) for owner in (*kinds, *modules) for x in vars(owner).values()
    ]
    members += [x for part in parts for name, x in vars(part).items() if hasattr(type(part), name)]
    if any(is_users(x) for x in (*map(type, parts), *filter(inspect.isfunction, members))):
        return False
    return not is_users(component) or _outline(model) == _outline(twin_of(model))


def _outline(model: RasaModel) -> list[str]:
    """What `engines/weights.py` takes for granted of each layer."""
    names = (
        "activation",
        "units",
        "use_bias",
        "noise_shape",
        "kernel_constraint",
        "bias_constraint",
    )
    penalties = ("kernel_regularizer", "bias_regularizer", "activity_regularizer")
    return sorted(
        repr(
            [
                type(layer),
                *(getattr(layer, x, None) for x in names),
                *(type(getattr(layer, x, None)) for x in penalties),
            ]
        )
        for layer in layers_of(model)
        if not isinstance(layer, tf.keras.metrics.Metric)
    )


def choose_engine(
    name: str, model: RasaModel, is_own_model: bool, has_plain_adam: bool
) -> EngineOptions:
    job = current_job()
    wanted, bfloat16 = job.settings.engine, job.settings.precision == "bfloat16"
    on_gpu = all(device.gpu is not None for device in job.devices)
    on_gpu = on_gpu and model.config.get("use_gpu", True) and wanted != "native"
    engine = wanted if wanted != "auto" else "xla" if on_gpu else "native"
    reasons = {
        "it has a Keras model of its own": is_own_model,
        "it has its own optimizer or callbacks": engine == "native" and not has_plain_adam,
        "of HVD_RASA_PRECISION=bfloat16": engine == "native" and bfloat16,
    }
    if engine != "graph" and (reason := next(filter(reasons.get, reasons), None)):
        since = "because" if reason.startswith("of") else "since"
        line = (
            f"{name} trains with the graph engine, which is slower than {engine}, {since} {reason}."
        )
        logger.info(line)
        stopwatch.slow_paths.append(line)
        engine = "graph"
    return EngineOptions(engine, on_gpu, bfloat16, is_own_model)


def _dataset(
    model: RasaModel,
    generator: RasaBatchDataGenerator,
    labels: Examples,
    scale: int,
    options: EngineOptions,
) -> Dataset:
    is_diet, inputs = isinstance(model, DIET), None
    examples = Examples(
        generator.model_data, current_job().settings.max_tokens if is_diet else None
    )
    if not options.is_own_model:
        inputs = (
            messages_of(examples, labels, model.config[MASKED_LM])
            if is_diet
            else dialogues_of(examples, labels, model.max_history_featurizer_is_used)
        )
    return Dataset(examples, BatchSampler(generator, model.random_seed, scale), inputs)


def _batcher(options: EngineOptions, footprint: Footprint, lengths: np.ndarray) -> MicroBatcher:
    """`lengths` are those of all examples."""
    job, engine = current_job(), options.engine
    budget = job.memory_budget if options.on_gpu else job.host_memory_budget
    if engine == "xla":  # One shape holds both the most examples and the most tokens of any.
        budget //= 2
    alone_above = outlier_length(lengths, footprint, budget)
    if engine == "xla":  # Every example is padded to the longest that shares a micro-batch.
        padding = replace(footprint, per_token=0).of(np.array([alone_above]))
        footprint = Footprint(padding, footprint.per_token)
    return MicroBatcher(footprint, budget, _OVERHEAD[engine], alone_above)


def _check_call(model: RasaModel, given: dict[str, Any]) -> None:
    for method in ("train_step", "test_step"):
        if getattr(type(model), method) is not getattr(RasaModel, method):
            raise LeftToStock(f"{type(model).__name__} has its own {method}")
    if unknown := sorted(set(given) - _FIT_ARGS):
        raise LeftToStock(f"it passes {unknown[0]} to fit")
    for generator in (given["x"], given.get("validation_data")):
        if generator is not None and type(generator) is not RasaBatchDataGenerator:
            raise LeftToStock(f"its batches come from {type(generator).__name__}")


def _validation_epochs(frequency: int | Container[int], epochs: int) -> list[int]:
    if isinstance(frequency, int):
        return [epoch for epoch in range(epochs) if (epoch + 1) % frequency == 0]
    return [epoch for epoch in range(epochs) if epoch + 1 in frequency]


def _pictured_epochs(boards: list[tf.keras.callbacks.TensorBoard], epochs: int) -> list[int]:
    periods = [x for board in boards for x in (board.histogram_freq, board.embeddings_freq) if x]
    if any(board.write_steps_per_second for board in boards):  # That reads the optimizer's count.
        periods.append(1)
    return [epoch for period in periods for epoch in range(0, epochs, period)]


def _hears_of_batches(board: tf.keras.callbacks.TensorBoard) -> bool:
    return board.update_freq != "epoch" or board._implements_train_batch_hooks()


def _plain_adam(optimizer: tf.keras.optimizers.Optimizer) -> AdamSettings | None:
    if type(optimizer) is not tf.keras.optimizers.Adam:
        return None
    config = optimizer.get_config()
    extras = ("amsgrad", "weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "use_ema")
    if any(config[extra] for extra in extras) or isinstance(config["learning_rate"], dict):
        return None
    settings = (float(config[x]) for x in ("learning_rate", "beta_1", "beta_2", "epsilon"))
    return AdamSettings._make([*settings, int(optimizer.iterations)])
