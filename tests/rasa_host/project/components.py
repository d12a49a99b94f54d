"""Components such as users write. The tests copy this file into their projects."""

import itertools
import os
import zlib
from typing import List

import numpy as np
import tensorflow as tf
from rasa.engine.graph import GraphComponent
from rasa.engine.recipes.default_recipe import DefaultV1Recipe
from rasa.nlu.classifiers.diet_classifier import DIET, DIETClassifier
from rasa.nlu.constants import TOKENS_NAMES
from rasa.nlu.featurizers.dense_featurizer.dense_featurizer import DenseFeaturizer
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData

Kind = DefaultV1Recipe.ComponentType
classifier = DefaultV1Recipe.register([Kind.INTENT_CLASSIFIER], is_trainable=True)


@DefaultV1Recipe.register([Kind.MESSAGE_FEATURIZER], is_trainable=False)
class HashedVectors(DenseFeaturizer, GraphComponent):
    @staticmethod
    def get_default_config():
        return DenseFeaturizer.get_default_config()

    @classmethod
    def validate_config(cls, config):
        pass

    @classmethod
    def create(cls, config, model_storage, resource, execution_context):
        return cls(execution_context.node_name, config)

    def process_training_data(self, training_data: TrainingData) -> TrainingData:
        self.process(training_data.training_examples)
        return training_data

    def process(self, messages: List[Message]) -> List[Message]:
        for message in messages:
            if tokens := message.get(TOKENS_NAMES["text"]):
                seeds = [zlib.crc32(token.text.encode()) for token in tokens]
                rows = np.array([np.random.RandomState(seed).randn(6) for seed in seeds])
                self.add_features_to_message(rows, rows.mean(0, keepdims=True), "text", message)
        return messages


class WithMeanPenalty(DIET):
    def _calculate_label_loss(self, text_features, label_features, label_ids):
        loss, accuracy = super()._calculate_label_loss(text_features, label_features, label_ids)
        if tf.size(text_features) > 0:  # Needs AutoGraph.
            loss = 2 * loss + tf.reduce_mean(text_features**2)
        return loss, accuracy


class WithSummedPenalty(DIET):
    def _calculate_label_loss(self, text_features, label_features, label_ids):
        loss, accuracy = super()._calculate_label_loss(text_features, label_features, label_ids)
        return loss + tf.reduce_sum(text_features**2), accuracy


class WithSgd(DIET):
    def compile(self, optimizer, **options):
        super().compile(tf.keras.optimizers.SGD(0.01, momentum=0.9, global_clipnorm=1.0), **options)


@classifier
class MeanPenaltyClassifier(DIETClassifier):
    @staticmethod
    def model_class():
        return WithMeanPenalty


@classifier
class SummedPenaltyClassifier(DIETClassifier):
    @staticmethod
    def model_class():
        return WithSummedPenalty


@classifier
class SgdClassifier(DIETClassifier):
    @staticmethod
    def model_class():
        return WithSgd


class FailsOnRankOne(DIET):
    def batch_loss(self, batch_in):
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            raise RuntimeError("the disk is on fire")
        return super().batch_loss(batch_in)


@classifier
class FailingClassifier(DIETClassifier):
    @staticmethod
    def model_class():
        return FailsOnRankOne


class NanOnRankOne(DIET):
    """For NAN_STEPS steps from the third."""

    def batch_loss(self, batch_in):
        steps = itertools.count(-2)

        def factor():
            step = next(steps)
            is_bad = 0 <= step < int(os.environ["NAN_STEPS"])
            return np.float32("nan" if is_bad and os.environ["OMPI_COMM_WORLD_RANK"] == "1" else 1)

        return super().batch_loss(batch_in) * tf.reshape(
            tf.numpy_function(factor, [], "float32"), []
        )


@classifier
class NanClassifier(DIETClassifier):
    @staticmethod
    def model_class():
        return NanOnRankOne
