"""Adam that leaves a row alone until it is needed makes the updates of one that does not."""

import numpy as np
import pytest

from hvd_rasa.kernels.adam import adam, flushing_denormals

ROWS, STEPS = 12, 30
L2 = np.linspace(0, 0.1, ROWS, dtype=np.float32)
RATES = np.linspace(0.01, 0.02, STEPS, dtype=np.float32)


def problem(width):
    """The last row never has a gradient."""
    random = np.random.default_rng(0)
    steps = [np.flatnonzero(random.random(ROWS - 1) < 0.3) for _ in range(STEPS)]
    gradients = [random.normal(size=(len(rows), width)).astype(np.float32) for rows in steps]
    return random.normal(size=(ROWS, width)).astype(np.float32), list(zip(steps, gradients))


def lazily(width, catches_up_every):
    weights, steps = problem(width)
    state, penalty = np.stack([weights, 0 * weights, 0 * weights]), 0
    given = *state.reshape(3, -1), width, L2, np.zeros(ROWS, np.int32), np.zeros(ROWS, np.uint8)
    for step, (rows, gradient) in enumerate(steps, 1):
        penalty += adam(*given, rows, gradient, RATES[:step], 0.1, 0.001, 1e-7)
        if step % catches_up_every == 0:
            penalty += adam(*given, np.arange(ROWS), gradient[:0], RATES[:step], 0.1, 0.001, 1e-7)
    return state, penalty


@pytest.mark.parametrize("width", [3, 20, 64])
def test_updates_and_penalty_are_those_of_every_row_in_every_step(width):
    (weights, steps), means, squares, penalty = problem(width), 0, 0, 0
    for rate, (rows, given) in zip(RATES, steps):
        gradient = np.zeros(weights.shape)
        gradient[rows] = given
        gradient += (gradient > 0) * 2 * L2[:, None] * weights
        penalty += (L2[:, None] * weights**2).sum()
        means, squares = 0.9 * means + 0.1 * gradient, 0.999 * squares + 0.001 * gradient**2
        weights = weights - rate * means / (np.sqrt(squares) + 1e-7)
    state, found = lazily(width, STEPS)
    np.testing.assert_allclose(state, [weights, means, squares], rtol=1e-4, atol=1e-5)
    assert found == pytest.approx(penalty, rel=1e-5)


def test_a_snapshot_at_any_time_changes_no_bit():
    assert len({lazily(20, every)[0].tobytes() for every in (1, 3, 10, STEPS)}) == 1


def test_denormals_are_flushed_only_within_the_block():
    tiny = np.full(1, 1e-30, np.float32)
    with flushing_denormals():
        inside = tiny * np.float32(1e-10)
    assert inside == 0 and tiny * np.float32(1e-10) > 0
