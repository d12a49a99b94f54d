"""Components that depend on more than their config and the training data."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import List

import helpers
import numpy as np
from rasa.core.featurizers.tracker_featurizers import MaxHistoryTrackerFeaturizer
from rasa.engine.graph import GraphComponent
from rasa.engine.recipes.default_recipe import DefaultV1Recipe
from rasa.shared.core.slots import TextSlot
from rasa.shared.nlu.training_data.features import Features
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData

READ_AT_IMPORT = SimpleNamespace(words=Path("outside/at import").read_text().split())
STOP_WORDS = {"a"}


@DefaultV1Recipe.register([DefaultV1Recipe.ComponentType.MESSAGE_FEATURIZER], is_trainable=False)
class Reader(GraphComponent):
    def __init__(self, config):
        import imported_late

        (by_compiled_code,) = Path(config["folder"]).glob("*")
        self._numbers = [
            int(Path("outside/file").read_text()),
            int(os.environ["A_NUMBER"]),
            len(os.listdir("outside/listed")),
            by_compiled_code.stat().st_size,
            len(READ_AT_IMPORT.words),
            len(STOP_WORDS),
            helpers.number(),
            imported_late.NUMBER,
        ]

    @classmethod
    def create(cls, config, model_storage, resource, execution_context):
        return cls(config)

    def process_training_data(self, training_data: TrainingData) -> TrainingData:
        for message in training_data.nlu_examples:
            message.add_features(Features(np.array([self._numbers]), "sentence", "text", "reader"))
        return training_data

    def process(self, messages: List[Message]) -> List[Message]:
        return messages


class WideSlot(TextSlot):
    def _feature_dimensionality(self):
        return 1

    def _as_feature(self):
        return [1.0] * self._feature_dimensionality()


class ShortHistory(MaxHistoryTrackerFeaturizer):
    @staticmethod
    def slice_state_history(states, slice_length):
        return states[-2:]
