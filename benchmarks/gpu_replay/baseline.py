"""The nearest to stock Rasa's step that XLA compiles. Stock is not compiled, so this flatters it.

It is Rasa's own `train_step`, on a padded batch, with its CRF and an Adam for each variable. Only
the sparse product is replaced. The batch's lengths, and the CRF's branches on them, are constants.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.layers import DenseForSparse
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.engines.device_ops import TraceSettings
from hvd_rasa.frameworks.rasa.engines.own_model import Placing, Swaps
from hvd_rasa.util.patching import Patch, installed


def stock_step(
    model: RasaModel, arrays: Sequence[np.ndarray]
) -> tuple[tf.types.experimental.GenericFunction, list[tf.Tensor]]:
    """Returns the step, and its arguments: the random key, and the sparse indices and values."""
    share, batch = Placing(*map(tf.constant, arrays[:4])), arrays[4:]
    indices = [at for at, x in enumerate(batch) if x.ndim == 2 and x.dtype == np.int64]
    places = [place for at in indices for place in (at, at + 1)]

    def step(header: tf.Tensor, *sparse: tf.Tensor) -> tf.Tensor:
        given = dict(zip(places, sparse))
        tensors = [given[at] if at in given else tf.constant(x) for at, x in enumerate(batch)]
        # Draws that depend only on a key let two machines be compared.
        draws = Swaps(
            model, share._replace(header=header), TraceSettings(True, True, True, False), True
        )
        patches = [Patch(DenseForSparse, "call", _sparse_product), Patch(tf, "cond", _crf_branch)]
        with installed([*draws.of_draws(), *patches]):
            return model.train_step(tuple(tensors))["t_loss"]

    arguments = [share.header, *(tf.constant(batch[place]) for place in places)]
    return tf.function(step, jit_compile=True), arguments


@tf.autograph.experimental.do_not_convert
def _sparse_product(stock: Stock, layer: DenseForSparse, inputs: tf.SparseTensor) -> tf.Tensor:
    matrices, height = inputs.dense_shape[0], inputs.dense_shape[1]
    rows = inputs.indices[:, 0] * height + inputs.indices[:, 1]
    # The product makes the gradient dense, as stock's is.
    entries = tf.gather(layer.kernel * 1, inputs.indices[:, 2]) * inputs.values[:, None]
    outputs = tf.math.unsorted_segment_sum(entries, rows, matrices * height)
    outputs = tf.reshape(outputs, [matrices, height, layer.units])
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)


@tf.autograph.experimental.do_not_convert
def _crf_branch(
    stock: Stock, is_true: tf.Tensor, first: Callable[[], object], second: Callable[[], object]
) -> object:
    """XLA cannot differentiate a loop within a branch. No batch here is one token long."""
    return second() if "_multi_seq_fn" in second.__name__ else stock(is_true, first, second)
