"""What Rasa's `run_inference` gives for one of its own models, from the kernels and with no trace.

The one thing left out is the diagnostic data, such as attention weights.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Dict, Iterator

import numpy as np
import tensorflow as tf
from rasa.nlu.selectors.response_selector import DIET2DIET
from rasa.shared.nlu.constants import TEXT
from rasa.utils.tensorflow.constants import LABEL
from rasa.utils.tensorflow.model_data import RasaModelData
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.frameworks.rasa.data.attributes import attribute_of, attributes_of, dialogues_of
from hvd_rasa.frameworks.rasa.data.dataset import Examples
from hvd_rasa.frameworks.rasa.engines.native_ops import NativeOps, Value, Wiring
from hvd_rasa.frameworks.rasa.engines.weights import Weights
from hvd_rasa.frameworks.rasa.fit.task import label_data_of
from hvd_rasa.frameworks.rasa.models.diet import Diet
from hvd_rasa.frameworks.rasa.models.inputs import Picks, Sequences, Step
from hvd_rasa.frameworks.rasa.models.layers import Tagged
from hvd_rasa.frameworks.rasa.models.ops import Crf
from hvd_rasa.frameworks.rasa.models.ted import Dialogues, Ted
from hvd_rasa.kernels.crf import best_tags
from hvd_rasa.kernels.tiles import runs_of

Outputs = Dict[str, np.ndarray]  # Each has a row for every message or dialogue.


class Predictor:
    """Holds the weights that the model has now. Several threads may call it at once."""

    def __init__(self, model: RasaModel) -> None:
        table = Weights(model)
        self._model = table.read()
        self._weights = {x: table.values(x, lambda variable: variable) for x in table.sources}
        wirings = {}
        for kernel in table.kernels:
            runs, columns, rows = runs_of(table.connections(kernel).T)
            wirings[kernel] = Wiring(runs, runs, self._weights.pop(kernel)[rows, columns])
        flat = {x: y if x in table.tables else y.ravel() for x, y in self._weights.items()}
        self._ops = functools.partial(NativeOps, _step(0), flat, {}, wirings, None)
        self._loss = model._tf_layers.get(f"loss.{LABEL}")
        self._reads_last_token = isinstance(model, DIET2DIET)
        self._labels = self._embed_labels(Examples(label_data_of(model)))

    def run_inference(
        self, model_data: RasaModelData, batch_size: int = 1, output_keys_expected: object = None
    ) -> Outputs:
        """Each message is predicted as if alone. Dialogues go in stock's batches, since the padding
        of their texts can change the result."""
        examples, model = Examples(model_data), self._model
        if isinstance(model, Diet):
            return dict(self._of_messages(model, examples))
        data = dialogues_of(examples, None, model.has_max_history)
        embeddings = []
        for start in range(0, examples.count, batch_size):
            step = _step(min(start + batch_size, examples.count), start)
            rows, entities = self._of_dialogues(model, data, step)
            embeddings.append(rows)
        similarities, scores = zip(*map(self._compare, embeddings))
        return {
            "similarities": np.concatenate(similarities)[:, None],
            "scores": np.concatenate(scores)[:, None],
            **entities,  # Only the last dialogue's are ever read.
        }

    def _embed_labels(self, labels: Examples) -> np.ndarray | None:
        model, ops, step = self._model, self._ops(), _step(labels.count)
        picks = Picks(step.examples, step.examples)
        if isinstance(model, Ted):
            packed = [each.pack(attributes_of(labels), picks, step) for each in model.labels]
            return ops.rows(model.embed_labels(ops, packed)).array
        if not (head := model.classifier):
            return None
        attribute, together = attribute_of([labels], LABEL), np.zeros(labels.count, np.int64)
        words = head.labels.pack(attribute, picks._replace(whole=attribute.items), step, together)
        encoded = head.labels.sentences(ops, words)  # type: ignore[arg-type]
        return ops.rows(ops.dense(head.embed_label, encoded)).array

    def _of_messages(self, model: Diet, examples: Examples) -> Iterator[tuple[str, np.ndarray]]:
        ops, step, attribute = self._ops(), _step(examples.count), attribute_of([examples], TEXT)
        texts = Picks(attribute.items, step.examples)
        text = model.text.pack(attribute, texts, step, groups=step.examples)
        # With texts as labels, stock trains on the sentence's output and predicts from the last
        # token's.
        ends = text.sequences.at(text.ends.positions - self._reads_last_token)
        only = None if model.taggers else ends
        outputs = model.text.outputs(ops, text, model.text.inputs(ops, text), only)
        if head := model.classifier:
            sentences = outputs if only else ops.gather((outputs, ends.rows))
            embeddings = ops.rows(ops.dense(head.embed_text, sentences)).array
            yield "i_scores", self._compare(embeddings)[1]
        if model.taggers:
            tagged = Tagged.of(attribute.tokens, texts, text.sequences.starts)
            tokens, entities = ops.gather((outputs, tagged.rows)), np.zeros(0)
            for tagger in model.taggers:
                logits = model.logits(ops, tagger, tokens, entities)
                tags, of_crf = self._decode(tagger.crf, ops.rows(logits), tagged.sequences)
                entities = tags if tagger is model.taggers[0] else entities
                yield from of_crf.items()

    def _of_dialogues(self, model: Ted, data: Dialogues, step: Step) -> tuple[np.ndarray, Outputs]:
        """The embeddings of the latest turns, and the entities in those of them that have texts."""
        ops = self._ops()
        batch = replace(model, labels=[]).pack(data, step, np.arange(len(step.examples)))
        turns, tokens = model.turns(ops, batch)
        latest = batch.turns.starts + batch.turns.visible - 1
        sentences = turns if batch.latest else ops.gather((turns, latest))
        embeddings = ops.rows(ops.dense(model.embed_dialogue, sentences)).array
        if not (model.tagger and batch.entities):
            return embeddings, {}
        logits = ops.rows(model.logits(ops, batch.entities, turns, tokens))
        _, entities = self._decode(model.tagger[1], logits, batch.entities.tagged.sequences)
        return embeddings, entities

    def _compare(self, embeddings: np.ndarray) -> list[np.ndarray]:
        """The similarity to each label, and the confidence in it."""
        assert self._labels is not None
        pair = tf.constant(embeddings[:, None]), tf.constant(self._labels[None])
        found = self._loss.get_similarities_and_confidences_from_embeddings(*pair)
        return [x.numpy() for x in found]

    def _decode(self, layer: Crf, logits: Value, within: Sequences) -> tuple[np.ndarray, Outputs]:
        transitions = self._weights[layer.transitions]
        tags, scores = best_tags(logits.array, within.lengths, transitions)
        outputs = {}
        columns = {"ids": tags, "scores": confidences(scores, tags, within.lengths, transitions)}
        for kind, values in columns.items():
            # As in stock, there is a place for the sentence too.
            padded = np.zeros((len(within.lengths), within.longest + 1), values.dtype)
            padded[within.owners, within.positions] = values
            outputs[f"e_{layer.name}_{kind}"] = padded
        return tags, outputs


def confidences(
    scores: np.ndarray, tags: np.ndarray, lengths: np.ndarray, transitions: np.ndarray
) -> np.ndarray:
    """Rasa's confidence in each token's tag, from the `scores` of the best way to each tag.

    It means to take the best tag's share of the ways to the tag that follows. But before the last
    two tokens, it takes for that tag the next token's confidence, rounded down. So it matters
    whether a confidence is exactly 1, and only TensorFlow's softmax rounds as stock's does.
    """
    found, ends = np.zeros(len(tags), np.float32), lengths.cumsum()
    for back in range(1, lengths.max(initial=0) + 1):
        rows = ends[lengths >= back] - back
        ways = scores[rows]
        if back > 1:
            following = tags[rows + 1] if back == 2 else found[rows + 1].astype(np.int64)
            ways += transitions[:, following].T
        found[rows] = tf.nn.softmax(ways).numpy().max(axis=1)
        # On some processors, a row is rounded by its place among all tags' rows.
        for at in np.flatnonzero(found[rows] > 1 - 1e-6) if back > 1 else ():
            shares = tf.raw_ops.Softmax(logits=scores[rows[at]] + transitions.T)
            found[rows[at]] = shares.numpy()[following[at]].max()
    return found


def _step(end: int, start: int = 0) -> Step:
    return Step(np.arange(start, end), 0, training=False)
