"""What a step of each of a Rasa project's models asks of a GPU. It needs none.

launch/with-env rasa python -m tests.cuda.stand_in python -m benchmarks.gpu_counts PROJECT
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.rasa_fits import engine_of, fits_in
from benchmarks.runs import copy_project
from hvd_rasa.batching.plan import plan_step
from hvd_rasa.frameworks.rasa.engines.written_model import WrittenModel
from hvd_rasa.frameworks.rasa.fit.task import Fit
from hvd_rasa.frameworks.rasa.models.inputs import Step
from tests.cuda.stand_in import Counts, count

_STEPS = 5


class Split(NamedTuple):
    """One rank's part of an update, without the kernels of its two allreduces."""

    forward: Counts
    backward: Counts
    update: Counts
    reduced: int  # Bytes.

    @property
    def total(self) -> Counts:
        return Counts(*map(sum, zip(self.forward, self.backward, self.update)))


def largest_step(fit: Fit) -> Step:
    return Step.of(fit.task.training.sampler.batches(fit.task.epochs - 1)[0], 0, 0, training=True)


def alone(fit: Fit) -> Counts:
    engine, step = engine_of(fit), largest_step(fit)

    def train() -> None:
        for _ in range(_STEPS):
            engine.step(fit.task.training, step, decodes=False, rate_scale=1.0)

    train()  # This compiles.
    return count(train, _STEPS)


def split(fit: Fit, ranks: int) -> Split:
    """As rank 0, which gets the longest example."""
    engine, step, data = engine_of(fit), largest_step(fit), fit.task.training
    source = WrittenModel(fit.task, engine.model, ranks, speaks=False)
    plan = plan_step(data.lengths[step.examples], 0, ranks, fit.task.batcher)
    (program, arguments), *more = source.calls(data, step, plan)
    if more:
        raise SystemExit("The batch needs micro-batches. Raise HVD_RASA_MEMORY_BUDGET.")
    own, kept = program.forward(arguments)
    traced = program.backward(kept, own)
    assert own is not None

    def update() -> None:
        engine.model.optimizer.apply_summed(source.packed(traced))

    update()
    return Split(
        count(lambda: program.forward(arguments)),
        count(lambda: program.backward(kept, own)),
        count(update),
        sum(vector.shape[0] * vector.dtype.size for vector in (own, traced.gradient)),
    )


def _row(name: str, counts: Counts) -> str:
    return f"| {name} | {' | '.join(f'{number:,.1f}'.replace('.0', '') for number in counts)} |"


def show(fit: Fit, ranks: int) -> None:
    print(f"\n{fit.task.name}, at a batch of {len(largest_step(fit).examples)}:\n")
    print(f"| step | {' | '.join(Counts._fields)} |\n{'|---' * (1 + len(Counts._fields))}|")
    parts = split(fit, ranks)
    for name in ("forward", "backward", "update", "total"):
        print(_row(f"one of {ranks} GPUs: {name}", getattr(parts, name)), flush=True)
    print(_row("one GPU", alone(fit)))
    print(f"\nEach of {ranks} GPUs reduces {parts.reduced / 1e6:.1f} MB in a step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("--ranks", type=int, default=8, help="of a split step (default: 8)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        copy_project(arguments.project, Path(scratch, "project"), [])
        fits = fits_in(Path(scratch, "project"), "xla")
    if not all(fit.task.options.on_gpu for fit in fits):
        parser.error("run this on the stand-in, and with no `use_gpu: false`")
    for fit in fits:
        show(fit, arguments.ranks)


if __name__ == "__main__":
    main()
