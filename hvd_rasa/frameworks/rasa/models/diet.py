"""DIET (Bunk et al., 2020), which is also the model of ResponseSelector.

A Transformer encodes a message's tokens and, after them, its sentence. The sentence's output is
to be similar to the message's label, CRFs tag the tokens' outputs with entities, and a masked
language model may predict hidden tokens.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvd_rasa.frameworks.rasa.models.inputs import Attribute, Picks, Step, share_of_labels
from hvd_rasa.frameworks.rasa.models.layers import (
    Combiner,
    Hidden,
    Tagged,
    Text,
    TextEncoder,
    Words,
)
from hvd_rasa.frameworks.rasa.models.losses import Encoded, Likelihoods, Part, Similarity, Term
from hvd_rasa.frameworks.rasa.models.ops import Crf, Dense, Ops, Tensor


@dataclass(frozen=True)
class Messages:
    text: Attribute
    tags: dict[str, np.ndarray]  # Of each example's tokens, by "entity", "role" or "group".
    label_ids: np.ndarray
    # It has each example's own label, and after those, each of all the labels.
    labels: Attribute | None

    @property
    def label_count(self) -> int:
        return len(self.labels.items) - len(self.text.items) if self.labels else 0


@dataclass(frozen=True)
class BagOfWords:
    """Encodes labels, unless they are responses with `use_text_as_label`."""

    combiner: Combiner
    hidden: Hidden

    def pack(self, attribute: Attribute, labels: Picks, step: Step, groups: np.ndarray) -> Words:
        return self.combiner.pack(attribute, labels, groups, is_bag=True)

    def sentences(self, ops: Ops, words: Words) -> Tensor:
        tokens, bag = self.combiner(ops, words)
        if tokens is not None:
            summed = ops.add_up(tokens, words.owners, words.texts)
            bag = summed if bag is None else ops.add(bag, summed)
        return self.hidden(ops, bag, words.sentences.slots)


@dataclass(frozen=True)
class Classifier:
    labels: BagOfWords | TextEncoder
    embed_text: Dense
    embed_label: Dense
    loss: Similarity


@dataclass(frozen=True)
class Tagger:
    embed_entity: Dense | None  # Roles and groups also see each token's entity.
    logits: Dense
    crf: Crf


@dataclass(frozen=True)
class LanguageModel:
    embed_guess: Dense
    embed_truth: Dense
    loss: Similarity


class Guesses(NamedTuple):
    """The masked tokens."""

    rows: np.ndarray
    slots: np.ndarray
    truth_slots: np.ndarray


class DietBatch(NamedTuple):
    text: Text
    slots: np.ndarray
    labels: Words | Text | None
    label_slots: np.ndarray | None
    tagged: Tagged | None
    tags: list[np.ndarray]
    guesses: Guesses | None


@dataclass(frozen=True)
class Diet:
    text: TextEncoder
    classifier: Classifier | None
    taggers: list[Tagger]
    language_model: LanguageModel | None

    def pack(self, data: Messages, step: Step, own: np.ndarray) -> DietBatch:
        """`own` are the places in the whole batch of this micro-batch's examples."""
        count, texts = len(step.examples), Picks(data.text.items[step.examples], own)
        text = self.text.pack(data.text, texts, step)
        batch = DietBatch(text, own, None, None, None, [], None)
        if self.classifier and data.labels:
            # A label is encoded apart for each example, as in stock, since dropout may differ.
            of_all = len(data.text.items) + np.arange(data.label_count)
            wanted = np.concatenate([step.examples, of_all])
            mine = np.concatenate([own, count + share_of_labels(data.label_count, step, own)])
            groups = (np.arange(len(wanted)) >= count).astype(np.int64)
            picks = Picks(data.labels.items[wanted], mine)
            labels = self.classifier.labels.pack(data.labels, picks, step, groups)
            batch = batch._replace(labels=labels, label_slots=count + mine)
        if self.taggers:
            tokens = data.text.tokens.elements(texts.chosen)
            batch = batch._replace(
                tagged=Tagged.of(data.text.tokens, texts, text.sequences.starts),
                tags=[data.tags[each.crf.name][tokens] for each in self.taggers],
            )
        if self.language_model and step.training:
            guessed, places = texts.parts(data.text.tokens).where(self._guessed(data, step))
            rows = np.flatnonzero(text.token_rows >= 0)[places >= 0]
            batch = batch._replace(
                guesses=Guesses(rows, guessed.own, guessed.own + len(guessed.whole))
            )
        return batch

    def encode(self, ops: Ops, batch: DietBatch) -> Encoded:
        text, encoded = batch.text, {}
        inputs = self.text.inputs(ops, text)
        only = None if batch.tagged or batch.guesses else text.ends
        outputs = self.text.outputs(ops, text, inputs, only)

        if head := self.classifier:
            sentences = outputs if only else ops.gather((outputs, text.ends.rows))
            labels = head.labels.sentences(ops, batch.labels)  # type: ignore[arg-type]
            encoded["label"] = [
                (head.loss.prepare(ops, ops.dense(head.embed_text, sentences)), batch.slots),
                (head.loss.prepare(ops, ops.dense(head.embed_label, labels)), batch.label_slots),
            ]

        if tagged := batch.tagged:
            tokens = ops.gather((outputs, tagged.rows))
            for tagger, tags in zip(self.taggers, batch.tags):
                logits = self.logits(ops, tagger, tokens, batch.tags[0])
                likelihoods = ops.likelihood(tagger.crf, logits, tags, tagged.sequences)
                encoded[tagger.crf.name] = [(likelihoods, tagged.slots)]

        if (model := self.language_model) and (guesses := batch.guesses):
            guess = ops.dense(model.embed_guess, ops.gather((outputs, guesses.rows)))
            truth = ops.dense(model.embed_truth, ops.gather((inputs, guesses.rows)))
            encoded["mask"] = [
                (model.loss.prepare(ops, guess), guesses.slots),
                (model.loss.prepare(ops, truth), guesses.truth_slots),
            ]
        return encoded

    def terms(self, data: Messages, step: Step, part: Part) -> dict[str, Term]:
        count = len(step.examples)
        terms: dict[str, Term] = {
            x.crf.name: Likelihoods.of(x.crf, count, part) for x in self.taggers
        }
        if self.classifier:
            ids, all_ids = data.label_ids[step.examples], np.arange(data.label_count)
            positives = count + np.arange(count)
            terms["label"] = self.classifier.loss.ranking(
                step, part, ids, positives, all_ids, 2 * count
            )
        if self.language_model and step.training:
            assert data.text.identities is not None
            tokens = data.text.tokens.elements(data.text.items[step.examples])
            ids = data.text.identities[tokens[self._guessed(data, step)]]
            truths = len(ids) + np.arange(len(ids))
            terms["mask"] = self.language_model.loss.ranking(step, part, ids, truths, ids, len(ids))
        return terms

    def logits(self, ops: Ops, tagger: Tagger, tokens: Tensor, entities: np.ndarray) -> Tensor:
        if embed := tagger.embed_entity:
            known = ops.dense(embed, ops.one_hot(entities, embed.kernel.shape[0]))
            tokens = ops.join([tokens, known])
        return ops.dense(tagger.logits, tokens)

    def _guessed(self, data: Messages, step: Step) -> np.ndarray:
        """For each token of the whole batch. If none is masked, stock takes the first."""
        assert self.text.mask
        count = data.text.tokens.sizes[data.text.items[step.examples]].sum()
        is_guessed, _ = self.text.mask.draws(step, count)
        is_guessed[:1] |= not is_guessed.any()
        return is_guessed
