"""What a speech model's snapshots hold, and how a run recognises its own."""

from __future__ import annotations

import math
import os

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.layers import layers_of
from hvd_rasa.compat.optimizers import inner_optimizer
from hvd_rasa.data_parallel.batch_norm import moving_statistics
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.data_parallel.user_code import describe_code, is_users
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.data.corpus import Corpus
from hvd_rasa.frameworks.asr.fit.epochs import SpeechTrainer
from hvd_rasa.frameworks.asr.fit.outputs import OutputFiles
from hvd_rasa.frameworks.asr.fit.updater import Loss
from hvd_rasa.frameworks.asr.project import Callbacks, Project
from hvd_rasa.snapshots.callback_state import callback_digests
from hvd_rasa.snapshots.keras_model import ReplicaState
from hvd_rasa.snapshots.store import Identity, Snapshot, Store, digest

_LEFT = "clips left"


class SpeechState:
    def __init__(
        self, project: Project, epochs: SpeechTrainer, outputs: OutputFiles | None
    ) -> None:
        """Only rank 0 has `outputs`."""
        model, self._epochs = project.model, epochs
        replicated = [*model.weights, *synchronisers_of(model)[0].state()]
        self._replica = ReplicaState(model, replicated, moving_statistics(model))
        self._written = outputs.written if outputs else {}

    def capture(self, epoch: int, step: int) -> Snapshot:
        epochs = self._epochs
        metadata = {"steps": epochs.length, "loss": epochs.loss, "checkpoints": self._written}
        arrays = {**self._replica.capture(), _LEFT: epochs.clips_from(step)}
        return Snapshot(epoch, step, metadata, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        self._replica.restore(snapshot.arrays)
        self._epochs.loss = Loss(*snapshot.metadata["loss"])
        self._written.update(snapshot.metadata.get("checkpoints", {}))
        if _LEFT in snapshot.arrays:
            self._epochs.go_on_with(snapshot.arrays[_LEFT], snapshot.step)


def snapshot_folder(project: Project) -> str:
    modeldir = project.flags.modeldir
    beside_model = os.path.join("" if "://" in modeldir else modeldir, "snapshots")
    return current_job().settings.snapshot_dir or os.path.expanduser(beside_model)


def identity_of(
    project: Project, corpora: dict[str, Corpus], pretrained: str, callbacks: Callbacks
) -> Identity:
    """`pretrained` is a digest of the weights that were loaded. The global batch may change."""
    flags, model = project.flags, project.model
    config = [project.digests, flags.mxp, project.ga_steps, current_job().settings.buckets]
    if project.freezes_more:  # Snapshots in which those weights were trained must not be found.
        config.append("frozen")
    owners = [*layers_of(model), model.optimizer, inner_optimizer(model.optimizer)]
    classes = [type(each) for each in owners[:-1] if is_users(type(each))]
    # Such as a schedule, a regulariser or an activation.
    parts = [x for owner in owners for x in vars(owner).values() if callable(x) and is_users(x)]
    details = {
        "code": digest(describe_code(*classes)),
        "code of the config's functions": digest(describe_code(*parts)),
        "pretrained weights": pretrained,
        "validation data": corpora["validation"].digest if "validation" in corpora else "",
        "shuffle": digest(project.config.data_config.train_dataset_config.shuffle),
        "--jit-compile": digest(flags.jit_compile),
        "--spx": digest(flags.spx),
    }
    names = {"config": digest(config), "data": corpora["training"].digest}
    return Identity(names, {**details, **callback_digests(callbacks)})


def open_store(project: Project, identity: Identity) -> Store:
    """Only rank 0 calls this."""
    is_default = not current_job().settings.snapshot_dir
    return Store(snapshot_folder(project), project.model.name, identity, optional=is_default)


def latest_snapshot(project: Project, store: Store | None, steps: int) -> Snapshot | None:
    """A collective. `steps` is an epoch's length."""
    snapshot = world().broadcast("looking for a snapshot", store.latest() if store else None)
    if snapshot is None:
        return None
    epochs = project.config.learning_config.num_epochs
    if (snapshot.epoch, snapshot.step) > (epochs, 0):
        raise HvdRasaError(
            f"{project.flags.config_path}: num_epochs is {epochs}, but a run that was stopped has "
            f"reached {snapshot.position}. Raise num_epochs to go on with it, or delete "
            f"{snapshot_folder(project)} to start afresh."
        )
    # `--bs` is for each rank, so with another number of ranks an epoch has another length.
    if _LEFT in snapshot.arrays:
        in_update = world().size * project.batch_size * project.ga_steps
        return snapshot._replace(step=steps - math.ceil(len(snapshot.arrays[_LEFT]) / in_update))
    return snapshot._replace(step=snapshot.step * steps // snapshot.metadata["steps"])
