"""A small GPipe language model for Lingvo, on the lines of `lines.txt` in the working directory.

horovodrun -np 4 hvd-rasa lingvo --model lingvo_task.SmallGPipeLm --logdir logs
"""

from __future__ import annotations

from typing import Any

from lingvo import model_registry
from lingvo.core import base_model_params, optimizer, schedule, tokenizers
from lingvo.tasks.lm import input_generator, layers, model


@model_registry.RegisterSingleTaskModel
class SmallGPipeLm(base_model_params.SingleTaskModelParams):
    DROPOUT = 0.1

    def Train(self) -> Any:
        return input_generator.LmInput.Params().Set(
            name="input",
            file_pattern="text:lines.txt",
            file_random_seed=1,
            file_buffer_size=100,
            file_parallelism=1,
            bucket_upper_bound=[100],
            bucket_batch_limit=[8],
            target_max_length=101,
            fixed_input_shape=True,
            # Its default size, 64, leaves out the ids of brackets and a few other signs.
            tokenizer=tokenizers.AsciiTokenizer.Params().Set(vocab_size=76),
        )

    def Task(self) -> Any:
        task = model.BatchMajorLanguageModel.Params().Set(name="lm")
        task.lm = layers.GPipeTransformerLm.CommonParams(
            vocab_size=self.Train().tokenizer.vocab_size,
            model_dim=16,
            hidden_dim=32,
            num_heads=2,
            num_layers=4,
            splits=4,
            num_micro_batches=4,
            num_shards=1,
            residual_dropout_prob=self.DROPOUT,
        )
        task.train.Set(
            optimizer=optimizer.Adam.Params(),
            learning_rate=0.01,
            lr_schedule=schedule.Constant.Params(),
            max_steps=50,
        )
        return task
