"""Builds the user's config, tokenizer and model, as stock TensorFlowASR does."""

from __future__ import annotations

import contextlib
import copy
import os
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr import tokenizers
from tensorflow_asr.callbacks import deserialize
from tensorflow_asr.configs import Config
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.utils import env_util, keras_util

from hvd_rasa.compat.layers import building_by_real_calls, layers_of
from hvd_rasa.errors import HvdRasaError, whole_number
from hvd_rasa.frameworks.asr.flags import Flags
from hvd_rasa.kernels.arrays import checksum
from hvd_rasa.snapshots.store import digest
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch, installed

Callbacks = Sequence[keras.callbacks.Callback]
SEED = 42  # TensorFlowASR's own seed, for which it has no setting.
_TRIAL_SAMPLES = 10_000
# The adapter does the work of these methods, so it would silently skip a subclass's own.
_REPLACED = ("train_step", "train_step_ga", "_train_step", "_apply_gradients")


@dataclass(frozen=True)
class Project:
    flags: Flags
    config: Config
    model_config: dict[str, object]  # As it was before the model was built.
    tokenizer: tokenizers.Tokenizer
    model: BaseModel
    batch_size: int  # For each rank.
    ga_steps: int
    digests: dict[str, str]  # Of the config's sections that decide the model.
    freezes_more: bool  # Whether a frozen part has weights that stock would train.


def load_project(flags: Flags) -> Project:
    env_util.setup_seed(SEED)
    env_util.setup_mxp(flags.mxp)
    with config_errors(flags.config_path, "it cannot be read"):
        folders = {name: getattr(flags, name) for name in ("repodir", "datadir", "modeldir")}
        config = Config(flags.config_path, training=True, **folders, **flags.template_values)
    learning = config.learning_config
    # The digests come first, since building the model removes entries from the config.
    sections = {"decoder_config": vars(config.decoder_config), "model_config": config.model_config}
    may_change_on_resume = {"num_epochs": None, "batch_size": None, "callbacks": None}
    sections["learning_config"] = {**vars(learning), **may_change_on_resume}
    digests = {name: digest(section) for name, section in sections.items()}
    with config_errors(flags.config_path, "learning_config"):
        batch_size = whole_number("batch_size", flags.bs or learning.batch_size, 1)
        ga_steps = whole_number("ga_steps", flags.ga_steps or learning.ga_steps or 1, 1)
        whole_number("num_epochs", learning.num_epochs, 0)
    with config_errors(flags.config_path, "decoder_config"):
        tokenizer = tokenizers.get(config)
        tokenizer.make()
        if tokenizer.blank != 0:
            raise HvdRasaError(
                "blank_index must be 0, which is the blank of TensorFlowASR's losses."
            )
    model_config = copy.deepcopy(config.model_config)
    with config_errors(flags.config_path, "model_config"):
        model, freezes_more = _build(config.model_config, tokenizer, batch_size)
    for name in _REPLACED:
        if getattr(type(model), name) is not getattr(BaseModel, name):
            raise HvdRasaError(
                f"{type(model).__name__} has its own `{name}`, which cannot be divided among "
                "ranks. Put a custom loss in `tfasr_compute_loss`."
            )
    with config_errors(flags.config_path, "learning_config.optimizer_config"):
        optimizer = keras.optimizers.get(learning.optimizer_config)
        model.compile(optimizer=optimizer, jit_compile=False)
    sizes = batch_size, ga_steps
    return Project(flags, config, model_config, tokenizer, model, *sizes, digests, freezes_more)


def _build(
    config: dict[str, object], tokenizer: tokenizers.Tokenizer, batch_size: int
) -> tuple[BaseModel, bool]:
    """Keras 3 freezes only the layers that a frozen one holds by then, and none in `__init__`."""
    assignments = []

    def note(stock: Callable[..., None], layer: keras.Layer, name: str, value: object) -> None:
        if name == "trainable":
            assignments.append((layer, value))
        stock(layer, name, value)

    with installed([Patch(keras.Layer, "__setattr__", note)]):
        model = keras_util.model_from_config(config)
    model.tokenizer = tokenizer
    make(model, batch_size)
    in_stock = len(model.trainable_weights)
    # A subclass may have thawed a part of what is frozen, so its assignments come last.
    for layer, value in [(x, False) for x in layers_of(model) if not x.trainable] + assignments:
        keras.Layer.trainable.fset(layer, value)  # Assigning the same value would do nothing.
    if not model.trainable_weights:
        raise HvdRasaError("all of the model is frozen, so there is nothing to train.")
    return model, len(model.trainable_weights) != in_stock


def make(model: BaseModel, batch_size: int) -> None:
    build_quickly(type(model).make, model, batch_size=batch_size)


def build_quickly(stock: Callable[..., object], model: BaseModel, **options: object) -> object:
    with installed([Patch(keras, "Input", _trial_input), building_by_real_calls()]):
        return stock(model, **options)


def _trial_input(
    stock: object, shape: Sequence[int | None], batch_size: int, dtype: tf.DType
) -> tf.Tensor:
    """Real tensors build a model many times sooner than symbolic ones, and leave no graphs."""
    free = _TRIAL_SAMPLES if dtype.is_floating else 1
    return tf.ones([batch_size, *(length or free for length in shape)], dtype)


def load_callbacks(project: Project) -> Callbacks:
    with config_errors(project.flags.config_path, "learning_config.callbacks"):
        return deserialize(project.config.learning_config.callbacks or [])


def load_pretrained(project: Project) -> str:
    """Returns a digest of what was loaded. Layers of another shape keep their fresh weights."""
    path, model = project.config.learning_config.pretrained, project.model
    if not path:
        return ""
    path = os.path.expanduser(path)
    with config_errors(project.flags.config_path, "learning_config.pretrained"):
        if not tf.io.gfile.exists(path):
            raise HvdRasaError(f"{path} does not exist.")
        fresh = model.get_weights()
        legacy = not path.endswith((".weights.h5", ".keras"))
        optimizer, model.optimizer = model.optimizer, None  # Hidden, so its state is not loaded.
        model.load_weights(path, skip_mismatch=True, **{"by_name": True} if legacy else {})
        model.optimizer = optimizer
        pairs = zip(fresh, model.get_weights())
        changed = [new for old, new in pairs if not np.array_equal(old, new)]
        if not changed:
            raise HvdRasaError(f"no weight in {path} fits this model.")
    logger.info(f"{path} gave {len(changed)} of {len(fresh)} weights a new value")
    return digest(list(map(checksum, changed)))


@contextlib.contextmanager
def config_errors(path: str, section: str) -> Iterator[None]:
    """Turns any error into one that names the config file and its `section`."""
    try:
        yield
    except Exception as error:
        # Keras repeats the whole config before the cause.
        cause = str(error).rpartition("Exception encountered: ")[2]
        raise HvdRasaError(f"{path}: {section}: {cause}") from error
