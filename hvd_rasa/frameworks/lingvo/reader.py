"""Reads the task's input on one rank, and finds again the place where an earlier job stopped."""

from __future__ import annotations

import contextlib
import secrets
import zlib
from typing import Iterator, NamedTuple

import numpy as np
from lingvo import compat as tf
from lingvo.core import hyperparams, py_utils

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo import records
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.patching import installed, replaced


class InputPosition(NamedTuple):
    seed: int = 0  # Decides the order. As in Lingvo, 0 asks for a random one.
    examples: int = 0  # Not batches, since a job may resume with another batch size.
    # Checksums of all that decides the order, and of the batch sizes. They are 0 if unknown.
    order: int = 0
    limits: int = 0


class Reader:
    def __init__(self, params: hyperparams.Params, start: InputPosition) -> None:
        own_seed = params.file_random_seed if "file_random_seed" in params else 0
        seed, sources = (
            own_seed or start.seed or 1 + secrets.randbelow(2**31 - 1),
            records.Sources(),
        )
        graph = tf.Graph()
        graph.seed = seed  # For the draws of the task's own input code.
        # Lingvo's readers of files work only in a graph of their own.
        with _explained(), graph.as_default(), replaced(py_utils, "IsEagerMode", lambda: False):
            py_utils.GetOrCreateGlobalStepVar()
            with installed([records.repeatable_reading(seed, sources)]):
                source = params.Instantiate()
                self._fetches = dict(source.GetPreprocessedInputBatch().FlattenItems())
            self._session = tf.Session(config=tf.config_pb2.ConfigProto(device_count={"GPU": 0}))
            self._session.run([tf.global_variables_initializer(), tf.tables_initializer()])
            self._session.run(tf.get_collection(records.INITIALIZERS))
            source.Initialize(self._session)
            self._next = self._session.run(self._fetches)
        sums = (zlib.crc32(repr(x).encode()) for x in ([seed, sources.order], sources.limits))
        self.position, self._start, self._sources = InputPosition(seed, 0, *sums), start, sources

    @property
    def is_other_input(self) -> bool:
        """Than that of the checkpoint."""
        return self._start.order not in (0, self.position.order)

    def peek(self) -> dict[str, np.ndarray]:
        """The next batch, without its rows of zero weight or members that are not per example."""
        if self._next is None:
            self._next = self._fetch()
        return _rows_of(self._next, self._next["weights"].any(axis=1))

    def take(self) -> dict[str, np.ndarray]:
        batch = self.peek()
        self._skip()
        return batch

    def catch_up(self) -> None:
        """Reads again what earlier jobs read, so that no checkpoint holds the shuffling buffer."""
        start, sources = self._start, self._sources
        if self.is_other_input:
            logger.info("The input's files or order have changed, so it is read from its start")
        if self.is_other_input or not start.examples:
            if sources.unrepeatable:
                logger.info(f"With {sources.unrepeatable}, a later job cannot resume this input")
            return
        cause = sources.unrepeatable and f"with {sources.unrepeatable} its order varies"
        if sum(map(len, sources.limits)) > 1 and start.limits not in (0, self.position.limits):
            cause = "with several buckets or patterns its order depends on the batch size"
        if cause:
            raise HvdRasaError(
                f"The input cannot go on where the checkpoint left it, since {cause}. To read it "
                "from its start, give input.file_random_seed a new value."
            )
        logger.info(f"Skipping the {counted(start.examples, 'example')} that were read before")
        while self.position.examples < start.examples:
            self._skip(start.examples - self.position.examples)

    def _skip(self, most: int | None = None) -> None:
        """With another batch size than before, the first batch is what is left of one."""
        batch = self._next or self._fetch()
        rows = len(batch["weights"][:most])
        rest = _rows_of(batch, np.arange(len(batch["weights"])) >= rows)
        self._next = rest if len(rest["weights"]) else None
        self.position = self.position._replace(examples=self.position.examples + rows)

    def _fetch(self) -> dict[str, np.ndarray]:
        with _explained():
            return self._session.run(self._fetches)


def _rows_of(batch: dict[str, np.ndarray], kept: np.ndarray) -> dict[str, np.ndarray]:
    return {key: x[kept] for key, x in batch.items() if np.shape(x)[:1] == kept.shape}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except tf.errors.OutOfRangeError:
        raise HvdRasaError(
            "The task's input has ended, or has no example that fits its bucket_upper_bound."
        ) from None
    except tf.errors.OpError as error:
        cause = error.message.strip().splitlines()[0]
        raise HvdRasaError(f"The task's input cannot be read: {cause}") from None
