"""Everything of Rasa's that is replaced for a whole command."""

from __future__ import annotations

import rasa.core.train
import rasa.model_training
import rasa.nlu.test
import rasa.shared.utils.common
import rasa.shared.utils.io
from rasa.core.processor import MessageProcessor
from rasa.engine.recipes import default_recipe
from rasa.engine.training.graph_trainer import GraphTrainer
from rasa.nlu.classifiers.sklearn_intent_classifier import SklearnIntentClassifier
from rasa.nlu.featurizers.dense_featurizer.lm_featurizer import LanguageModelFeaturizer
from rasa.shared.nlu.training_data import loading as nlu_files
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.models import RasaModel
from tqdm import tqdm

from hvd_rasa.compat import keras
from hvd_rasa.frameworks.rasa import Stock, logs
from hvd_rasa.frameworks.rasa.cache import reads
from hvd_rasa.frameworks.rasa.cache.entries import SharedCache
from hvd_rasa.frameworks.rasa.commands import evaluation, separate_runs
from hvd_rasa.frameworks.rasa.fit import callbacks, estimates, snapshot_service
from hvd_rasa.frameworks.rasa.graph import nodes, runner
from hvd_rasa.frameworks.rasa.preparation import (
    crashes,
    features,
    fine_tuning,
    language_models,
    loading,
    ordering,
    project_copies,
    reading,
    stories,
    validation_file,
)
from hvd_rasa.util.patching import Patch, installed


def training_patches() -> list[Patch]:
    return [
        Patch(rasa.model_training, "LocalTrainingCache", lambda _: SharedCache()),
        Patch(rasa.shared.utils.common, "class_from_module_path", reads.note_imports),
        Patch(default_recipe, "class_from_module_path", reads.note_imports),
        Patch(GraphTrainer, "train", runner.train_graph),
        Patch(GraphTrainer, "fingerprint", runner.look_up_graph),
        Patch(RasaModel, "fit", nodes.fit),
        Patch(SklearnIntentClassifier, "_create_classifier", nodes.pause_before_svm),
        Patch(LanguageModelFeaturizer, "process_training_data", language_models.featurise),
        Patch(rasa.shared.utils.io, "read_model_configuration", snapshot_service.note_config),
        Patch(RasaModelData, "split", snapshot_service.split_alike),
        Patch(keras.callbacks.TensorBoard, "_log_weights", callbacks.log_weights),
        Patch(nlu_files, "_load", estimates.remember_file),
        *_shared_patches(),
        *fine_tuning.patches(),
        *ordering.patches(),
        *project_copies.patches(),
        *crashes.patches(),
        *separate_runs.patches(),
        *stories.patches(),
        *validation_file.patches(),
        *reading.patches(),
    ]


def testing_patches(trains: bool) -> list[Patch]:
    """Cross-validation and a comparison of configs both train."""
    earlier = training_patches() if trains else [*_shared_patches(), *reading.patches()]
    return [*earlier, *evaluation.patches()]


def serving_patches() -> list[Patch]:
    """A server has threads, and gets new texts without end. So it is patched only for a load."""
    return [*loading.patches(), Patch(MessageProcessor, "_load_model", _reading_sooner)]


def _shared_patches() -> list[Patch]:
    return [
        Patch(tqdm, "__init__", logs.bar_as_lines),
        Patch(tqdm, "set_postfix", logs.postfix_without_redraw),
        *features.patches(),
        *loading.patches(),
    ]


def _reading_sooner(stock: Stock, *args: object, **kwargs: object) -> object:
    with installed(reading.patches()):
        return stock(*args, **kwargs)
