"""The config's callbacks run on rank 0, and the other ranks follow what they decide."""

from __future__ import annotations

from typing import Any

import keras
from tensorflow_asr.callbacks import deserialize

from hvd_rasa import keras_compat
from hvd_rasa.callbacks.writers import atomic
from hvd_rasa.cluster.ranks import world
from hvd_rasa.hosts.asr.project import Project, blaming
from hvd_rasa.optimizers.broadcasting import broadcast
from hvd_rasa.report import stopwatch


class LedCallbacks:
    def __init__(self, project: Project, steps: int) -> None:
        self._model, learning = project.model, project.config.learning_config
        members = []
        if world().rank == 0:
            with blaming(project.flags, "learning_config.callbacks"):
                members = deserialize(learning.callbacks or [])
            for method in ("save", "save_weights"):
                keras_compat.attach(self._model, method, atomic(getattr(self._model, method)))
        self._model.stop_training = False
        self.hooks = keras.callbacks.CallbackList(
            members,
            model=self._model,
            verbose=project.flags.verbose,
            epochs=learning.num_epochs,
            steps=steps,
        )

    def begin_training(self) -> int:
        """The first epoch. BackupAndRestore may have found a later one."""
        self.hooks.on_train_begin()
        return world().broadcast("beginning to train", self._model._initial_epoch or 0)

    def begin_epoch(self, epoch: int, broadcasts: bool) -> None:
        self.hooks.on_epoch_begin(epoch)
        if broadcasts:  # A callback may have loaded or changed weights.
            with stopwatch.phase("waiting"):
                broadcast(self._model)

    def must_stop(self) -> bool:
        """Also gives all ranks the learning rate that a callback may have set."""
        rate = keras_compat.rate_variable(self._model.optimizer)
        mine: Any = (self._model.stop_training, None if rate is None else rate.numpy())
        with stopwatch.phase("waiting"):
            stop, leaders_rate = world().broadcast("following the callbacks", mine)
        if leaders_rate != mine[1]:
            rate.assign(leaders_rate)
        return stop
