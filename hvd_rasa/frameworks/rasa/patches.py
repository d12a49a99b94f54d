"""Everything of Rasa's that is replaced for a whole training command.

Layers and losses are replaced only while a step is traced: see `step/program.py`.
"""

from __future__ import annotations

import rasa.core.train
import rasa.model_training
import rasa.nlu.test
import rasa.shared.utils.common
import rasa.shared.utils.io
from rasa.engine.recipes import default_recipe
from rasa.engine.training.graph_trainer import GraphTrainer
from rasa.nlu.classifiers.sklearn_intent_classifier import SklearnIntentClassifier
from rasa.nlu.featurizers.dense_featurizer.lm_featurizer import LanguageModelFeaturizer
from rasa.shared.nlu.training_data import loading as nlu_files
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.models import RasaModel
from tqdm import tqdm

from hvd_rasa.frameworks.rasa import logs, separate_runs, snapshot_service
from hvd_rasa.frameworks.rasa.cache import reads
from hvd_rasa.frameworks.rasa.cache.entries import SharedCache
from hvd_rasa.frameworks.rasa.fit import outliers, task
from hvd_rasa.frameworks.rasa.graph import nodes, runner
from hvd_rasa.frameworks.rasa.preparation import (
    features,
    fine_tuning,
    language_models,
    loading,
    lookup_tables,
    ordering,
    project_copies,
    reading,
    refusals,
    repairs,
    stories,
    validation_file,
)
from hvd_rasa.util.patching import Patch


def training_patches() -> list[Patch]:
    return [
        Patch(rasa.model_training, "LocalTrainingCache", lambda _: SharedCache()),
        Patch(rasa.shared.utils.common, "class_from_module_path", reads.note_imports),
        Patch(default_recipe, "class_from_module_path", reads.note_imports),
        Patch(GraphTrainer, "train", runner.train_graph),
        Patch(GraphTrainer, "fingerprint", runner.look_up_graph),
        Patch(RasaModel, "__new__", task.remember_arguments),
        Patch(RasaModel, "fit", nodes.fit),
        Patch(SklearnIntentClassifier, "_create_classifier", nodes.pause_before_svm),
        Patch(LanguageModelFeaturizer, "process_training_data", language_models.featurise),
        Patch(rasa.shared.utils.io, "read_model_configuration", snapshot_service.note_config),
        Patch(RasaModelData, "split", snapshot_service.split_alike),
        Patch(nlu_files, "_load", outliers.remember_file),
        Patch(tqdm, "__init__", logs.bar_as_lines),
        Patch(tqdm, "set_postfix", logs.postfix_without_redraw),
        *features.patches(),
        *fine_tuning.patches(),
        *loading.patches(),
        *lookup_tables.patches(),
        *ordering.patches(),
        *project_copies.patches(),
        *refusals.patches(),
        *repairs.patches(),
        *separate_runs.patches(),
        *stories.patches(),
        *validation_file.patches(),
        *reading.patches(),
    ]
