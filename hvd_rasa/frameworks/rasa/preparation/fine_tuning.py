"""Fits the model that `--finetune` loads to the project as it is now, or refuses by name."""

from __future__ import annotations

import copy
import inspect
from typing import Callable, Dict, List

from rasa.core.policies.ted_policy import TEDPolicy
from rasa.engine.graph import GraphSchema
from rasa.engine.storage.resource import Resource
from rasa.engine.storage.storage import ModelMetadata, ModelStorage
from rasa.engine.training.graph_trainer import GraphTrainer
from rasa.graph_components.providers.domain_provider import DomainProvider
from rasa.nlu.classifiers.diet_classifier import DIETClassifier
from rasa.shared.constants import UTTER_PREFIX
from rasa.shared.core.domain import KEY_ACTIONS, Domain
from rasa.shared.nlu.constants import TEXT
from rasa.utils.tensorflow.constants import INTENT_CLASSIFICATION, SEQUENCE, SHARE_HIDDEN_LAYERS
from rasa.utils.tensorflow.data_generator import RasaDataGenerator
from rasa.utils.tensorflow.layers import DenseForSparse
from rasa.utils.tensorflow.model_data import FeatureSignature, RasaModelData
from rasa.utils.tensorflow.rasa_layers import RasaSequenceLayer

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.fit.task import label_data_of
from hvd_rasa.frameworks.rasa.preparation.crashes import Refusal
from hvd_rasa.util.patching import Patch, replaced

_Sizes = Dict[str, Dict[str, List[int]]]  # Of each featurizer, by attribute and kind of feature.


def patches() -> list[Patch]:
    return [
        Patch(GraphTrainer, "train", _train_in_the_models_order),
        Patch(RasaSequenceLayer, "adjust_sparse_layers_for_incremental_training", _widen_token_ids),
        Patch(DIETClassifier, "_create_label_data", _renew_labels),
        Patch(TEDPolicy, "run_training", _check_policy_inputs),
    ]


def _train_in_the_models_order(
    stock: Callable[..., ModelMetadata], trainer: GraphTrainer, *args: object, **kwargs: object
) -> ModelMetadata:
    """Wraps `GraphTrainer.train`.

    A model that stock trained has its retrieval intents' actions in the order of that process's
    hash seed. Only those move, and Rasa's own check then refuses any other change to the domain.
    """
    given = inspect.signature(stock).bind(trainer, *args, **kwargs).arguments
    importer, schema = given["importer"], given["model_configuration"].train_schema
    if given.get("is_finetuning") and (old := _saved_domain(trainer._model_storage, schema)):
        domain = _in_order_of(old, importer.get_domain())
        with replaced(importer, "get_domain", lambda: domain):
            return stock(trainer, *args, **kwargs)
    return stock(trainer, *args, **kwargs)


def _saved_domain(storage: ModelStorage, schema: GraphSchema) -> Domain | None:
    for name, node in schema.nodes.items():
        if issubclass(node.uses, DomainProvider):
            try:
                with storage.read_from(Resource(name)) as folder:
                    return Domain.from_path(folder)
            except ValueError:  # A model of NLU alone has no domain.
                return None
    return None


def _in_order_of(old: Domain, domain: Domain) -> Domain:
    data = copy.deepcopy(domain.as_dict())
    actions = data.get(KEY_ACTIONS, [])
    of_retrieval = [f"{UTTER_PREFIX}{intent}" for intent in domain.retrieval_intents]
    places = [place for place, action in enumerate(actions) if action in of_retrieval]
    now = [actions[place] for place in places]
    before = [action for action in old.action_names_or_texts if action in now]
    if before == now or len(before) != len(now):
        return domain
    for place, action in zip(places, before):
        actions[place] = action
    return Domain.from_dict(data)


def _widen_token_ids(
    stock: Stock,
    layer: RasaSequenceLayer,
    new_sparse_feature_sizes: _Sizes,
    old_sparse_feature_sizes: _Sizes,
    reg_lambda: float,
) -> None:
    """When the vocabulary grows, stock forgets the fixed layer of the masked language model."""
    stock(layer, new_sparse_feature_sizes, old_sparse_feature_sizes, reg_lambda)
    if ids := layer._tf_layers.get(layer.SPARSE_TO_DENSE_FOR_TOKEN_IDS):
        sizes = new_sparse_feature_sizes[TEXT][SEQUENCE], old_sparse_feature_sizes[TEXT][SEQUENCE]
        wider = layer._replace_dense_for_sparse_layer(ids, *sizes, TEXT, SEQUENCE, 0)
        layer._tf_layers[layer.SPARSE_TO_DENSE_FOR_TOKEN_IDS] = DenseForSparse(
            units=ids.units,
            use_bias=False,
            trainable=False,
            name=ids.name,
            kernel_initializer=wider.kernel_initializer,
        )


def _renew_labels(
    stock: Callable[..., RasaModelData], classifier: DIETClassifier, *args: object, **kwargs: object
) -> RasaModelData:
    """Stock goes on drawing negatives from the labels that were saved, such as old responses."""
    labels, model = stock(classifier, *args, **kwargs), classifier.model
    if classifier.finetune_mode and model:
        config, old, new = model.config, model.label_signature, labels.get_signature()
        # With shared layers, the labels' layer is widened with that of the texts.
        if old != new and config[INTENT_CLASSIFICATION] and not config[SHARE_HIDDEN_LAYERS]:
            raise Refusal(
                "its labels have new words or features, and `--finetune` can widen only the layers "
                "for texts. Train without it."
            )
        label_data_of(model).data, model.label_signature = labels.data, new
        batch = RasaDataGenerator.prepare_batch(labels.data)
        model.tf_label_data = model.batch_to_model_data_format(batch, new)
    return labels


def _check_policy_inputs(
    stock: Stock, policy: TEDPolicy, data: RasaModelData, *args: object, **kwargs: object
) -> None:
    """Unlike DIET, TED cannot resize its input layers when it is fine-tuned."""
    if policy.finetune_mode and policy.model:
        old, new = map(_sparse_widths, (policy.model.data_signature, data.get_signature()))
        if changed := [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]:
            raise Refusal(
                f"the features of `{changed[0]}` in the stories are not those that the model was "
                "trained on, and `--finetune` cannot change a policy's inputs. Train without it."
            )
    stock(policy, data, *args, **kwargs)


def _sparse_widths(signature: dict[str, dict[str, list[FeatureSignature]]]) -> dict[str, set[int]]:
    return {
        attribute: {
            each.units for features in kinds.values() for each in features if each.is_sparse
        }
        for attribute, kinds in signature.items()
    }
