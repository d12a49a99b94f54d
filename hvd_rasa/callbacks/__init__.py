"""Keras callbacks for a job of several ranks. Give the same ones to every rank."""

from hvd_rasa.callbacks.agreement import (
    Broadcast,
    BroadcastGlobalVariablesCallback,
    DriftCheck,
    EarlyStopping,
)
from hvd_rasa.callbacks.metrics import ExactMetrics, MetricAverageCallback
from hvd_rasa.callbacks.rates import (
    LearningRateScheduleCallback,
    LearningRateWarmup,
    LearningRateWarmupCallback,
)
from hvd_rasa.callbacks.snapshots import Snapshots
from hvd_rasa.callbacks.writers import BestModelCheckpoint, ModelCheckpoint, Progress, TensorBoard

__all__ = [
    "BestModelCheckpoint",
    "Broadcast",
    "BroadcastGlobalVariablesCallback",
    "DriftCheck",
    "EarlyStopping",
    "ExactMetrics",
    "LearningRateScheduleCallback",
    "LearningRateWarmup",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
    "ModelCheckpoint",
    "Progress",
    "Snapshots",
    "TensorBoard",
]
