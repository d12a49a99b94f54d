"""`tensorflow_asr test` on all ranks: each runs stock's command on some of stock's batches."""

from __future__ import annotations

import builtins
import contextlib
import io
import itertools
import os
import tempfile
from pathlib import Path
from typing import Callable, Mapping, Sequence

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow_asr import datasets
from tensorflow_asr.callbacks import PredictLogger
from tensorflow_asr.configs import DatasetConfig
from tensorflow_asr.models.base_model import BaseModel
from tensorflow_asr.schemas import TrainData
from tensorflow_asr.scripts import test
from tensorflow_asr.tokenizers import Tokenizer
from tensorflow_asr.utils import app_util, env_util

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.data.corpus import Batch
from hvd_rasa.frameworks.asr.project import build_quickly
from hvd_rasa.frameworks.asr.step.program import SpeechPass
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.files import whole_file
from hvd_rasa.util.patching import Patch, installed

_DECIDING = "deciding whether to decode"
_Tokens = Mapping[str, tf.Tensor]  # Of the labels, and of each search.


def score(flags: Mapping[str, object], batch_size: int) -> None:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        if world().rank:
            flags = {**flags, "outputdir": scratch}
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        share = _Share(batch_size, os.path.join(scratch, "share"))
        patches = [
            Patch(env_util, "setup_strategy", lambda stock, **_: None),
            Patch(datasets, "get", share.dataset),
            Patch(tf.data.Dataset, "map", _in_order),
            Patch(builtins, "input", _ask),
            Patch(BaseModel, "predict", share.predict),
            Patch(BaseModel, "make", build_quickly),
            Patch(BaseModel, "summary", lambda stock, model: None),
            Patch(app_util, "evaluate_hypotheses", share.evaluate),
        ]
        with installed(patches):
            test.main(**flags)


class _Share:
    def __init__(self, batch_size: int, path: str) -> None:
        self._batch_size, self._path, self._has_decided = batch_size, Path(path), False

    def dataset(
        self,
        stock: Callable[..., datasets.ASRDataset],
        tokenizer: Tokenizer,
        dataset_config: DatasetConfig,
        dataset_type: str,
    ) -> datasets.ASRDataset:
        """Stock takes each line's path from the manifests, so all types are read from those."""
        dataset_config.shuffle = dataset_config.indefinite = False
        dataset = stock(tokenizer, dataset_config, "slice")
        dataset.read_entries()
        if not len(dataset.entries):
            raise HvdRasaError(f"The test dataset {dataset_config.name} has no clips.")
        world().require_same("reading the test clips", clips=len(dataset.entries))
        # The batches stay stock's, since a clip's transcript depends on its batch's padding.
        self._owners = np.arange(len(dataset.entries)) // self._batch_size % world().size
        dataset.entries = dataset.entries[self._owners == world().rank]
        dataset.total_steps = dataset.num_entries = len(dataset.entries)
        dataset.read_entries, self._has_decided = lambda: None, False
        return dataset

    def predict(
        self,
        stock: Callable[..., object],
        model: BaseModel,
        batches: tf.data.Dataset | None,
        verbose: int,
        callbacks: Sequence[PredictLogger],
    ) -> None:
        (writer,), self._has_decided = callbacks, True
        if not world().broadcast(_DECIDING, True):
            return
        if world().rank == 0:
            clips, ranks = counted(len(self._owners), "clip"), counted(world().size, "rank")
            logger.info(f"decoding {clips} on {ranks}")
        output, writer.output_file_path = writer.output_file_path, str(self._path)
        writer.set_model(model)
        writer.on_predict_begin()
        if batches is not None:
            step = prediction_step(model, batches.element_spec)
            for number, data in enumerate(batches):
                writer.on_predict_batch_end(number, step(data))
        writer.on_predict_end()
        shares = current_job().world.gather(self._path.read_bytes().splitlines(keepends=True))
        if shares:
            lines = [iter(share[1:]) for share in shares]
            # With `drop_remainder`, the last clips have no line.
            in_order = (next(lines[owner], b"") for owner in self._owners)
            with whole_file(output) as file:
                file.writelines(itertools.chain(shares[0][:1], in_order))

    def evaluate(self, stock: Callable[[str], pd.DataFrame], path: str) -> pd.DataFrame:
        if not self._has_decided:  # The user has chosen to keep an earlier file.
            world().broadcast(_DECIDING, False)
        return pd.DataFrame() if world().rank else stock(path)


def prediction_step(model: BaseModel, spec: TrainData) -> Callable[[TrainData], _Tokens]:
    """With the savings of training, unless a subclass might give its encoder parts of clips."""
    is_stock = type(model).__module__.startswith("tensorflow_asr.")
    if not is_stock or model.jit_compile or keras.config.dtype_policy().name != "float32":
        return tf.function(
            model.predict_step, [spec], autograph=False, jit_compile=model.jit_compile
        )
    model.compile(optimizer="sgd", jit_compile=False)  # This gives it its loss.
    program = SpeechPass(model, training=False, xla=False, on_cpu=current_job().device.gpu is None)

    def step(data: TrainData) -> _Tokens:
        (audio, lengths, *_), (labels, counts) = tf.nest.map_structure(np.asarray, data)
        present, width = np.ones(len(audio), bool), np.int32(audio.shape[1])
        return program.predict(Batch(audio, lengths, labels, counts, present, width))

    return step


def _in_order(stock: Callable[..., object], *arguments: object, **options: object) -> object:
    """Stock lets clips overtake each other, and would then write them beside the wrong paths."""
    return stock(*arguments, **{**options, "deterministic": True})


def _ask(stock: Callable[[str], str], question: str) -> str:
    try:
        return stock(question)
    except EOFError:
        exists = question.partition(",")[0]
        raise HvdRasaError(f"{exists}. Delete it, or choose another --outputdir.") from None
