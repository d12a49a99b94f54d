"""Keras callbacks for a job of several ranks. Give the same ones to every rank."""

from hvd_rasa.callbacks.agreement import Broadcast, DriftCheck, EarlyStopping
from hvd_rasa.callbacks.metrics import ExactMetrics
from hvd_rasa.callbacks.progress import Progress
from hvd_rasa.callbacks.snapshots import Snapshots
from hvd_rasa.callbacks.warmup import LearningRateWarmup
from hvd_rasa.callbacks.writers import ModelCheckpoint, TensorBoard

__all__ = [
    "Broadcast",
    "DriftCheck",
    "EarlyStopping",
    "ExactMetrics",
    "LearningRateWarmup",
    "ModelCheckpoint",
    "Progress",
    "Snapshots",
    "TensorBoard",
]
