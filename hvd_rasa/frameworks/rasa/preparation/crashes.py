"""Configs on which stock Rasa crashes. Each is repaired into a model that it serves, or refused.

Every check runs while a graph node prepares, and no model trains until all have prepared.
"""

from __future__ import annotations

from typing import Callable, Container, Dict, List, Tuple, TypeVar

from rasa.core.featurizers.single_state_featurizer import IntentTokenizerSingleStateFeaturizer
from rasa.core.featurizers.tracker_featurizers import IntentMaxHistoryTrackerFeaturizer
from rasa.core.policies.ted_policy import (
    LABEL_FEATURES_TO_ENCODE,
    SENTENCE_FEATURES_TO_ENCODE,
    SEQUENCE_FEATURES_TO_ENCODE,
    STATE_LEVEL_FEATURES,
    TED,
    TEDPolicy,
)
from rasa.core.policies.unexpected_intent_policy import UnexpecTEDIntentPolicy
from rasa.engine.exceptions import GraphComponentException
from rasa.engine.graph import GraphNode
from rasa.nlu.classifiers.diet_classifier import DIET, DIETClassifier
from rasa.nlu.featurizers.sparse_featurizer.count_vectors_featurizer import CountVectorsFeaturizer
from rasa.nlu.selectors.response_selector import DIET2DIET
from rasa.shared.constants import DEFAULT_NLU_FALLBACK_INTENT_NAME
from rasa.shared.nlu.constants import ACTION_TEXT, INTENT, TEXT
from rasa.shared.nlu.training_data.features import Features
from rasa.utils.tensorflow.constants import (
    DENSE_DIMENSION,
    ENTITY_RECOGNITION,
    INTENT_CLASSIFICATION,
    LABEL,
    MASKED_LM,
    NUM_TRANSFORMER_LAYERS,
    RUN_EAGERLY,
    SENTENCE,
    SEQUENCE,
)
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.transformer import MultiHeadAttention

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.util.patching import Patch, replaced

T = TypeVar("T")
_SHARING = "`share_hidden_layers` needs the same features for texts and labels."
# Each dialogue's turns, its labels and its entity tags.
_Featurised = Tuple[List[List[Dict[str, List[Features]]]], object, object]


class Refusal(Exception):
    """Names the setting at fault. `_naming_the_component` adds the component's name."""


def patches() -> list[Patch]:
    loading = Patch(IntentMaxHistoryTrackerFeaturizer, "create_from_dict", _with_intents_as_labels)
    return [
        Patch(GraphNode, "__call__", _naming_the_component),
        Patch(DIET, "_check_data", _check_diet),
        Patch(DIET2DIET, "_check_data", _check_texts_as_labels),
        Patch(TED, "_check_data", _check_ted),
        Patch(MultiHeadAttention, "__init__", _check_heads),
        Patch(CountVectorsFeaturizer, "_fit_vectorizer_from_scratch", _check_vocabulary),
        Patch(DIETClassifier, "_check_input_dimension_consistency", _blaming(_SHARING)),
        Patch(RasaModelData, "split", _blaming("`evaluate_on_number_of_examples` does not fit.")),
        Patch(UnexpecTEDIntentPolicy, "_featurize_for_training", _without_bot_texts),
        *[loading] * hasattr(loading.owner, loading.name),  # It came with Rasa 3.6.21.
        Patch(CountVectorsFeaturizer, "persist", _persist_with_vocabularies),
        Patch(CountVectorsFeaturizer, "load", _load_with_vocabularies),
        Patch(DIETClassifier, "persist", _last_weights_if_no_checkpoint),
        Patch(TEDPolicy, "persist", _last_weights_if_no_checkpoint),
        Patch(TEDPolicy, "persist_model_utilities", _to_be_traced),
    ]


def _naming_the_component(stock: Callable[..., T], node: GraphNode, *inputs: object) -> T:
    try:
        return stock(node, *inputs)
    except GraphComponentException as error:
        if not isinstance(error.__cause__, Refusal):
            raise
        name = node._node_name.replace("train_", "", 1)
        raise HvdRasaError(f"{name} cannot be trained: {error.__cause__}") from None


def _blaming(setting: str) -> Callable[..., object]:
    """Wraps one of stock's own checks, whose message names no setting, to name `setting`."""

    def check(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return stock(*args, **kwargs)
        except ValueError as error:
            raise Refusal(f"{setting} {error}") from None

    return check


def _require(kinds: Container[str], what: str) -> None:
    """Rasa's sequence layer needs tokens, and its losses read the place after the last one."""
    advice = (
        "Add a featurizer that gives them, such as CountVectorsFeaturizer, to the `pipeline`, "
        "and to this component's `featurizers` if those are set."
    )
    if SEQUENCE not in kinds:
        raise Refusal(f"{what} needs sequence features, and has none. {advice}")
    if SENTENCE not in kinds:
        raise Refusal(f"{what} needs sentence features, and has none. {advice}")


def _check_diet(stock: Callable[[DIET], None], model: DIET) -> None:
    config = model.config
    _blaming(_SHARING)(stock, model)
    if type(model).batch_loss is not DIET.batch_loss:  # A subclass may need less.
        return
    _require(model.data_signature[TEXT], "each text")
    if not (config[INTENT_CLASSIFICATION] or config[ENTITY_RECOGNITION] or config[MASKED_LM]):
        raise Refusal(
            "it has nothing to learn, since `intent_classification` is false, and either "
            "`entity_recognition` is false too or no example has an entity."
        )


def _check_texts_as_labels(stock: Callable[[DIET2DIET], None], model: DIET2DIET) -> None:
    if type(model).batch_loss is DIET2DIET.batch_loss:
        # Stock predicts from a message's last word, which needs a Transformer to see the others.
        if not model.config[NUM_TRANSFORMER_LAYERS]:
            raise Refusal(
                "`use_text_as_label: true` needs `number_of_transformer_layers` of 1 or more."
            )
        _require(model.data_signature.get(TEXT, ()), "each text")
        _require(model.label_signature.get(LABEL, ()), "each response, with `use_text_as_label`,")
    _blaming(_SHARING)(stock, model)


def _check_ted(stock: Callable[[TED], None], model: TED) -> None:
    stock(model)
    encode = type(model)._encode_real_features_per_attribute
    if encode is not TED._encode_real_features_per_attribute:
        return
    encoded = SENTENCE_FEATURES_TO_ENCODE + STATE_LEVEL_FEATURES + LABEL_FEATURES_TO_ENCODE
    for attribute, kinds in {**model.data_signature, **model.label_signature}.items():
        if attribute in SEQUENCE_FEATURES_TO_ENCODE:
            _require(kinds, f"each end-to-end `{attribute}`")
        elif attribute in encoded and SENTENCE not in kinds:
            raise Refusal(f"its `featurizers` leave `{attribute}` with no features.")


def _check_heads(
    stock: Stock,
    layer: MultiHeadAttention,
    units: int,
    num_heads: int,
    *args: object,
    **kwargs: object,
) -> None:
    if num_heads < 1 or units % num_heads:
        raise Refusal(
            f"`transformer_size` ({units}) must be a multiple of `number_of_attention_heads` "
            f"({num_heads})."
        )
    stock(layer, units, num_heads, *args, **kwargs)


def _check_vocabulary(
    stock: Stock, featurizer: CountVectorsFeaturizer, attribute: str, texts: list[str]
) -> None:
    stock(featurizer, attribute, texts)
    if featurizer._get_attribute_vocabulary(attribute) is None:
        raise Refusal(
            f"`min_df`, `max_df`, `stop_words` and `min_ngram` leave no word of `{attribute}`."
        )


def _without_bot_texts(
    stock: Stock, policy: UnexpecTEDIntentPolicy, *args: object, **kwargs: object
) -> _Featurised:
    """UnexpecTED has no layer for bot texts. Serving ignores what a model was not trained on."""
    featurised = stock(policy, *args, **kwargs)
    if ACTION_TEXT not in policy.config[DENSE_DIMENSION]:
        for dialogue in featurised[0]:
            for turn in dialogue:
                turn.pop(ACTION_TEXT, None)
    return featurised


def _with_intents_as_labels(
    stock: Callable[..., IntentMaxHistoryTrackerFeaturizer], *args: object
) -> IntentMaxHistoryTrackerFeaturizer:
    """Stock loads UnexpecTED with TED's state featurizer, which would fine-tune it on actions."""
    featurizer = stock(*args)
    if featurizer.state_featurizer:
        featurizer.state_featurizer.__class__ = IntentTokenizerSingleStateFeaturizer
    return featurizer


def _lacking_vocabulary(featurizer: CountVectorsFeaturizer) -> list[str]:
    """End-to-end stories can have no intent or no user's text, but any conversation has both."""
    return [
        attribute
        for attribute in (TEXT, INTENT)
        if attribute in featurizer.vectorizers
        and featurizer._get_attribute_vocabulary(attribute) is None
    ]


def _persist_with_vocabularies(
    stock: Callable[[CountVectorsFeaturizer], None], featurizer: CountVectorsFeaturizer
) -> None:
    """scikit-learn refuses an empty vocabulary, and ignores the words that are not in one."""
    for attribute in _lacking_vocabulary(featurizer):
        featurizer.vectorizers[attribute].vocabulary_ = {DEFAULT_NLU_FALLBACK_INTENT_NAME: 0}
    stock(featurizer)


def _load_with_vocabularies(
    stock: Callable[..., CountVectorsFeaturizer], *args: object, **kwargs: object
) -> CountVectorsFeaturizer:
    """Stock may have cached the featurizer before it crashed."""
    featurizer = stock(*args, **kwargs)
    if _lacking_vocabulary(featurizer):
        featurizer.persist()
    return featurizer


def _last_weights_if_no_checkpoint(stock: Stock, component: DIETClassifier | TEDPolicy) -> None:
    """`checkpoint_model` saves nothing if training ends before the first validation."""
    if component.tmp_checkpoint_dir and not any(component.tmp_checkpoint_dir.glob("*")):
        component.tmp_checkpoint_dir = None
    stock(component)


def _to_be_traced(stock: Stock, policy: TEDPolicy, *args: object) -> None:
    """With `run_eagerly`, stock's loader would make only the layers that its one example uses. It
    then fails on the others' weights, says nothing, and serves a policy that never acts."""
    with replaced(policy, "config", {**policy.config, RUN_EAGERLY: False}):
        stock(policy, *args)
