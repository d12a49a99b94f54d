"""Everything of Rasa's that is replaced for a whole training command.

Layers and losses are replaced only while a step is traced: see `step/program.py`.
"""

from __future__ import annotations

import functools
from typing import Any

import rasa.core.train
import rasa.nlu.test
import rasa.shared.utils.io
from rasa.core.policies.rule_policy import RulePolicy
from rasa.core.policies.ted_policy import TEDPolicy
from rasa.engine.runner.dask import DaskGraphRunner
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.engine.training import fingerprinting
from rasa.engine.training.graph_trainer import GraphTrainer
from rasa.nlu.classifiers.diet_classifier import DIETClassifier
from rasa.nlu.classifiers.sklearn_intent_classifier import SklearnIntentClassifier
from rasa.nlu.extractors.crf_entity_extractor import CRFEntityExtractor
from rasa.nlu.featurizers.dense_featurizer.lm_featurizer import LanguageModelFeaturizer
from rasa.shared.core.generator import TrainingDataGenerator
from rasa.shared.importers.importer import TrainingDataImporter
from rasa.shared.nlu.training_data import loading as nlu_files
from rasa.utils.common import override_defaults
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.models import RasaModel
from tqdm import tqdm

from hvd_rasa.cluster.job import current_job
from hvd_rasa.data_parallel.user_code import describe_code, is_users
from hvd_rasa.frameworks.rasa import (
    Stock,
    archive,
    comparison,
    cross_validation,
    iterators,
    progress,
    project_copies,
    snapshot_service,
)
from hvd_rasa.frameworks.rasa.fit import outliers, task
from hvd_rasa.frameworks.rasa.graph import nodes, runner
from hvd_rasa.frameworks.rasa.preparation import (
    crf_extractor,
    features,
    fine_tuning,
    fingerprints,
    language_models,
    lexical_features,
    loading,
    lookup_tables,
    merging,
    omissions,
    ordering,
    refusals,
    repairs,
    rules,
    stories,
    validation_file,
    yaml_files,
)
from hvd_rasa.snapshots.store import digest
from hvd_rasa.util.patching import Patch


def training_patches() -> list[Patch]:
    return [
        Patch(TrainingDataImporter, "load_from_dict", project_copies.compare_once),
        Patch(DaskGraphRunner, "run", runner.run_graph),
        Patch(RasaModel, "__new__", task.remember_arguments),
        Patch(RasaModel, "fit", nodes.fit),
        Patch(SklearnIntentClassifier, "_create_classifier", nodes.pause_before_svm),
        Patch(CRFEntityExtractor, "train", crf_extractor.train),
        Patch(LanguageModelFeaturizer, "process_training_data", language_models.featurise),
        Patch(RulePolicy, "_analyze_rules", rules.analyse),
        Patch(fingerprinting, "calculate_fingerprint_key", _key_with_settings),
        Patch(LocalModelStorage, "create_model_package", archive.create_package),
        Patch(LocalModelStorage, "create_model_package", snapshot_service.remove_all_after),
        Patch(GraphTrainer, "train", snapshot_service.note_force),
        Patch(rasa.shared.utils.io, "read_model_configuration", snapshot_service.note_config),
        Patch(RasaModelData, "split", snapshot_service.split_alike),
        Patch(rasa.nlu.test, "cross_validate", cross_validation.cross_validate),
        Patch(rasa.nlu.test, "compare_nlu", comparison.compare_nlu),
        Patch(rasa.core.train, "train_comparison_models", comparison.compare_policies),
        Patch(nlu_files, "_load", outliers.remember_file),
        Patch(tqdm, "__init__", progress.bar_as_lines),
        Patch(tqdm, "set_postfix", progress.postfix_without_redraw),
        Patch(TrainingDataGenerator, "_generate", stories.generate),
        Patch(GraphTrainer, "train", fine_tuning.train_in_the_models_order),
        *features.patches(),
        *fingerprints.patches(),
        *iterators.patches(),
        *lexical_features.patches(),
        *loading.patches(),
        *lookup_tables.patches(),
        *merging.patches(),
        *omissions.patches(),
        *ordering.patches(),
        *refusals.patches(),
        *repairs.patches(),
        *validation_file.patches(),
        *yaml_files.patches(),
    ]


def _key_with_settings(
    stock: Stock, graph_component_class: Any, config: Any, inputs: object
) -> str:
    """Adds the settings that change the model to the key of Rasa's cache."""
    # Stock looks entries up by a shallow merge and stores them by this deep one, so a config that
    # sets only a part of `dense_dimension` or the like would never hit.
    config = override_defaults(graph_component_class.get_default_config(), config)
    job = current_job()
    changes = job.settings.changing_the_model()
    if "batch_size" in changes:
        changes["ranks"] = job.world.size
    if is_users(graph_component_class):
        changes["code"] = _code_digest(graph_component_class)
    if changes and issubclass(graph_component_class, (DIETClassifier, TEDPolicy)):
        config = {**config, "hvd_rasa": changes}
    return stock(graph_component_class, config, inputs)


@functools.lru_cache(maxsize=None)
def _code_digest(component: type) -> str:
    """Stock hashes only the component's own class, and so misses an edit to its model's loss."""
    return digest(describe_code(component))
