"""The hook, the compiled update, sparse rows and shards, against plain Keras on whole batches."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.cluster.collectives.backend import HorovodBackend, world_backend
from hvd_rasa.cluster.collectives.group import Group, Lockstep
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import KERAS_3
from hvd_rasa.compat.optimizers import build_optimizer, is_built, optimizer_state
from hvd_rasa.data_parallel import distributed_optimizer
from hvd_rasa.data_parallel.update import synchroniser
from hvd_rasa.data_parallel.update.synchroniser import synchroniser_of
from hvd_rasa.keras_fit.train_step import step_wrapper
from tests.data_parallel.on_ranks.problem import (
    RANK,
    RANKS,
    X,
    Y,
    assert_same_weights,
    case,
    distributed,
    keras,
    network,
    several_ranks,
    shares,
    train_plainly,
    whole_batches,
)
from tests.gpu_audit import audit

optimizers, thorough = keras.optimizers, pytest.mark.thorough
SHAPES = [(600, 16), (3, 2, 2), (5,), ()]
COMPILED, SPARSE, SHARDED = {"jit_compile": True}, {"sparse_rows": True}, {"shard_update": True}


def adam(**options):
    return optimizers.Adam(0.01, epsilon=1e-3, **options)  # This epsilon lets a wrong scale show.


def adamw(**options):
    rate = optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
    optimizer = optimizers.AdamW(rate, weight_decay=0.3, epsilon=1e-2, **options)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def branching_sgd():
    """Keras has a conditional in this schedule, and another in the average."""
    rate = optimizers.schedules.CosineDecayRestarts(0.1, 3)
    return optimizers.SGD(rate, 0.9, use_ema=True, ema_overwrite_frequency=2)


def gate(gradients, variables):
    """It is not linear, so it is right only on the mean of all ranks."""
    return [g + tf.where(g > 0, 0.3 * v, 0.0) for g, v in zip(gradients, variables)]


def fitted(model, optimizer, epochs=2, first=0):
    if optimizer:
        model.compile(optimizer, "mse")
    model.fit(shares(), epochs=first + epochs, initial_epoch=first, verbose=0)
    return model


def make_variables():
    random, names = np.random.default_rng(0), ["table", "kernel", "bias", "scale"]
    kind = keras.Variable if KERAS_3 else tf.Variable
    return [kind(np.float32(random.normal(size=x)), name=n) for x, n in zip(SHAPES, names)]


def gradients_on(rank, step):
    """The table has repeated rows. In step 2 the bias has no gradient, and in 3 only on rank 0."""
    random = np.random.default_rng([rank, step])
    rows = random.integers(0, 500 if step == 1 else 12 * (step + 1), 150 if step == 1 else 9)
    values = np.float32(random.normal(size=(len(rows), 16)))
    table = tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant(SHAPES[0]))
    kernel, bias, scale = (tf.constant(np.float32(random.normal(size=x))) for x in SHAPES[1:])
    return [table, kernel, None if step == 2 or (step == 3 and rank) else bias, scale]


def mean_gradients(step):
    """Rank r has the weight r + 1."""
    means = []
    for parts in zip(*(gradients_on(rank, step) for rank in range(RANKS))):
        given = [(r + 1) * tf.convert_to_tensor(x) for r, x in enumerate(parts) if x is not None]
        means.append(sum(given) / sum(range(RANKS + 1)) if given else None)
    return means


def assert_close(ours, theirs, tolerance=1e-5):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), 0, tolerance, equal_nan=False)


def poisoned(gradients, rank=RANKS - 1):
    return [gradients[0], gradients[1] * (np.nan if rank == RANK else 1), *gradients[2:]]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        case(adamw, COMPILED, in_ci=True),
        case(adamw, SPARSE, in_ci=True),
        case(lambda: adamw(global_clipnorm=2.0), {**SHARDED, **SPARSE}, in_ci=True),
        case(lambda: adamw(clipnorm=1.5), SHARDED, in_ci=True),
        case(lambda: adam(clipvalue=0.3), SHARDED, in_ci=True),
        case(adam, {**COMPILED, **SPARSE}, in_ci=False),
        case(lambda: hvd_rasa.LARS(0.5, weight_decay=0.1), COMPILED, in_ci=False),
        case(lambda: optimizers.RMSprop(0.01, momentum=0.5, clipnorm=1.0), COMPILED, in_ci=False),
        case(lambda: optimizers.Adafactor(0.01), COMPILED, in_ci=False),
    ],
)
def test_an_own_loop_with_missing_gradients_and_a_skip(make, options):
    ours, theirs, plain = make_variables(), make_variables(), make()
    optimizer = distributed(make(), 1, **options)
    for step in range(5):
        if step == 2:
            optimizer.apply_gradients(zip(poisoned(gradients_on(RANK, 0)), ours))
        optimizer.apply_gradients(zip(gradients_on(RANK, step), ours), weight=RANK + 1)
        plain.apply_gradients(zip(mean_gradients(step), theirs))
        assert_close(ours, theirs)
    optimizer.flush()
    if "shard_update" in options:
        assert not is_built(optimizer)
        optimizer.gather_state()
        assert is_built(optimizer) == (RANK == 0)
    if is_built(optimizer):
        assert_close(optimizer_state(optimizer), optimizer_state(plain))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        case(branching_sgd, COMPILED, in_ci=not KERAS_3),
        case(adam, {**SHARDED, **SPARSE}, in_ci=False),
        case(adam, {**COMPILED, **SPARSE}, in_ci=False),
    ],
)
def test_fit_on_uneven_shares(make, options):
    model = fitted(network(), distributed(make(), **options))
    assert_same_weights(model, train_plainly_to_the_end(make()))


def train_plainly_to_the_end(optimizer):
    model = train_plainly(network(0), optimizer)
    optimizer.finalize_variable_values(model.trainable_variables)
    return model


@thorough
def test_a_sharded_fit_is_saved_with_its_moments_and_goes_on(tmp_path):
    options = {"kernel_constraint": keras.constraints.MaxNorm(1.0)}
    model = fitted(network(**options), distributed(adam(), **SHARDED), epochs=1)
    assert is_built(model.optimizer) == (RANK == 0)
    model.save(path := tmp_path / ("model.keras" if KERAS_3 else "model.h5"))
    reference = train_plainly(network(0, **options), adam())
    loaded = keras.models.load_model(path)
    distributed(loaded.optimizer, **SHARDED)
    assert_same_weights(fitted(loaded, None, epochs=1, first=1), reference)


@pytest.mark.parametrize("frequency", ["epoch", case(7, in_ci=False)])
def test_a_checkpoint_in_the_middle_of_a_sharded_fit_has_the_moments(frequency, tmp_path):
    path = str(tmp_path / ("{epoch}.keras" if KERAS_3 else "{epoch}.h5"))
    model, plain = network(), network(0)
    model.compile(distributed(adam(), **SHARDED), keras.losses.MeanSquaredError())
    saving = keras.callbacks.ModelCheckpoint(path, save_freq=frequency)
    model.fit(shares(), epochs=2, callbacks=[saving], verbose=0)
    plain.compile(adam(), "mse")
    for number, batch in enumerate(whole_batches(), 1):
        plain.train_on_batch(X[batch], Y[batch])
        if number == (10 if frequency == "epoch" else frequency) and RANK == 0:
            saved = keras.models.load_model(path.format(epoch=1))
            assert_close(optimizer_state(saved.optimizer), optimizer_state(plain.optimizer))
    assert_same_weights(model, plain)


@pytest.mark.parametrize("options", [case({}, in_ci=KERAS_3), case(COMPILED, in_ci=False)])
def test_the_hook_acts_on_the_mean_gradient(options):
    """Keras 3 gives the optimizer gradients that still hold the loss scale."""
    reference, plain = network(0), optimizers.SGD(0.1)
    for batch in whole_batches():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((reference(X[batch]) - Y[batch]) ** 2) + sum(reference.losses)
        variables = reference.trainable_variables
        plain.apply_gradients(zip(gate(tape.gradient(loss, variables), variables), variables))
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        optimizers.SGD(0.1), dynamic_growth_steps=7
    )
    model = fitted(network(), distributed(optimizer, after_reduction=gate, **options))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("options", [{}, COMPILED])
def test_a_hook_that_clips_hides_no_overflow_from_the_loss_scaler(options):
    def clip(gradients, _):
        return [tf.clip_by_value(gradient, -1, 1) for gradient in gradients]

    weight, scaler = make_variables()[2], keras.mixed_precision.LossScaleOptimizer(adam())
    before = weight.numpy()
    distributed(scaler, 1, after_reduction=clip, **options)
    scaler.apply_gradients([(tf.fill([5], np.inf), weight)])
    assert np.array_equal(weight.numpy(), before)
    assert float(scaler.scale_loss(1.0) if KERAS_3 else scaler.loss_scale) == 2**14


def test_shards_take_a_hook_and_hold_only_their_part_of_the_moments():
    ours, theirs, plain = make_variables(), make_variables(), adam()
    optimizer = distributed(adam(), 1, after_reduction=gate, **SHARDED)
    for step in (0, 1):
        optimizer.apply_gradients(zip(gradients_on(RANK, step), ours), weight=RANK + 1)
        plain.apply_gradients(zip(gate(mean_gradients(step), theirs), theirs))
    assert_close(ours, theirs)
    held = synchroniser_of(optimizer)._sharded._moments[0].shape[0]
    assert abs(held - sum(map(np.prod, SHAPES)) / RANKS) < 1


@several_ranks
@pytest.mark.parametrize("options", [SPARSE, {**SHARDED, **SPARSE}])
def test_only_the_rows_in_use_travel(options, monkeypatch):
    variables, sent, backend = make_variables(), [], world_backend()
    optimizer = distributed(adam(), 1, **options)

    def allreduce(doing, *vectors):
        sent.extend(vector.shape[0] for vector in vectors)
        return type(backend).allreduce(backend, doing, *vectors)

    monkeypatch.setattr(backend, "allreduce", allreduce)
    optimizer.apply_gradients(zip(gradients_on(RANK, 0), variables))
    assert 600 < sum(sent) < 600 * 16 / 5


@thorough
@several_ranks
@pytest.mark.parametrize("options", [COMPILED, SPARSE, SHARDED])
def test_compression_is_honoured(options):
    ours, theirs, plain = make_variables(), make_variables(), optimizers.Adam(0.1, epsilon=1.0)
    optimizer = optimizers.Adam(0.1, epsilon=1.0)
    distributed(optimizer, 1, compression="bfloat16", **options)
    optimizer.apply_gradients(zip(gradients_on(RANK, 0), ours), weight=RANK + 1)
    plain.apply_gradients(zip(mean_gradients(0), theirs))
    assert_close(ours, theirs, 1e-4)
    assert np.abs(ours[0].numpy() - theirs[0].numpy()).max() > 1e-6


def flat(gradients):
    return tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)


@pytest.mark.parametrize("is_alone", [False, True])
def test_an_adapter_applies_its_own_sum_on_its_own_ranks(is_alone, monkeypatch, capfd):
    if is_alone and RANK:
        return
    for name in ("world", "world_backend", "rendezvous"):
        monkeypatch.delattr(synchroniser, name)
    monkeypatch.delattr(distributed_optimizer, "world")
    ours, theirs, plain = make_variables(), make_variables(), adam()
    ranks = Lockstep(Group() if is_alone else current_job().world)
    optimizer = distributed(adam(), 1, after_reduction=gate, ranks=ranks, **COMPILED)
    optimizer.build(ours)
    driver = synchroniser_of(optimizer)
    share = (RANK + 1) / sum(range(RANKS + 1))

    def skip(times):
        for _ in range(times):
            driver.apply_summed(flat(poisoned(mean_gradients(0), ranks.size - 1)))

    for step in (0, 1, 4):
        mine = mean_gradients(step) if is_alone else gradients_on(RANK, step)
        skip(4 * (step == 1))
        driver.apply_summed(flat(mine) * (1 if is_alone else share))
        plain.apply_gradients(zip(gate(mean_gradients(step), theirs), theirs))
    assert_close([*ours, *optimizer_state(optimizer)], [*theirs, *optimizer_state(plain)])
    assert driver.compiled_update.experimental_get_tracing_count() == 1
    assert audit(driver.compiled_update.get_concrete_function()) == ([], [], [])

    driver.guard.name = "DIET"
    driver.guard.report()
    driver.guard.end_training()
    warning = "skipped 4 updates on all ranks: in DIET, the gradient is not finite"
    assert capfd.readouterr().err.count(warning) == (RANK == 0)
    skip(3)
    with pytest.raises(hvd_rasa.HvdRasaError, match="ended with 3 skipped updates in a row"):
        driver.guard.end_training()
    skip(2)
    driver.apply_summed(flat(mean_gradients(0)))
    with pytest.raises(hvd_rasa.HvdRasaError, match=r"5 updates in a row .* in DIET"):
        driver.guard.report()

    distributed_optimizer.undistribute(optimizer)
    assert vars(optimizer).keys() == vars(plain).keys()
    distributed(optimizer, 1, ranks=ranks).build(ours)
    synchroniser_of(optimizer).apply_summed(flat(mean_gradients(0)))
    assert int(optimizer.iterations) == 5


@pytest.mark.parametrize(
    "make",
    [
        branching_sgd,
        optimizers.Nadam,
        lambda: keras.mixed_precision.LossScaleOptimizer(adam()),
        *([] if KERAS_3 else [lambda: optimizers.legacy.Adam(0.1)]),
    ],
)
def test_no_optimizer_leaves_a_branch_or_moves_on_a_skip(make):
    ours, theirs, plain = make_variables()[2:], make_variables()[2:], make()
    optimizer = distributed(make(), 1, ranks=Lockstep(Group()), **COMPILED)
    build_optimizer(optimizer, ours)
    build_optimizer(plain, theirs)
    update = synchroniser_of(optimizer).compiled_update
    reference = tf.function(lambda g: plain.apply_gradients(zip(g, theirs)) is None)
    for step in (0, 1, 4):
        update(flat(mean_gradients(step)[2:]))
        reference(mean_gradients(step)[2:])
        update(tf.fill([6], np.nan))
        if isinstance(plain, keras.mixed_precision.LossScaleOptimizer):
            reference([tf.fill([5], np.nan), tf.constant(np.nan)])
    assert_close([*ours, *optimizer_state(optimizer)], [*theirs, *optimizer_state(plain)])
    assert audit(update.get_concrete_function()) == ([], [], [])


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (hvd_rasa.LARS, SHARDED, "Adam or AdamW, not .*LARS"),
        (lambda: adam(amsgrad=True), SHARDED, "amsgrad"),
        (lambda: adam(use_ema=True), SHARDED, "use_ema"),
        (lambda: keras.mixed_precision.LossScaleOptimizer(adam()), SHARDED, "LossScaleOptimizer"),
        (adam, {**SHARDED, **COMPILED}, "with jit_compile"),
        (adam, {"sparse_rows": "no"}, "sparse_rows"),
        (adam, {"after_reduction": 1}, "after_reduction"),
    ],
)
def test_what_would_not_be_exact_is_refused(make, options, words):
    with pytest.raises(hvd_rasa.HvdRasaError, match=words):
        distributed(make(), **options)


def test_shards_refuse_what_comes_later(tmp_path):
    model = network()
    model.compile(distributed(adam(), **SHARDED), "mse")
    with pytest.raises(hvd_rasa.HvdRasaError, match="with Snapshots"):
        model.fit(shares(), callbacks=[hvd_rasa.callbacks.Snapshots(tmp_path)], verbose=0)
    with pytest.raises(hvd_rasa.HvdRasaError, match="no float32 weight"):
        model.optimizer.apply_gradients([(tf.ones([], tf.float64), tf.Variable(np.float64(1)))])
    with pytest.raises(hvd_rasa.HvdRasaError, match="with a LossScaleOptimizer"):
        keras.mixed_precision.LossScaleOptimizer(model.optimizer)


@several_ranks
def test_a_compiled_step_over_horovod_downloads_only_to_compare_ranks(monkeypatch):
    """It comes last, since Horovod's thread polls from now on."""
    monkeypatch.setattr(synchroniser, "world_backend", lambda: HorovodBackend(world()))
    model = network()
    model.compile(distributed(adam(), **COMPILED), "mse", metrics=["mae"])
    step = tf.function(step_wrapper(model).run)
    found = audit(step.get_concrete_function((tf.TensorSpec([None, 4]), tf.TensorSpec([None, 2]))))
    # The rendezvous and the drift check are in branches that the host decides on.
    assert len(found.no_kernel) == 2 and all(x.startswith("cond") for x in found.no_kernel)
    assert set(found.downloads) <= set(found.no_kernel)
