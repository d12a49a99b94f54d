"""Run on several ranks: updates of each model in a project, by stock Rasa and by each engine.

With dropout off, it writes how far our gradient is from stock's. Ours is read from Adam's first
moment after one update. With dropout on, it writes how far three updates are from those that the
`native` engine makes on one rank. `ENGINES` names the models that the other engines train.
"""

import json
import os
import sys
from dataclasses import replace

from hvd_rasa.cluster.job import current_job

job = current_job()
os.environ["HVD_RASA"] = "0"  # Only rank 0 calls `rasa.train`, with patches of this script's.

import numpy as np
import tensorflow as tf
from rasa.nlu.classifiers.diet_classifier import DIET
from rasa.nlu.selectors.response_selector import DIET2DIET
from rasa.utils.tensorflow import layers, layers_utils
from rasa.utils.tensorflow.data_generator import RasaDataGenerator
from rasa.utils.tensorflow.transformer import MultiHeadAttention

from benchmarks.rasa_fits import fits_in
from hvd_rasa.batching.plan import Footprint, MicroBatcher
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.control.failure import describe
from hvd_rasa.frameworks.rasa.engines import written_model
from hvd_rasa.frameworks.rasa.engines.figures import add_to, logs_of
from hvd_rasa.frameworks.rasa.engines.own_model import Swaps
from hvd_rasa.frameworks.rasa.engines.weights import Weights
from hvd_rasa.frameworks.rasa.fit import request
from hvd_rasa.frameworks.rasa.fit.epochs import engine_for
from hvd_rasa.frameworks.rasa.fit.estimates import Estimates
from hvd_rasa.frameworks.rasa.fit.resume import make_variables, state_of
from hvd_rasa.frameworks.rasa.models import losses
from hvd_rasa.frameworks.rasa.models.inputs import Step
from hvd_rasa.frameworks.rasa.models.layers import Mask
from hvd_rasa.util.patching import Patch, installed, replaced

WHOLE = MicroBatcher(Footprint(per_example=1), budget=1000)
SMALL = MicroBatcher(Footprint(per_example=1), budget=3)
ENGINES = json.loads(os.environ["ENGINES"])
masks_tokens = tf.Variable(True)
written_model._LARGE_TABLE, written_model._SAMPLE = 1 << 12, 8


def fixed_negatives(rows, each, count):
    numbers = (rows[:, None] * each + np.arange(each, dtype=np.int32)) % 4093
    return (numbers * numbers * 31 + numbers * 7919) // 7 % count


def without_noise(lengths):
    """Both sides mask every third token of a text, and draw the same negatives."""

    def mask_padded(stock, layer, x, mask, *args, **kwargs):
        count = tf.cast(tf.cumsum(mask, axis=1) + tf.reduce_sum(mask, 1, keepdims=True), tf.int32)
        chosen = (count % 3 == 0) & (mask > 0) & masks_tokens
        return tf.where(chosen, layer.mask_vector, x), chosen

    def mask_packed(stock, mask, step, tokens):
        if not masks_tokens:
            return np.zeros(tokens, bool), np.zeros((tokens, 3))
        counts = [np.arange(1, n + 1) + n for n in lengths[step.examples]]
        return np.concatenate(counts) % 3 == 0, np.zeros((tokens, 3))

    def draw(stock, batch_size, n, n_max):
        return fixed_negatives(tf.range(batch_size), n, n_max)

    def unchanged(stock, layer, inputs, *args, **kwargs):
        return inputs

    all_labels = lambda stock, swaps: stock(swaps)[-1:]  # noqa: E731
    return installed(
        [
            Patch(tf.keras.layers.Dropout, "call", unchanged),
            Patch(layers.SparseDropout, "call", unchanged),
            Patch(MultiHeadAttention, "_drop_attention_logits", unchanged),
            Patch(layers.InputMask, "call", mask_padded),
            Patch(layers_utils, "random_indices", draw),
            Patch(Weights, "_dropout", lambda *_: None),
            Patch(Mask, "draws", mask_packed),
            Patch(
                losses,
                "negatives",
                lambda _, key, rows, each, *counts: [
                    fixed_negatives(rows, each, x) for x in counts
                ],
            ),
            Patch(Swaps, "of_draws", all_labels),
        ]
    )


def stock_step(model, tensors):
    """What `train_step` gives its optimizer, its logs, and whether `scale_loss` had an effect."""
    seen = {"scaled": False}

    def watch_scale(stock, likelihoods):
        seen["scaled"] |= bool(np.exp(likelihoods).max() > 0.5)
        return stock(likelihoods)

    patches = [
        Patch(model.optimizer, "apply_gradients", lambda _, pairs: seen.update(pairs=list(pairs))),
        Patch(layers, "_scale_loss", watch_scale),
    ]
    count = len(model.variables)
    with installed(patches):
        logs = model.train_step(tuple(tf.constant(np.asarray(x)) for x in tensors))
    assert len(model.variables) == count, "stock has a variable that we did not make"
    logs = {name: float(value) for name, value in logs.items()}
    model.reset_metrics()
    gradients = [
        np.zeros(variable.shape) if gradient is None else tf.convert_to_tensor(gradient).numpy()
        for gradient, variable in seen["pairs"]
    ]
    return gradients, logs, seen["scaled"]


def gradient_error(model, found, expected):
    masks = {
        layer.kernel.ref(): layer.kernel_mask.numpy()
        for layer in model._flatten_layers()
        if getattr(layer, "kernel_mask", None) is not None
    }
    with tf.GradientTape() as tape:
        penalty = tf.add_n(model.losses)
    slopes = tape.gradient(penalty, model.trainable_variables, unconnected_gradients="zero")
    overall, worst = max(np.abs(each).max() for each in expected), 0.0
    for variable, wanted, slope, ours in zip(model.trainable_variables, expected, slopes, found):
        wanted, slope = wanted * masks.get(variable.ref(), 1), slope.numpy()
        size, error = max(np.abs(wanted).max(), overall * 1e-3), np.abs(ours - wanted)
        # Stock adds the penalty where the gradient is positive. At a rounding error from zero
        # either side of that gate is right.
        sides = [np.minimum(np.abs(x), np.abs(x - slope)) < size * 1e-5 for x in (ours, wanted)]
        worst = float(np.maximum(worst, np.where(sides[0] & sides[1], 0, error).max() / size))
    return worst


class Trial:
    """Trains one model on one team, again and again from given states. Only rank 0 has those."""

    def __init__(self, task, model, group, name, threads=1):
        engine, is_own = name.replace("own", "graph"), name == "own"
        self.task = replace(task, options=task.options._replace(engine=engine, is_own_model=is_own))
        self.model, self.group, self.threads, self.engine = model, group, threads, None

    def train(self, state, batches, batcher, rate=0.001):
        """Returns the gradient of a first update, and the logs."""
        for variable, value in zip(state_of(self.model), state) if self.model else ():
            variable.assign(value)
        task = replace(self.task, batcher=batcher, adam=self.task.adam._replace(rate=rate))
        if self.engine and task.options.engine != "native":  # This keeps what it has traced.
            self.engine._task = task
            self.engine.broadcast_state()
        else:
            with replaced(Estimates, "threads", lambda *_: self.threads):
                self.engine = engine_for(task, self.model, self.group, 0)
        for number, batch in enumerate(batches):
            self.engine.step(task.training, Step.of(batch, 5, number, True), True, 1.0)
        sums = {}
        for each in self.group.allgather(self.engine.take_sums()):
            add_to(sums, each)
        self.engine.write_back()
        if task.options.engine != "native":
            weights = b"".join(x.numpy().tobytes() for x in self.engine.model.trainable_variables)
            assert len(set(self.group.allgather(weights))) == 1
        if not self.model:
            return None, None
        return [x.numpy() / 0.1 for x in self.model.optimizer._momentums], logs_of(self.model, sums)


def trials(task, model, groups):
    """The other engines take long to trace, so they run alone and on all ranks."""
    for group in groups:
        yield "native", Trial(task, model, group, "native", threads=1 + (group.size == 2))
    for name in ENGINES.get(task.name, ()):
        for group in (x for x in groups if x.size == job.world.size or "ALONE_TOO" in os.environ):
            trial = Trial(task, model, group, name)
            yield name, trial
            trial.engine.end_training()


def against_stock(task, model, data, groups, batch, states):
    stock, masks = {}, isinstance(model, DIET) and not isinstance(model, DIET2DIET)
    masks = job.world.broadcast(masks)
    if model:
        tensors = RasaDataGenerator.prepare_batch(data._data_for_ids(data.data, batch))
        assert all(map(np.array_equal, task.training.examples.collate(batch, batch), tensors))
        for name, state in states.items():
            for variable, value in zip(state_of(model), state):
                variable.assign(value)
            masks_tokens.assign(
                masks and name == "trained"
            )  # With no masked token, stock forces one.
            stock[name] = stock_step(model, tensors)
    for engine, trial in trials(task, model, groups):
        for name, state in states.items():
            masks_tokens.assign(masks and name == "trained")
            for batcher in (WHOLE, SMALL):
                gradients, logs = trial.train(state, [batch], batcher)
                if model:
                    for variable, value in zip(state_of(model), state):
                        variable.assign(value)
                    expected, stock_logs, scaled = stock[name]
                    row = {"engine": engine, "state": name, "ranks": trial.group.size}
                    row.update(
                        budget=batcher.budget, logs=logs, stock_logs=stock_logs, scaled=scaled
                    )
                    yield {**row, "error": gradient_error(model, gradients, expected)}


def against_one_rank(task, model, groups, batches, state):
    """A user's own model has other draws than `native`, and so is compared with itself."""
    first = {}
    for engine, trial in trials(task, model, groups):
        for batcher in (WHOLE, SMALL):
            moments, logs = trial.train(state, batches, batcher)
            if model:
                found = np.concatenate([x.ravel() for x in moments])
                expected, first_logs = first.setdefault(engine == "own", (found, logs))
                # Adam moves a weight by a whole step even if its gradient is only a rounding error.
                error = float(np.abs(found - expected).mean() / np.abs(expected).mean())
                row = {"engine": engine, "ranks": trial.group.size, "budget": batcher.budget}
                yield {**row, "error": error, "logs": logs, "first_logs": first_logs}


def compare(fit, data, groups):
    task, model = job.world.broadcast(fit and fit.task), fit and fit.model
    # The last examples come from the end-to-end stories. Some come twice, as in balanced batches.
    count, states = task.training.examples.count, {"fresh": None, "trained": None}
    batch = np.concatenate([np.random.RandomState(0).permutation(count)[:14], [0, count - 1]])
    with without_noise(task.training.text_tokens):
        if model:
            make_variables(task, model)
            fresh = states["fresh"] = [x.numpy() for x in state_of(model)]
            masks_tokens.assign(False)
            Trial(task, model, Group(), "native").train(fresh, [batch[::2]] * 25, WHOLE, rate=0.01)
            states["trained"] = [x.numpy() for x in model.variables] + fresh[len(model.variables) :]
        quiet = list(against_stock(task, model, data, groups, batch, states))
    batches = [batch, batch[:2], np.arange(count)[::-1][:9]]
    return quiet, list(against_one_rank(task, model, groups, batches, states["trained"]))


def main():
    sys.path.insert(0, ".")
    sizes = [size for size in (2, 3) if size <= job.world.size]
    comms = [job.world.comm.Split(int(job.world.rank < size)) for size in sizes]
    groups = [Group()] * (job.world.rank == 0)
    groups += [Group(comm) for comm, size in zip(comms, sizes) if job.world.rank < size]
    fits, data = [], {}
    if job.world.rank == 0:

        def remember(stock, model, generator, *rest):
            data[model] = generator.model_data
            return stock(model, generator, *rest)

        with installed([Patch(request, "_dataset", remember)]):
            fits = fits_in(".", "native")
    count, rows = job.world.broadcast(len(fits)), {}
    for fit in fits or [None] * count:
        found = compare(fit, fit and data[fit.model], groups)
        rows.update({fit.task.name: found} if fit else {})
    if job.world.rank == 0:
        with open(sys.argv[1], "w") as file:
            json.dump(rows, file)


try:
    main()
except BaseException as error:
    job.failures.fail(describe(error))
