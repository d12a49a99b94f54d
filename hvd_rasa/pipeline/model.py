"""`hvd_rasa.Pipeline`: GPipe for Keras models. `docs/pipelines.md` explains how to use it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Optional, Sequence

from hvd_rasa.cluster.collectives.graph_calls import refuse_strategy
from hvd_rasa.cluster.devices.onednn import avoid_reference_kernels
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import sequential_for
from hvd_rasa.compat.optimizers import inner_optimizer, is_built
from hvd_rasa.data_parallel.input.shard import sharding_of
from hvd_rasa.data_parallel.input.stream import Files
from hvd_rasa.data_parallel.update.synchroniser import synchroniser_of
from hvd_rasa.errors import HvdRasaError, invalid, whole_number
from hvd_rasa.pipeline.batches import BatchSource, ClassWeights, FitPlan, as_arrays
from hvd_rasa.pipeline.engine import variables
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.schedules import SCHEDULES
from hvd_rasa.pipeline.fit import fit
from hvd_rasa.pipeline.graph import Graph
from hvd_rasa.pipeline.objective import Metrics, Objective
from hvd_rasa.pipeline.partition import PipelineOptions, named_weights
from hvd_rasa.pipeline.runner import Runner
from hvd_rasa.pipeline.updater import LossScale, is_mixed_float16

ByClass = Optional[Mapping[int, float]]


class Pipeline:
    """Puts consecutive layers on different ranks. All call every method; rank 0 has the data."""

    def __init__(
        self,
        model: keras.Model | Sequence[keras.layers.Layer],
        micro_batches: int,
        *,
        stages: int | Sequence[int] | None = None,
        schedule: str = "1f1b",
        recompute: bool = False,
    ) -> None:
        """`stages` is their number (default: one for each rank), or each one's count of layers."""
        refuse_strategy()
        avoid_reference_kernels()
        sizes = None
        if isinstance(stages, (list, tuple)):
            sizes = [whole_number("stages", size, 1) for size in stages]
        graph = Graph(model, sizes)
        if not isinstance(schedule, str) or schedule not in SCHEDULES:
            raise invalid("schedule", schedule, " or ".join(SCHEDULES))
        count = _count_of(stages, len(graph.nodes))
        micro_batches = whole_number("micro_batches", micro_batches, 1)
        options = PipelineOptions(micro_batches, sizes, schedule, bool(recompute))
        world().require_same("making a pipeline", layers=len(graph.nodes), **vars(options))
        self._runner = Runner(graph, Grid(count), options)
        self._is_float16 = is_mixed_float16(model)

    def compile(
        self,
        optimizer: Any,
        loss: Any,
        metrics: Any = None,
        *,
        loss_weights: object = None,
        weighted_metrics: Any = None,
    ) -> None:
        if self._runner.optimizer is not None:
            raise HvdRasaError("This pipeline is compiled already. Make a new one.")
        optimizer = _new_optimizer(optimizer)
        scale = LossScale(optimizer, self._is_float16)
        ports = self._runner.graph.ports
        objective = Objective(ports, loss, loss_weights)
        metrics = Metrics(metrics, weighted_metrics, ports)
        self._runner.compile(inner_optimizer(optimizer), scale, objective, metrics)

    def train_on_batch(
        self, x: Any, y: Any, sample_weight: Any = None, class_weight: ByClass = None
    ) -> dict[str, Any]:
        """Makes one update. Returns the loss and the metrics, on every rank."""
        runner, class_weights = self._compiled(), self._class_weights(class_weight)
        batches = [as_arrays(x, y, sample_weight)] if world().rank == 0 else []
        share = next(runner.shares(runner.build(iter(batches)), class_weights))
        runner.metrics.reset()
        runner.train(share)
        return runner.metrics.logs()

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        *,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_data: Any = None,
        sample_weight: Any = None,
        class_weight: ByClass = None,
        shuffle: bool = True,
        steps_per_epoch: int | None = None,
        initial_epoch: int = 0,
        verbose: bool = True,
    ) -> keras.callbacks.History:
        first = whole_number("initial_epoch", initial_epoch, 0)
        span = range(first, whole_number("epochs", epochs, 0))
        if steps_per_epoch is not None:
            whole_number("steps_per_epoch", steps_per_epoch, 1)
        world().require_same("starting to fit", epochs=span)
        held_out = validation_data if isinstance(validation_data, tuple) else (validation_data,)
        validation = None
        if world().broadcast("starting to fit", validation_data is not None):
            inputs, targets, weights = (*held_out, None, None)[:3]
            validation = BatchSource(inputs, targets, weights, batch_size)
        data = BatchSource(x, y, sample_weight, batch_size, shuffle)
        plan = FitPlan(data, validation, span, steps_per_epoch, self._class_weights(class_weight))
        return fit(self._compiled(), self.gather, plan, callbacks or [], verbose)

    def evaluate(
        self, x: Any, y: Any = None, batch_size: int | None = None, *, sample_weight: Any = None
    ) -> dict[str, Any]:
        return self._compiled().evaluate(BatchSource(x, y, sample_weight, batch_size).in_order())

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """The outputs, on every rank. Batches of different lengths are padded with zeros."""
        if (sharding := sharding_of(x)) and isinstance(sharding.source, Files):
            raise HvdRasaError("predict needs the examples in order. Give it no shard(read=...).")
        return self._runner.predict(BatchSource(x, None, None, batch_size).in_order())

    def gather(self) -> keras.Model | None:
        """An ordinary Keras model with the trained weights on rank 0, and None on the others."""
        runner, model, weights = self._runner, None, {}
        sample, mine = runner.partition.sample, runner.partition.span.weights
        world().barrier("gathering a pipeline")
        if world().rank == 0:
            graph = runner.graph
            model = graph.model or sequential_for(graph.holders, sample[0])
            weights = named_weights(graph.holders)
        for name, value in variables.collect(runner.grid.everyone, mine):
            weights[name].assign(value)
        return model

    def save_checkpoint(self, path: str | Path) -> None:
        """Rank 0 writes the weights and the optimizer's state, without holding them all."""
        self._runner.save(path)

    def load_checkpoint(self, path: str | Path) -> None:
        """Loads at any number of stages. If no batch has come yet, loading waits for the first."""
        self._runner.load(path)

    def _class_weights(self, given: ByClass) -> ClassWeights | None:
        if given is not None and len(self._runner.graph.outputs) > 1:
            raise HvdRasaError("class_weight needs a model with one output. Use sample_weight.")
        return None if given is None else ClassWeights(given)

    def _compiled(self) -> Runner:
        if self._runner.optimizer is None:
            raise HvdRasaError("Call compile(optimizer, loss) first.")
        return self._runner


def _count_of(stages: int | Sequence[int] | None, layers: int) -> int:
    if isinstance(stages, (list, tuple)):
        if sum(stages) != layers or not stages:
            raise invalid("stages", stages, f"numbers of layers that add up to {layers}")
        return len(stages)
    count = world().size if stages is None else whole_number("stages", stages, 1)
    if count > layers:
        raise HvdRasaError(
            f"{count} stages need at least {count} layers, and the model has {layers}. "
            "Use fewer ranks, or set `stages`."
        )
    return count


def _new_optimizer(optimizer: keras.optimizers.Optimizer | str) -> keras.optimizers.Optimizer:
    try:
        resolved = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    except ValueError:
        resolved = None
    inner = inner_optimizer(resolved)
    if (
        not isinstance(inner, keras.optimizers.Optimizer)
        or synchroniser_of(resolved)
        or synchroniser_of(inner)
        or is_built(inner)
        or getattr(inner, "gradient_accumulation_steps", None)
    ):
        expected = "a new Keras optimizer that is not legacy, distributed or accumulating"
        raise invalid("optimizer", optimizer, expected)
    return resolved
