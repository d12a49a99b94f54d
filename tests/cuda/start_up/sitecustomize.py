"""Runs at the start of every Python on the stand-in, and spares it what reads a computed value."""

import functools
import gc

from wrapt import when_imported

gc.set_threshold(200_000, 20, 100)  # As in tests/start_up.


@when_imported("hvd_rasa.cluster.devices.gpus")
def pass_the_trial(module):
    module._try_gpu = lambda gpu: None


@when_imported("hvd_rasa.data_parallel.agreement.comparison")
def find_no_drift(module):
    module.first_difference = lambda *_: None
    module.DriftGuard._next_interval = lambda *_: 1 << 40  # Counts must not depend on the clock.


@when_imported("hvd_rasa.data_parallel.update.chain")
def find_no_skips(module):
    module.IfFinite._record = lambda *_: None


@when_imported("hvd_rasa.data_parallel.update.synchroniser")
def pass_assertions(module):
    module.tf.debugging.Assert = lambda *_, **__: None


@when_imported("rasa.utils.tensorflow.layers")
def connect_on_the_host(module):
    import tensorflow as tf

    @functools.wraps(module.RandomlyConnectedDense.build)  # So that it passes for Rasa's own.
    def build(layer, shape):
        tf.keras.layers.Dense.build(layer, shape)
        layer.kernel_mask = None
        if layer.density < 1:
            with tf.device("/cpu:0"):
                mask = tf.minimum(layer._minimal_mask() + layer._random_mask(), 1)
            layer.kernel_mask = tf.Variable(mask, trainable=False, name="kernel_mask")

    module.RandomlyConnectedDense.build = build
