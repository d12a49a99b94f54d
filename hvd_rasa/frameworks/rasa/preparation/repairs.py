"""Trains configs on which stock Rasa crashes, into models that it does load and serve."""

from __future__ import annotations

from typing import Callable, Dict, List, Tuple

from rasa.core.featurizers.single_state_featurizer import IntentTokenizerSingleStateFeaturizer
from rasa.core.featurizers.tracker_featurizers import IntentMaxHistoryTrackerFeaturizer
from rasa.core.policies.ted_policy import TEDPolicy
from rasa.core.policies.unexpected_intent_policy import UnexpecTEDIntentPolicy
from rasa.nlu.classifiers.diet_classifier import DIETClassifier
from rasa.nlu.featurizers.sparse_featurizer.count_vectors_featurizer import CountVectorsFeaturizer
from rasa.shared.constants import DEFAULT_NLU_FALLBACK_INTENT_NAME
from rasa.shared.nlu.constants import ACTION_TEXT, INTENT, TEXT
from rasa.shared.nlu.training_data.features import Features
from rasa.utils.tensorflow.constants import DENSE_DIMENSION, RUN_EAGERLY

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.util.patching import Patch, replaced

# Each dialogue's turns, its labels and its entity tags.
_Featurised = Tuple[List[List[Dict[str, List[Features]]]], object, object]


def patches() -> list[Patch]:
    loading = Patch(IntentMaxHistoryTrackerFeaturizer, "create_from_dict", _with_intents_as_labels)
    return [
        Patch(UnexpecTEDIntentPolicy, "_featurize_for_training", _without_bot_texts),
        *[loading] * hasattr(loading.owner, loading.name),  # It came with Rasa 3.6.21.
        Patch(CountVectorsFeaturizer, "persist", _persist_with_vocabularies),
        Patch(CountVectorsFeaturizer, "load", _load_with_vocabularies),
        Patch(DIETClassifier, "persist", _last_weights_if_no_checkpoint),
        Patch(TEDPolicy, "persist", _last_weights_if_no_checkpoint),
        Patch(TEDPolicy, "persist_model_utilities", _to_be_traced),
    ]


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
