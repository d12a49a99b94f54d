import numpy as np
import pytest

from hvd_rasa.kernels import tiles
from hvd_rasa.kernels.draws import SECOND, threshold_of, uniform
from hvd_rasa.kernels.vectors import TILE


def test_draws_are_uniform_and_independent():
    keys = [(key + use * SECOND) % 2**32 for key in (0, 1, 12345) for use in (1, 2, 3)]
    draws = np.array([uniform(key, np.arange(400), 256) for key in keys])
    assert draws.min() >= 0 and draws.max() < 1
    for each in draws:
        counts, _ = np.histogram(each, 20, (0, 1))
        assert np.abs(counts / (each.size / 20) - 1).max() < 0.06
    neighbours = [np.roll(draws[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef([x.ravel() for x in (*draws, *neighbours)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.015


@pytest.mark.parametrize("tokens", [1, 150])
def test_dropout_draws_by_each_tokens_slot(tokens):
    slots = np.random.default_rng(0).permutation(1000)[:tokens].astype(np.uint32)
    x, y = np.ones((2, -(-tokens // TILE), 21, TILE), np.float32)
    tiles.dropout(x, x[:0], slots, 7, threshold_of(0.2), 1.25, np.empty(TILE, np.uint32), y)
    tiles.to_rows(y, rows := np.empty((tokens, 21), np.float32))
    np.testing.assert_equal(rows, 1.25 * (uniform(7, slots, 21) >= 0.2))
