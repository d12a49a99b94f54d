"""The table between the weights of `models/` and the variables of Rasa's own Keras models.

Reading a Keras model makes its variables, just those that stock's first step would, and gives the
same model in our terms. Rates and sizes come from its layers and not from the config, so that they
are whatever Rasa made of that.
"""

from __future__ import annotations

import itertools
from typing import Callable, Dict, List, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from keras.layers import Layer
from rasa.core.policies import ted_policy
from rasa.core.policies.unexpected_intent_policy import IntentTED
from rasa.nlu.classifiers.diet_classifier import DIET
from rasa.nlu.selectors.response_selector import DIET2BOW, DIET2DIET
from rasa.shared.nlu.constants import ACTION_NAME, ACTION_TEXT, ENTITY_ATTRIBUTE_TYPE, INTENT, TEXT
from rasa.utils.tensorflow import constants, layers, rasa_layers, transformer
from rasa.utils.tensorflow.constants import LABEL, SENTENCE, SEQUENCE
from rasa.utils.tensorflow.model_data import FeatureSignature
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.compat import keras
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa.models import diet, ted
from hvd_rasa.frameworks.rasa.models.layers import (
    Block,
    Combiner,
    Hidden,
    Mask,
    TextEncoder,
    Transformer,
)
from hvd_rasa.frameworks.rasa.models.losses import Margin, Similarity
from hvd_rasa.frameworks.rasa.models.ops import Attention, Crf, Dense, Dropout, Norm, Table, Weight

STOCK_MODELS = (DIET, DIET2BOW, DIET2DIET, ted_policy.TED, IntentTED)
Signature = Dict[str, List[FeatureSignature]]


class Unfamiliar(HvdRasaError):
    """The model has a layer that is not Rasa's own."""


class Origin(NamedTuple):
    variable: tf.Variable
    mask: tf.Variable | None


class Weights:
    def __init__(self, model: RasaModel) -> None:
        # A weight is its variables side by side. Only the keys' and values' kernels are two.
        self.sources: dict[Weight, list[Origin]] = {}
        self.tables: list[Weight] = []
        self.kernels: list[Weight] = []  # Of the other dense layers.
        self.embeddings: list[Weight] = []  # Those of them that feed a loss.
        self._model, self._uses, self._dropouts = model, itertools.count(1), 0
        self._scopes: dict[int, str] = {}
        self._name_scopes(model, "")

    def read(self) -> diet.Diet | ted.Ted:
        self._model._set_random_seed()  # Other models may have been made since this one.
        return self._diet() if isinstance(self._model, DIET) else self._ted()

    def values(self, weight: Weight, of: Callable[[tf.Variable], tf.Variable]) -> np.ndarray:
        """`of` leads from a variable to itself, or to one of its moments."""
        parts = [np.asarray(memoryview(of(x.variable).value())) for x in self.sources[weight]]
        return (np.concatenate(parts, axis=-1) if parts[1:] else parts[0]).reshape(weight.shape)

    def assign(
        self, weight: Weight, of: Callable[[tf.Variable], tf.Variable], values: np.ndarray
    ) -> None:
        sources = self.sources[weight]
        for source, part in zip(sources, np.split(values, len(sources), axis=-1)):
            of(source.variable).assign(part.reshape(source.variable.shape), read_value=False)

    def connections(self, weight: Weight) -> np.ndarray:
        """Which of a kernel's weights exist."""
        parts = [
            np.ones(x.variable.shape, bool) if x.mask is None else x.mask.numpy() != 0
            for x in self.sources[weight]
        ]
        return np.concatenate(parts, axis=-1).reshape(weight.shape)

    # The models.

    def _diet(self) -> diet.Diet:
        model, config, named = self._model, self._model.config, self._model._tf_layers
        text, inputs, width = self._text(f"sequence_layer.{TEXT}", model.data_signature[TEXT])
        classifier = language_model = None
        if config[constants.MASKED_LM]:
            language_model = diet.LanguageModel(
                self._embed(f"{TEXT}_lm_mask", width),
                self._embed(f"{TEXT}_golden_token", inputs),
                self._similarity(f"{TEXT}_mask", "m_"),
            )
        if isinstance(model, DIET2DIET) or config[constants.INTENT_CLASSIFICATION]:
            name, signature = model.label_name, model.label_signature[LABEL]
            labels: diet.BagOfWords | TextEncoder
            if isinstance(model, DIET2DIET):
                labels, _, size = (
                    (text, 0, width)
                    if name == TEXT
                    else self._text(f"sequence_layer.{name}", signature)
                )
            else:
                combiner, size = self._combiner(named[f"feature_combining_layer.{name}"], signature)
                hidden, size = self._hidden(named[f"ffnn.{name}"], size)
                labels = diet.BagOfWords(combiner, hidden)
            loss = self._similarity(LABEL, "i_" if hasattr(model, "intent_loss") else "r_")
            classifier = diet.Classifier(
                labels, self._embed(TEXT, width), self._embed(LABEL, size), loss
            )

        taggers, entities = [], 0
        has_entities = config[constants.ENTITY_RECOGNITION] and not isinstance(model, DIET2DIET)
        for spec in (x for x in model._entity_tag_specs if has_entities and x.num_tags):
            known = self._embed(f"{spec.tag_name}.tags", entities) if entities else None
            logits = self._embed(
                f"{spec.tag_name}.logits", width + (known.kernel.shape[1] if known else 0)
            )
            taggers.append(
                diet.Tagger(known, logits, self.crf(named[f"crf.{spec.tag_name}"], spec.tag_name))
            )
            entities = spec.num_tags if spec.tag_name == ENTITY_ATTRIBUTE_TYPE else entities
        return diet.Diet(text, classifier, taggers, language_model)

    def _ted(self) -> ted.Ted:
        model, named, sizes = self._model, self._model._tf_layers, {}

        def read(name: str, signature: Signature) -> ted.Input:
            layer: TextEncoder | Table | None
            if name in ted_policy.SEQUENCE_FEATURES_TO_ENCODE:
                layer, _, width = self._text(f"sequence_layer.{name}", signature)
            else:
                layer, width = self._table(
                    named[f"sparse_dense_concat_layer.{name}"], signature[SENTENCE]
                )
            sizes[f"{name} tokens"], hidden = width, Hidden([])
            if f"encoding_layer.{name}" in named:
                hidden, width = self._hidden(named[f"encoding_layer.{name}"], width)
            sizes[name] = width
            return ted.Input(name, layer, hidden)

        given = model.data_signature
        states = [[name] for name in given if name in ted_policy.STATE_LEVEL_FEATURES]
        groups = [[INTENT, TEXT], [ACTION_TEXT, ACTION_NAME], *states]
        inputs = [[read(name, given[name]) for name in group if name in given] for group in groups]
        labels = [read(name, x) for name, x in model.label_signature.items() if name != LABEL]
        width, encoder = sum(sizes[group[0].name] for group in inputs), None
        if isinstance(layer := named[f"transformer.{ted_policy.DIALOGUE}"], Layer):
            encoder, width = self.transformer(layer, width), layer.units
        tagger = None
        if model.config[constants.ENTITY_RECOGNITION] and TEXT in given:
            name = ENTITY_ATTRIBUTE_TYPE
            logits = self._embed(f"{name}.logits", sizes[f"{TEXT} tokens"] + width)
            tagger = logits, self.crf(named[f"crf.{name}"], name)
        return ted.Ted(
            inputs,
            encoder,
            model.max_history_featurizer_is_used,
            self._embed(ted_policy.DIALOGUE, width),
            labels,
            self._embed(LABEL, sizes[labels[0].name]),
            self._similarity(LABEL, ""),
            isinstance(model, IntentTED),
            tagger,
        )

    # Their layers. Most of these take the width of the input, and also return that of the output.

    def _text(self, name: str, signature: Signature) -> tuple[TextEncoder, int, int]:
        """The widths are those before and after the Transformer."""
        layer, dropouts = (
            _own(self._model._tf_layers[name], rasa_layers.RasaSequenceLayer),
            self._dropouts,
        )
        named, mask, encoder = layer._tf_layers, None, None
        combiner, width = self._combiner(named[layer.FEATURE_COMBINING], signature)
        hidden, width = self._hidden(named[layer.FFNN], width)
        if layer._enables_mlm:
            masking = self._built(_own(named[layer.MLM_INPUT_MASK], layers.InputMask), width)
            mask = Mask(
                self._weight(masking, [masking.mask_vector], shape=(1, width)), next(self._uses)
            )
            if layer.SPARSE_TO_DENSE_FOR_TOKEN_IDS in named:
                self._built(
                    named[layer.SPARSE_TO_DENSE_FOR_TOKEN_IDS], signature[SEQUENCE][0].units
                )
        if layer._has_transformer:
            encoder = self.transformer(named[layer.TRANSFORMER], width)
        is_random = bool(mask) or self._dropouts > dropouts
        return TextEncoder(combiner, hidden, mask, encoder, is_random), width, layer.output_units

    def _combiner(self, layer: Layer, signature: Signature) -> tuple[Combiner, int]:
        named = _own(layer, rasa_layers.RasaFeatureCombiningLayer)._tf_layers
        tables: dict[str, Table | None] = {}
        unifiers = []
        for kind in (x for x in (SEQUENCE, SENTENCE) if f"sparse_dense.{x}" in named):
            tables[kind], width = self._table(named[f"sparse_dense.{kind}"], signature[kind])
            if unify := named.get(f"unify_dims_before_seq_sent_concat.{kind}"):
                unifiers.append(self._hidden(unify, width)[0])
        pair = (unifiers[0], unifiers[1]) if unifiers else None
        return Combiner(tables.get(SEQUENCE), tables.get(SENTENCE), pair), layer.output_units

    def _table(
        self, layer: Layer, features: Sequence[FeatureSignature]
    ) -> tuple[Table | None, int]:
        named = _own(layer, rasa_layers.ConcatenateSparseDenseFeatures)._tf_layers
        if layer.SPARSE_TO_DENSE not in named:
            return None, layer.output_units
        rows = next(each.units for each in features if each.is_sparse)
        dense = self._dense([_own(named[layer.SPARSE_TO_DENSE], layers.DenseForSparse)], rows)
        assert dense.bias
        before, after = (named.get(x) for x in (layer.SPARSE_DROPOUT, layer.DENSE_DROPOUT))
        return Table(
            dense.kernel, dense.bias, self.dropout(before), self.dropout(after)
        ), layer.output_units

    def _hidden(self, layer: Layer, width: int) -> tuple[Hidden, int]:
        parts, pairs = _own(layer, layers.Ffnn)._ffn_layers, []
        for dense, dropout in zip(parts[::2], parts[1::2]):
            pairs.append((self._dense([dense], width), self.dropout(dropout)))
            width = dense.units
        return Hidden(pairs), width

    def transformer(self, layer: Layer, width: int) -> Transformer:
        units, blocks = _own(layer, transformer.TransformerEncoder).units, []
        embedding, dropout = self._dense([layer._embedding], width), self.dropout(layer._dropout)
        for block in layer._enc_layers:
            heads = _own(
                _own(block, transformer.TransformerEncoderLayer)._mha,
                transformer.MultiHeadAttention,
            )
            norm, widen, first, narrow, second = block._ffn_layers
            relative = (heads.key_relative_embeddings, heads.value_relative_embeddings)
            attention = Attention(
                heads.num_heads,
                layer.unidirectional,
                self._dropout(heads.attention_dropout_rate),
                heads.relative_length - 1,
                *(None if x is None else self._weight(heads, [x]) for x in relative),
            )
            blocks.append(
                Block(
                    self._norm(block._layer_norm, units),
                    self._dense([heads._query_dense_layer], units),
                    self._dense([heads._key_dense_layer, heads._value_dense_layer], units),
                    attention,
                    self._dense([heads._output_dense_layer], units),
                    self._norm(norm, units),
                    self._dense([widen], units),
                    self._dense([narrow], widen.units),
                    tuple(map(self.dropout, (block._dropout, first, second))),
                )
            )
        return Transformer(embedding, dropout, blocks, self._norm(layer._layer_norm, units))

    def crf(self, layer: Layer, name: str) -> Crf:
        self._built(_own(layer, layers.CRF), layer.num_tags)
        transitions = self._weight(layer, [layer.transition_params], layer.transition_regularizer)
        return Crf(name, transitions, layer.scale_loss)

    def _embed(self, name: str, width: int) -> Dense:
        dense = self._dense(
            [_own(self._model._tf_layers[f"embed.{name}"], layers.Embed)._dense], width
        )
        self.embeddings.append(dense.kernel)
        return dense

    def _similarity(self, name: str, prefix: str) -> Similarity:
        kinds = layers.SingleLabelDotProductLoss, layers.MultiLabelDotProductLoss
        layer, margin = _own(self._model._tf_layers[f"loss.{name}"], *kinds), None
        if type(layer) is kinds[0] and layer._chosen_loss == layer._loss_margin:
            margin = Margin(layer.mu_pos, layer.mu_neg, layer.use_max_sim_neg, layer.neg_lambda)
        return Similarity(
            f"{prefix}loss",
            f"{prefix}acc",
            self._model.config[constants.EMBEDDING_DIMENSION],
            layer.num_neg,
            layer.similarity_type == constants.COSINE,
            layer.scale_loss,
            layer.constrain_similarities,
            margin,
            next(self._uses),
        )

    def _dense(self, joined: Sequence[Layer], width: int) -> Dense:
        kinds = keras.layers.Dense, layers.RandomlyConnectedDense, layers.DenseForSparse
        first, *_ = [self._built(_own(layer, *kinds), width) for layer in joined]
        if first.kernel.shape[0] != width or len({x.trainable for x in joined}) > 1:
            raise Unfamiliar(f"{first.name} does not fit the layers around it")
        masks = [getattr(layer, "kernel_mask", None) for layer in joined]
        kernel = self._weight(first, [x.kernel for x in joined], first.kernel_regularizer, masks)
        (self.tables if type(first) is layers.DenseForSparse else self.kernels).append(kernel)
        return Dense(kernel, self._weight(first, [first.bias]) if first.use_bias else None)

    def _norm(self, layer: Layer, width: int) -> Norm:
        self._built(_own(layer, keras.layers.LayerNormalization), width)
        return Norm(
            self._weight(layer, [layer.gamma]), self._weight(layer, [layer.beta]), layer.epsilon
        )

    def dropout(self, layer: Layer | None) -> Dropout | None:
        return layer and self._dropout(_own(layer, keras.layers.Dropout, layers.SparseDropout).rate)

    def _dropout(self, rate: float) -> Dropout | None:
        self._dropouts += rate > 0
        return Dropout(float(rate), next(self._uses)) if rate > 0 else None

    def _weight(
        self,
        layer: Layer,
        variables: Sequence[tf.Variable],
        regulariser: object = None,
        masks: Sequence[tf.Variable | None] = (None,),
        shape: tuple[int, ...] | None = None,
    ) -> Weight:
        l2 = float(regulariser.l2) if isinstance(regulariser, keras.regularizers.L2) else 0.0
        shape = shape or (*variables[0].shape[:-1], sum(x.shape[-1] for x in variables))
        weight = Weight(shape, l2, layer.trainable and variables[0].trainable)
        self.sources[weight] = list(map(Origin, variables, masks))
        return weight

    def _built(self, layer: Layer, width: int) -> Layer:
        if not layer.built:
            with tf.init_scope(), tf.name_scope(self._scopes[id(layer)]):
                layer.build(tf.TensorShape([None, None, width]))
        return layer

    def _name_scopes(self, parent: Layer, scope: str) -> None:
        """Those in which stock calls the layers. TensorBoard shows a variable by them."""
        for layer in parent._flatten_layers(include_self=False, recursive=False):
            self._scopes[id(layer)] = f"{scope}{layer.name}/"
            self._name_scopes(layer, self._scopes[id(layer)])


def _own(layer: Layer, *kinds: type) -> Layer:
    if type(layer) not in kinds:
        raise Unfamiliar(f"its layer {getattr(layer, 'name', layer)} is not Rasa's own")
    return layer
