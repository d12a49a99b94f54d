"""The layers that DIET and TED share: from a text's features, through the Transformer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvd_rasa.batching.ragged import Spans, Sparse
from hvd_rasa.frameworks.rasa.models.inputs import (
    Attribute,
    Matrix,
    Picks,
    Queries,
    Sequences,
    Size,
    Step,
)
from hvd_rasa.frameworks.rasa.models.ops import (
    Array,
    Attention,
    Dense,
    Dropout,
    Lookup,
    Norm,
    Ops,
    Table,
    Tensor,
    Weight,
)
from hvd_rasa.kernels.draws import uniform


@dataclass(frozen=True)
class Hidden:
    """Rasa's `Ffnn`, which may have no layers."""

    layers: list[tuple[Dense, Dropout | None]]

    def __call__(self, ops: Ops, x: Tensor, slots: Array) -> Tensor:
        for dense, dropout in self.layers:
            x = ops.gelu(ops.dense(dense, x), dropout, slots)
        return x


class Given(NamedTuple):
    """Dense features."""

    rows: np.ndarray


class Features(NamedTuple):
    """Rows of an attribute's matrices: those of its tokens, or those of its sentences."""

    parts: list[Lookup | Given]
    slots: np.ndarray

    @classmethod
    def of(cls, table: Table | None, matrices: list[Matrix], picks: Picks) -> Features:
        parts: list[Lookup | Given] = []
        for matrix in matrices:
            if isinstance(matrix, Sparse):
                assert table
                parts.append(Lookup(table, matrix, picks))
            else:
                parts.append(Given(matrix[picks.chosen]))
        return cls(parts, picks.own)


def embed(ops: Ops, features: Features) -> Tensor:
    """Sparse features go through the table, and dense ones are put beside them as they are."""
    return ops.join(
        [
            ops.constant(part.rows) if isinstance(part, Given) else ops.look_up(part)
            for part in features.parts
        ]
    )


class Words(NamedTuple):
    tokens: Features
    sentences: Features
    owners: np.ndarray  # The text of each token.
    texts: Size
    # Stock unifies its padding too, and so adds some of that to each shorter text. For those rows:
    padding: np.ndarray | None = None  # No token.
    padding_slots: np.ndarray | None = None
    padding_owners: np.ndarray | None = None


@dataclass(frozen=True)
class Combiner:
    """Rasa's `RasaFeatureCombiningLayer`. Only a label may lack tokens or a sentence."""

    token_table: Table | None
    sentence_table: Table | None
    # They bring tokens and sentences to one width, if those differ.
    unifiers: tuple[Hidden, Hidden] | None

    def pack(
        self, attribute: Attribute, texts: Picks, groups: np.ndarray | None, is_bag: bool
    ) -> Words:
        """`groups` tells apart the texts that stock pads together, unless it is all of them."""
        lengths = attribute.tokens.sizes[texts.whole]
        words = Words(
            Features.of(self.token_table, attribute.by_token, texts.parts(attribute.tokens)),
            Features.of(self.sentence_table, attribute.by_sentence, texts),
            np.arange(len(texts.own)).repeat(lengths[texts.own]),
            Size(len(texts.own)),
        )
        if not self.unifiers:
            return words
        groups = np.zeros_like(lengths) if groups is None else groups
        longest = np.zeros(groups.max(initial=0) + 1, np.int64)
        np.maximum.at(longest, groups, lengths)
        missing = longest[groups] - lengths
        padding = Sequences.of(missing if is_bag else np.minimum(missing, 1), texts.own)
        return words._replace(
            padding=np.full_like(padding.slots, -1),
            padding_slots=padding.slots + lengths.sum(),
            padding_owners=padding.owners,
        )

    def __call__(self, ops: Ops, words: Words) -> tuple[Tensor, Tensor]:
        """The rows of the tokens and of the sentences. Either is None if it has no features."""
        tokens, sentences = (
            embed(ops, x) if x.parts else None for x in (words.tokens, words.sentences)
        )
        if not self.unifiers:
            return tokens, sentences
        of_tokens, of_sentences = self.unifiers
        padding = of_tokens(ops, ops.gather((tokens, words.padding)), words.padding_slots)
        return of_tokens(ops, tokens, words.tokens.slots), ops.add(
            of_sentences(ops, sentences, words.sentences.slots),
            ops.add_up(padding, words.padding_owners, words.texts),
        )


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    query: Dense
    key_and_value: Dense
    attention: Attention
    output: Dense
    norm: Norm
    widen: Dense
    narrow: Dense
    dropouts: tuple[Dropout | None, ...]  # After `output`, `widen` and `narrow`.

    def __call__(self, ops: Ops, x: Tensor, within: Sequences, only: Queries | None) -> Tensor:
        normal, slots = ops.norm(self.attention_norm, x), (only or within).slots
        if only:
            x = ops.gather((x, only.rows))
            queries = ops.dense(self.query, ops.gather((normal, only.rows)))
            keys = ops.dense(self.key_and_value, normal)
        else:
            queries, keys = ops.each_dense([self.query, self.key_and_value], normal)
        mixed = ops.attend(self.attention, queries, keys, within, only)
        x = ops.dropout(ops.dense(self.output, mixed), self.dropouts[0], slots, plus=x)
        wide = ops.gelu(ops.dense(self.widen, ops.norm(self.norm, x)), self.dropouts[1], slots)
        return ops.dropout(ops.dense(self.narrow, wide), self.dropouts[2], slots, plus=x)


@dataclass(frozen=True)
class Transformer:
    embedding: Dense
    dropout: Dropout | None
    blocks: list[Block]
    norm: Norm

    def __call__(self, ops: Ops, x: Tensor, within: Sequences, only: Queries | None) -> Tensor:
        """Giving `only` one row of each sequence saves five sixths of the last block."""
        x = ops.positioned(ops.dense(self.embedding, x), within.positions)
        x = ops.dropout(x, self.dropout, within.slots)
        for block in self.blocks:
            x = block(ops, x, within, only if block is self.blocks[-1] else None)
        return ops.norm(self.norm, x)


class Text(NamedTuple):
    """Sequences that each have a text's tokens, and then its sentence."""

    words: Words
    sequences: Sequences
    # For each row, one of the two is -1.
    token_rows: np.ndarray
    sentence_rows: np.ndarray
    ends: Queries
    masking: Masking | None = None


class Masking(NamedTuple):
    """For each row of a text, what a masked language model sees. Two of the three are -1."""

    kept_rows: np.ndarray
    vector_rows: np.ndarray
    donor_rows: np.ndarray
    donors: Text


@dataclass(frozen=True)
class Mask:
    """Rasa's `InputMask`."""

    vector: Weight
    use: int

    def draws(self, step: Step, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of the whole batch's tokens are masked, and three more numbers for each."""
        draws = uniform(step.key_for(self.use), np.arange(tokens), 4)
        return draws[:, 0] >= 0.85, draws[:, 1:]


@dataclass(frozen=True)
class TextEncoder:
    """Rasa's `RasaSequenceLayer`."""

    combiner: Combiner
    hidden: Hidden
    mask: Mask | None
    transformer: Transformer | None
    is_random: bool  # In training.

    def pack(
        self, attribute: Attribute, texts: Picks, step: Step, groups: np.ndarray | None = None
    ) -> Text:
        words = self.combiner.pack(attribute, texts, groups, is_bag=False)
        lengths = attribute.tokens.sizes[texts.whole]
        rows = Sequences.of(lengths + 1, texts.own)
        ends = rows.at(rows.lengths - 1)
        token_rows = np.arange(len(rows.owners)) - rows.owners
        sentence_rows = np.full_like(token_rows, -1)
        token_rows[ends.rows], sentence_rows[ends.rows] = -1, np.arange(len(ends.rows))
        text = Text(words, rows, token_rows, sentence_rows, ends)
        if not (self.mask and step.training):
            return text

        # Of the masked tokens, 70% become the mask's vector, and 10% another token of the batch.
        is_masked, draws = self.mask.draws(step, lengths.sum())
        masked = np.flatnonzero(token_rows >= 0)[is_masked[words.tokens.slots]]
        kind, which, where = draws[words.tokens.slots[token_rows[masked]]].T
        is_swapped = (kind >= 0.7) & (kind < 0.8)
        givers = (which[is_swapped] * len(lengths)).astype(np.int64)
        donors = self.pack(
            attribute, texts._replace(own=givers), step._replace(training=False), groups
        )
        kept_rows, (vector_rows, donor_rows) = (
            np.arange(len(token_rows)),
            np.full((2, len(token_rows)), -1),
        )
        kept_rows[masked[kind < 0.8]], vector_rows[masked[kind < 0.7]] = -1, 0
        donor_rows[masked[is_swapped]] = (
            donors.sequences.starts + where[is_swapped] * lengths[givers]
        )
        return text._replace(masking=Masking(kept_rows, vector_rows, donor_rows, donors))

    def inputs(self, ops: Ops, text: Text) -> Tensor:
        tokens, sentences = self.combiner(ops, text.words)
        rows = ops.gather((tokens, text.token_rows), (sentences, text.sentence_rows))
        return self.hidden(ops, rows, text.sequences.slots)

    def outputs(self, ops: Ops, text: Text, x: Tensor, only: Queries | None) -> Tensor:
        """From the `inputs`: all rows, or `only` one of each text."""
        if self.mask and (masking := text.masking):
            x = ops.gather(
                (x, masking.kept_rows),
                (ops.weight(self.mask.vector), masking.vector_rows),
                (ops.fixed(self.inputs(ops, masking.donors)), masking.donor_rows),
            )
        if not self.transformer:
            return ops.gather((x, only.rows)) if only else x
        x = self.transformer(ops, x, text.sequences, only)
        return ops.gelu(x, None, (only or text.sequences).slots)

    def sentences(self, ops: Ops, text: Text) -> Tensor:
        return self.outputs(ops, text, self.inputs(ops, text), text.ends)


class Tagged(NamedTuple):
    """Texts whose entities are learnt."""

    sequences: Sequences  # Of the tokens alone.
    rows: np.ndarray  # Where those are among the encoder's outputs.
    slots: np.ndarray  # For each text.

    @classmethod
    def of(cls, tokens: Spans, texts: Picks, starts: np.ndarray) -> Tagged:
        """`starts` says where each own text begins among the encoder's outputs."""
        sequences = Sequences.of(tokens.sizes[texts.whole], texts.own)
        return cls(sequences, starts[sequences.owners] + sequences.positions, texts.own)
