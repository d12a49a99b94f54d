"""The graphs that `gradients.py` runs for each micro-batch: Rasa's own `batch_loss`, patched.

The `graph` engine traces each pass once, for any shape. `xla` compiles it for each shape.
"""

from __future__ import annotations

import warnings
from typing import Dict, NamedTuple, Sequence, Tuple, Union

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.data_parallel.hashed_draws import hashed_draws
from hvd_rasa.data_parallel.layout import Layout
from hvd_rasa.frameworks.rasa.data.examples import Examples
from hvd_rasa.frameworks.rasa.device.dialogues import Dialogues
from hvd_rasa.frameworks.rasa.device.feed import Feed, Upload
from hvd_rasa.frameworks.rasa.device.layers import Layers
from hvd_rasa.frameworks.rasa.device.losses import Losses, Tagging
from hvd_rasa.frameworks.rasa.device.metrics import DeviceMetrics
from hvd_rasa.frameworks.rasa.device.sequences import Sequences
from hvd_rasa.frameworks.rasa.device.shape_arithmetic import shapes_on_host
from hvd_rasa.frameworks.rasa.device.shapes import Shape
from hvd_rasa.frameworks.rasa.device.whole_batch import WholeBatch
from hvd_rasa.frameworks.rasa.step.options import Options, loss_with
from hvd_rasa.frameworks.rasa.step.randomness import Randomness
from hvd_rasa.util.patching import Patch

# The weighted gradient of all variables end to end, unless this is validation.
Outcome = Tuple[Union[tf.Tensor, None], Dict[str, Tagging]]


class Pass(NamedTuple):
    training: bool
    # A forward-only pass returns its buffer of the whole batch. The other takes the sum of those.
    forward_only: bool
    is_alone: bool  # Whether this micro-batch is the whole batch, so that nothing is exchanged.


class Program:
    def __init__(
        self,
        model: RasaModel,
        examples: Examples,
        metrics: DeviceMetrics,
        options: Options,
        kind: Pass,
        sizes: Sequence[int] | None,
    ) -> None:
        """With `sizes`, it is compiled for that shape. `examples` only describes the features."""
        self._model, self._examples, self._metrics = model, examples, metrics
        self._options, self._kind, self._sizes = options, kind, sizes
        self.function = tf.function(
            lambda *x: self._trace(*x), autograph=options.custom, jit_compile=bool(sizes)
        )
        self._traced: tf.types.experimental.ConcreteFunction | None = None

    def arguments(self, upload: Upload, whole: tf.Tensor | None) -> list[tf.Tensor]:
        arguments = [upload.buffer] if whole is None else [upload.buffer, whole]
        if self._sizes:
            return arguments
        # TensorFlow's own kernels read shapes and seeds on the host.
        return [tf.constant(np.concatenate([upload.keys, upload.sizes]), tf.int32), *arguments]

    def traced(self, arguments: Sequence[tf.Tensor]) -> tf.types.experimental.ConcreteFunction:
        if self._traced is None:
            specs = [tf.TensorSpec(x.shape, x.dtype) for x in arguments]
            if not self._sizes:
                specs[1:] = [tf.TensorSpec([None])] * len(specs[1:])
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")
                self._traced = self.function.get_concrete_function(*specs)
        return self._traced

    def __call__(self, upload: Upload, whole: tf.Tensor | None = None) -> Outcome:
        arguments = self.arguments(upload, whole)
        return self.traced(arguments)(*arguments)

    def _trace(self, *arguments: tf.Tensor) -> Outcome:
        with shapes_on_host():
            return self._make_pass(*arguments)

    def _make_pass(self, *arguments: tf.Tensor) -> Outcome:
        model, options, kind = self._model, self._options, self._kind
        if self._sizes:
            feed = Feed(self._examples, Shape.of(self._sizes), arguments[0])
            keys = feed.keys
        else:
            on_host, arguments = arguments[0], arguments[1:]
            feed = Feed(self._examples, Shape.of(tf.unstack(on_host[2:])), arguments[0])
            keys = on_host[:2]
        whole = WholeBatch(feed, arguments[1] if len(arguments) > 1 else None)
        sequences = Sequences(feed, model)
        losses = Losses(feed, whole, sequences, options)
        randomness = Randomness(whole, keys, options.noisy)
        patches = [
            *randomness.patches(),
            *(hashed_draws(randomness.seed) if self._sizes and options.noisy else []),
            *Layers(feed, options).patches(),
            *sequences.patches(is_subclass=options.custom),
            *Dialogues(feed, losses).patches(),
            *losses.patches(model),
        ]
        if kind.forward_only:
            patches += [Patch(x, "update_state", lambda *_, **__: None) for x in model.metrics]
        else:
            patches += self._metrics.weighing(feed.weight)
        loss = loss_with(patches, model, feed.batch, options, kind.training) * feed.weight
        if kind.forward_only:
            return whole.buffer(), {}
        self._metrics.summed_loss.assign_add(loss)
        if not kind.training:
            return None, losses.taggings
        variables = model.trainable_variables
        gradients, layout = tf.gradients(loss, variables), Layout(variables)
        return layout.join(layout.arrange(gradients, variables)), losses.taggings
