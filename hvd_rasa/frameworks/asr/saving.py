"""`tensorflow_asr save`: a model's config and weights in one `.keras` file.

Stock's models have no `get_config`, and Keras cannot build one from its input shapes: it would
return it without its weights. The file therefore names a class of ours, which calls `make`.
"""

from __future__ import annotations

import copy
import json
import os
import tempfile
import zipfile
from typing import TypedDict

import keras
from tensorflow_asr.configs import Config
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.utils import file_util, keras_util

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.flags import SaveFlags
from hvd_rasa.frameworks.asr.project import config_errors, make
from hvd_rasa.util.console import logger
from hvd_rasa.util.files import whole_file

_VERSION = 1
_NAME = "hvd_rasa>load_speech_model"  # Without us, Keras's error shows this name.
_Config = dict[str, object]


class _Described(TypedDict):
    version: int
    model: _Config
    batch_size: int


class _Recipe:
    @classmethod
    def from_config(cls, config: _Described) -> BaseModel:
        if config["version"] != _VERSION:
            raise HvdRasaError("The model was saved by a later hvd-rasa. Upgrade to load it.")
        model = keras_util.model_from_config(copy.deepcopy(config["model"]))
        make(model, config["batch_size"])
        return model


def load_speech_model(path: str | os.PathLike[str]) -> BaseModel:
    """Returns the TensorFlowASR model that `tensorflow_asr save` wrote, with its weights."""
    return keras.saving.load_model(path, custom_objects={_NAME: _Recipe}, compile=False)


def save(flags: SaveFlags) -> None:
    with config_errors(flags.config_path, "it cannot be read"):
        values = {"repodir": flags.repodir, **flags.template_values}
        model_config = Config(flags.config_path, training=False, **values).model_config
    with config_errors(flags.config_path, "model_config"):
        model = _Recipe.from_config(_described(model_config, flags.bs))
    if flags.h5:
        with config_errors(flags.h5, "it cannot be loaded"):
            model.load_weights(flags.h5)
    write_model(flags.output, model, model_config, flags.bs)
    logger.info(f"wrote {flags.output}" + ("" if flags.h5 else ", untrained, as there is no --h5"))


def write_model(path: str, model: BaseModel, source: _Config, batch_size: int = 2) -> None:
    """`source` is the config's `model_config`."""
    config = {
        "class_name": _NAME,
        "registered_name": _NAME,
        "config": _described(source, batch_size),
    }
    place = file_util.save_file(file_util.preprocess_paths(path))
    with tempfile.NamedTemporaryFile(suffix=".weights.h5") as weights, place as local:
        BaseModel.save_weights(model, weights.name)
        with whole_file(local) as file, zipfile.ZipFile(file, "w") as archive:
            archive.write(weights.name, "model.weights.h5")
            archive.writestr("config.json", json.dumps(config))
            archive.writestr("metadata.json", json.dumps({"keras_version": keras.__version__}))


def _described(source: _Config, batch_size: int) -> _Described:
    return _Described(version=_VERSION, model=source, batch_size=batch_size)
