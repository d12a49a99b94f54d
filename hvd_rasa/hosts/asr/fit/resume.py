"""Snapshots of a speech model, its optimizer and its callbacks."""

from __future__ import annotations

import os
from typing import Any, Sequence

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.console import say
from hvd_rasa.hosts.asr.data.corpus import Corpus
from hvd_rasa.hosts.asr.fit.trainer import Loss
from hvd_rasa.hosts.asr.project import Project
from hvd_rasa.optimizers.synchroniser import synchronisers_of
from hvd_rasa.replicas.batch_norm import moving_statistics
from hvd_rasa.report import stopwatch
from hvd_rasa.snapshots import keras_state
from hvd_rasa.snapshots.pace import Pace
from hvd_rasa.snapshots.store import Snapshot, Store, digest


class Resume:
    def __init__(self, project: Project, corpus: Corpus) -> None:
        """A collective."""
        model, flags, settings = project.model, project.flags, current_job().settings
        self._alike = [*model.weights, *synchronisers_of(model)[0].state()]
        self._own = moving_statistics(model)
        self._pace = Pace()
        self._store: Store | None = None
        self._identity = {
            "config": digest([project.digests, flags.mxp, project.ga_steps, settings.buckets]),
            "data": corpus.digest,
        }
        beside_model = os.path.join("" if "://" in flags.modeldir else flags.modeldir, "snapshots")
        self._folder = settings.snapshot_dir or os.path.expanduser(beside_model)
        self._name = model.name
        self.open()
        mine = self._store and self._store.latest()
        self.snapshot: Snapshot | None = world().broadcast("looking for a snapshot", mine)

    def open(self) -> None:
        if world().rank == 0:
            self._store = Store(self._folder, self._name, self._identity)

    def close(self, succeeded: bool) -> None:
        if self._store:
            self._store.close(succeeded)

    def restore(self, callbacks: Sequence[Any], steps: int) -> tuple[int, int, Loss]:
        """The epoch, its steps that are done, and their loss. `steps` is an epoch's length."""
        snapshot, self.snapshot = self.snapshot, None
        assert snapshot
        keras_state.restore(snapshot.arrays, self._alike, self._own)
        keras_state.restore_callbacks(snapshot, callbacks)
        # `--bs` is for each rank, so on other ranks an epoch may have another length.
        snapshot = snapshot._replace(step=snapshot.step * steps // snapshot.facts["steps"])
        if world().rank == 0:
            say(f"Resuming from {snapshot.position}")
        return snapshot.epoch, snapshot.step, Loss(*snapshot.facts["loss"])

    def consider(self, epoch: int, step: int, steps: int, loss: Loss, callbacks: Any) -> None:
        """A collective, which takes a snapshot if one is due."""
        with stopwatch.phase("waiting"):
            wish = max(world().allgather("timing snapshots", self._pace.wish()))
        if wish:
            with self._pace.saving(wish), stopwatch.saving_snapshot():
                arrays = keras_state.capture(self._alike, self._own)
                if self._store:
                    arrays.update(keras_state.capture_callbacks(callbacks))
                    self._store.save(Snapshot(epoch, step, {"steps": steps, "loss": loss}, arrays))
