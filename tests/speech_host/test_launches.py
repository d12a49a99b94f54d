"""Runs `on_ranks.py` on one, two and three ranks."""

import sys
from pathlib import Path

import pytest

from tests.ranks import CHECKOUT, mpirun, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "selection"),
    [
        (2, "finite or noise"),
        (3, "graph-transducer or xla-ctc or synchronised"),
        pytest.param(1, "accumulation", marks=pytest.mark.thorough),
        pytest.param(2, "accumulation or synchronised", marks=pytest.mark.thorough),
        pytest.param(3, "graph-ctc or xla-transducer", marks=pytest.mark.thorough),
    ],
)
def test_updates_are_stocks(ranks, selection):
    options = ["-xq", "--capture=no", "--tb=short", "-p", "no:cacheprovider", "-k", selection]
    suite = Path(__file__).with_name("on_ranks.py")
    command = [*mpirun(ranks), sys.executable, "-m", "pytest", *options, suite]
    run(command, CHECKOUT, 900, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1).succeeded()
