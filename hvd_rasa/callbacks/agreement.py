"""Callbacks that start ranks together, check that they stay so, and stop them together."""

from __future__ import annotations

import tensorflow as tf

from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import Callback, Logs, pipeline_of
from hvd_rasa.compat.layers import weights_of
from hvd_rasa.data_parallel.agreement.broadcasting import broadcast
from hvd_rasa.data_parallel.agreement.comparison import first_difference
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.errors import HvdRasaError, whole_number


class Broadcast(Callback):
    """Copies one rank's weights and optimizer state to all, before the first step."""

    def __init__(self, root_rank: int = 0) -> None:
        super().__init__()
        self.root_rank = whole_number("root_rank", root_rank, 0)

    def on_train_begin(self, logs: Logs = None) -> None:
        # An unbuilt model is left to the distributed optimizer, which waits for its weights.
        if any(world().allgather("broadcasting", bool(weights_of(self.model)))):
            broadcast(self.model, root_rank=self.root_rank)


class BroadcastGlobalVariablesCallback(Broadcast):
    """`Broadcast`, under Horovod's name and with its arguments."""

    def __init__(
        self, root_rank: int = 0, device: str = "", local_variables: object = None
    ) -> None:
        super().__init__(root_rank)
        if tf.nest.flatten([] if local_variables is None else local_variables):
            raise HvdRasaError("`local_variables` is not supported: all ranks train one model.")

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        # With a DistributedGradientTape in the step, no optimizer waits for unbuilt weights.
        self._repeats = not synchronisers_of(self.model)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._repeats:
            self._repeats = False
            super().on_train_begin()


class DriftCheck(Callback):
    """Ends the job if the trainable weights differ between ranks at the end of an epoch."""

    def __init__(self, every_epochs: int = 1) -> None:
        super().__init__()
        self.every_epochs = whole_number("every_epochs", every_epochs, 1)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if world().size == 1 or (epoch + 1) % self.every_epochs:
            return
        variables = self.model.trainable_variables
        ranks = pipeline.grid.peers if (pipeline := pipeline_of(self.model)) else world()
        if difference := first_difference(ranks, variables):
            raise HvdRasaError(
                f"Ranks have drifted apart by epoch {epoch + 1}: {difference}. Update every "
                "weight through a DistributedOptimizer, and change rates on all ranks alike."
            )


class EarlyStopping(keras.callbacks.EarlyStopping):
    """Keras's EarlyStopping, on rank 0's value, so that all ranks stop and restore alike."""

    def get_monitor_value(self, logs: Logs) -> float | None:
        ranks = world()
        value = super().get_monitor_value(logs) if ranks.rank == 0 else None
        return ranks.broadcast("deciding whether to stop", value)
