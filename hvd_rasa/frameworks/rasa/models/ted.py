"""TED (Vlasov et al., 2019), which is also the model of UnexpecTEDIntentPolicy.

Each turn of a dialogue is encoded from what the user and the bot did, and from its slots and the
like. A Transformer reads the turns, and its output is to be similar to the next action. With a
`max_history` it reads them backwards, and only the latest turn has a label. Otherwise each has one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvd_rasa.batching.ragged import Spans
from hvd_rasa.frameworks.rasa.models.inputs import (
    Attribute,
    Picks,
    Queries,
    Sequences,
    Step,
    share_of_labels,
)
from hvd_rasa.frameworks.rasa.models.layers import (
    Features,
    Hidden,
    Tagged,
    Text,
    TextEncoder,
    Transformer,
    embed,
)
from hvd_rasa.frameworks.rasa.models.losses import Encoded, Likelihoods, Part, Similarity, Term
from hvd_rasa.frameworks.rasa.models.ops import Crf, Dense, Ops, Table, Tensor


@dataclass(frozen=True)
class Dialogues:
    turns: Spans
    attributes: dict[str, Attribute]  # Those of the labels have names that begin with "label".
    label_count: int
    label_ids: np.ndarray  # Of each dialogue, or of each turn. A set of labels is padded with -1.
    is_tagged: np.ndarray  # For each turn, whether its text's entities are learnt.
    tags: np.ndarray
    tag_spans: Spans  # For each turn.


class Present(NamedTuple):
    """An attribute, in the turns or labels that have it."""

    features: Features | Text
    distinct_rows: np.ndarray | None  # For each that has it: its text, which others may share.
    slots: np.ndarray
    rows: np.ndarray  # For each turn or label: its place among those.


@dataclass(frozen=True)
class Input:
    name: str
    layer: TextEncoder | Table | None
    hidden: Hidden

    def pack(self, attributes: dict[str, Attribute], turns: Picks, step: Step) -> Present:
        attribute = attributes[self.name]
        items = np.where(turns.whole < 0, -1, attribute.items[turns.whole])
        present, rows = Picks(items, turns.own).where(items >= 0)
        if not isinstance(self.layer, TextEncoder):
            features = Features.of(self.layer, attribute.by_sentence, present)
            return Present(features, None, present.own, rows)
        # Dialogues overlap, and so repeat their texts. Without dropout, each is encoded only once.
        is_random = self.layer.is_random and step.training
        keys = present.own if is_random else present.chosen
        _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
        text = self.layer.pack(attribute, present._replace(own=present.own[firsts]), step)
        return Present(text, copies, present.own, rows)

    def __call__(self, ops: Ops, present: Present, tokens_too: bool) -> tuple[Tensor, Tensor]:
        """A row for each that has the attribute, and if asked, those of all the texts' tokens."""
        features, tokens = present.features, None
        if isinstance(features, Features):
            return self.hidden(ops, embed(ops, features), present.slots), None
        assert isinstance(self.layer, TextEncoder)
        if tokens_too:
            tokens = self.layer.outputs(ops, features, self.layer.inputs(ops, features), None)
            sentences = ops.gather((tokens, features.ends.rows))
        else:
            sentences = self.layer.sentences(ops, features)
        return self.hidden(
            ops, ops.gather((sentences, present.distinct_rows)), present.slots
        ), tokens


class Entities(NamedTuple):
    tagged: Tagged
    tags: np.ndarray
    turn_rows: np.ndarray  # For each token, its turn among the Transformer's outputs.


class TedBatch(NamedTuple):
    inputs: list[list[Present]]
    turns: Sequences
    latest: Queries | None
    slots: np.ndarray
    labels: list[Present]
    label_slots: np.ndarray
    entities: Entities | None


@dataclass(frozen=True)
class Ted:
    # The groups lie side by side. A group, such as the intent and the text, is added up.
    inputs: list[list[Input]]
    transformer: Transformer | None
    has_max_history: bool
    embed_dialogue: Dense
    labels: list[Input]
    embed_label: Dense
    loss: Similarity
    has_label_sets: bool  # UnexpecTED's labels are all the intents that may come next.
    tagger: tuple[Dense, Crf] | None

    def pack(self, data: Dialogues, step: Step, own: np.ndarray) -> TedBatch:
        """`own` are the places in the whole batch of this micro-batch's dialogues."""
        whole, lengths = self._turns(data, step)
        sequences = Sequences.of(lengths, own)._replace(
            visible=data.turns.sizes[step.examples[own]]
        )
        turns = Picks(whole, sequences.slots)
        inputs = [
            [each.pack(data.attributes, turns, step) for each in group] for group in self.inputs
        ]
        latest = sequences.at(np.zeros_like(own)) if self.has_max_history else None
        slots, count = (own, len(lengths)) if latest else (sequences.slots, len(whole))
        labels = Picks(np.arange(data.label_count), share_of_labels(data.label_count, step, own))
        of_labels = [each.pack(data.attributes, labels, step) for each in self.labels]
        batch = TedBatch(inputs, sequences, latest, slots, of_labels, count + labels.own, None)
        if not self.tagger:
            return batch

        said = inputs[0][[each.name for each in self.inputs[0]].index("text")]
        assert isinstance(said.features, Text) and said.distinct_rows is not None
        tagged, places = turns.where(data.is_tagged[whole] & (whole >= 0))
        rows = np.flatnonzero(places >= 0)
        starts = said.features.sequences.starts[said.distinct_rows[said.rows[rows]]]
        texts = Tagged.of(data.tag_spans, tagged, starts)
        turn_rows = (sequences.owners[rows] if latest else rows)[texts.sequences.owners]
        tags = data.tags[data.tag_spans.elements(tagged.chosen)]
        return batch._replace(entities=Entities(texts, tags, turn_rows))

    def encode(self, ops: Ops, batch: TedBatch) -> Encoded:
        x, tokens = self.turns(ops, batch)
        labels = self.embed_labels(ops, batch.labels)
        encoded = {
            "label": [
                (self.loss.prepare(ops, ops.dense(self.embed_dialogue, x)), batch.slots),
                (self.loss.prepare(ops, labels), batch.label_slots),
            ]
        }
        if self.tagger and batch.entities:
            crf, (texts, tags, _) = self.tagger[1], batch.entities
            logits = self.logits(ops, batch.entities, x, tokens)
            encoded[crf.name] = [(ops.likelihood(crf, logits, tags, texts.sequences), texts.slots)]
        return encoded

    def turns(self, ops: Ops, batch: TedBatch) -> tuple[Tensor, Tensor]:
        """The output for each turn that has a label, and the tokens that the tagger reads."""
        groups = [_sum(ops, *each, bool(batch.entities)) for each in zip(self.inputs, batch.inputs)]
        x, (_, tokens) = ops.join([rows for rows, _ in groups]), groups[0]
        if self.transformer:
            x = self.transformer(ops, x, batch.turns, batch.latest)
        elif batch.latest:
            x = ops.gather((x, batch.latest.rows))
        return ops.gelu(x, None, batch.slots), tokens

    def embed_labels(self, ops: Ops, labels: list[Present]) -> Tensor:
        return ops.dense(self.embed_label, _sum(ops, self.labels, labels, False)[0])

    def logits(self, ops: Ops, entities: Entities, turns: Tensor, tokens: Tensor) -> Tensor:
        assert self.tagger
        seen = [ops.gather((tokens, entities.tagged.rows)), ops.gather((turns, entities.turn_rows))]
        return ops.dense(self.tagger[0], ops.join(seen))

    def terms(self, data: Dialogues, step: Step, part: Part) -> dict[str, Term]:
        terms: dict[str, Term] = {}
        if self.tagger:
            count = data.is_tagged[data.turns.elements(step.examples)].sum()
            terms[self.tagger[1].name] = Likelihoods.of(self.tagger[1], count, part)
        if self.has_label_sets:
            ids = data.label_ids[step.examples]
            return {**terms, "label": self.loss.label_sets(step, part, ids, data.label_count)}
        if self.has_max_history:
            ids, weights = data.label_ids[step.examples, 0], None
        else:  # The loss is averaged within each dialogue first.
            whole, lengths = self._turns(data, step)
            ids, sizes = (
                np.where(whole < 0, 0, data.label_ids[whole, 0]),
                data.turns.sizes[step.examples],
            )
            weights = (whole >= 0) / (sizes * len(sizes)).repeat(lengths)
        all_ids = np.arange(data.label_count)
        terms["label"] = self.loss.ranking(
            step, part, ids, len(ids) + ids, all_ids, len(ids), weights
        )
        return terms

    def _turns(self, data: Dialogues, step: Step) -> tuple[np.ndarray, np.ndarray]:
        """The turn in each of the Transformer's rows for the whole batch, and their lengths."""
        lengths = data.turns.sizes[step.examples]
        if self.has_max_history:
            return data.turns.elements(step.examples[::-1])[::-1], lengths
        # Stock draws negatives from the padding too, so that is encoded.
        positions, starts = np.arange(lengths.max()), data.turns.starts[step.examples, None]
        padded = np.where(positions < lengths[:, None], starts + positions, -1)
        return padded.ravel(), np.full_like(lengths, len(positions))


def _sum(
    ops: Ops, group: list[Input], packed: list[Present], has_tagger: bool
) -> tuple[Tensor, Tensor]:
    """A row for each turn or label, and the tokens of the user's texts if a tagger needs them."""
    results = [each(ops, x, has_tagger and each.name == "text") for each, x in zip(group, packed)]
    rows = ops.gather(*((result, x.rows) for (result, _), x in zip(results, packed)))
    return rows, next((tokens for _, tokens in results if tokens is not None), None)
