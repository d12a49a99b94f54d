"""Everything of Rasa's that is replaced for a whole training command.

Layers and losses are replaced only while a step is traced: see `step/program.py`.
"""

from __future__ import annotations

import rasa.core.train
import rasa.model_training
import rasa.nlu.test
import rasa.shared.utils.io
from rasa.core.policies.rule_policy import RulePolicy
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.engine.training.graph_trainer import GraphTrainer
from rasa.nlu.classifiers.sklearn_intent_classifier import SklearnIntentClassifier
from rasa.nlu.extractors.crf_entity_extractor import CRFEntityExtractor
from rasa.nlu.featurizers.dense_featurizer.lm_featurizer import LanguageModelFeaturizer
from rasa.shared.core.generator import TrainingDataGenerator
from rasa.shared.nlu.training_data import loading as nlu_files
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.models import RasaModel
from tqdm import tqdm

from hvd_rasa.frameworks.rasa import (
    archive,
    comparison,
    cross_validation,
    iterators,
    progress,
    snapshot_service,
)
from hvd_rasa.frameworks.rasa.cache.entries import SharedCache
from hvd_rasa.frameworks.rasa.fit import outliers, task
from hvd_rasa.frameworks.rasa.graph import nodes, runner
from hvd_rasa.frameworks.rasa.preparation import (
    crf_extractor,
    features,
    fine_tuning,
    language_models,
    lexical_features,
    loading,
    lookup_tables,
    ordering,
    project_copies,
    reading,
    refusals,
    repairs,
    rules,
    stories,
    validation_file,
)
from hvd_rasa.util.patching import Patch


def training_patches() -> list[Patch]:
    return [
        Patch(rasa.model_training, "LocalTrainingCache", lambda _: SharedCache()),
        Patch(GraphTrainer, "train", runner.train_graph),
        Patch(GraphTrainer, "fingerprint", runner.look_up_graph),
        Patch(RasaModel, "__new__", task.remember_arguments),
        Patch(RasaModel, "fit", nodes.fit),
        Patch(SklearnIntentClassifier, "_create_classifier", nodes.pause_before_svm),
        Patch(CRFEntityExtractor, "train", crf_extractor.train),
        Patch(LanguageModelFeaturizer, "process_training_data", language_models.featurise),
        Patch(RulePolicy, "_analyze_rules", rules.analyse),
        Patch(LocalModelStorage, "create_model_package", archive.create_package),
        Patch(rasa.shared.utils.io, "read_model_configuration", snapshot_service.note_config),
        Patch(RasaModelData, "split", snapshot_service.split_alike),
        Patch(rasa.nlu.test, "cross_validate", cross_validation.cross_validate),
        Patch(rasa.nlu.test, "compare_nlu", comparison.compare_nlu),
        Patch(rasa.core.train, "train_comparison_models", comparison.compare_policies),
        Patch(nlu_files, "_load", outliers.remember_file),
        Patch(tqdm, "__init__", progress.bar_as_lines),
        Patch(tqdm, "set_postfix", progress.postfix_without_redraw),
        Patch(TrainingDataGenerator, "_generate", stories.generate),
        *features.patches(),
        *fine_tuning.patches(),
        *iterators.patches(),
        *lexical_features.patches(),
        *loading.patches(),
        *lookup_tables.patches(),
        *ordering.patches(),
        *project_copies.patches(),
        *refusals.patches(),
        *repairs.patches(),
        *validation_file.patches(),
        *reading.patches(),
    ]
