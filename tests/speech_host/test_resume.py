import re
import signal

import pytest

from tests import soak

pytestmark = pytest.mark.slow


def test_a_killed_run_ends_with_the_same_weights(tmp_path):
    ((done, difference),) = soak.soak(soak.Speech(), tmp_path, 1)
    assert difference <= 1e-6
    assert len(re.findall(r"Resuming from epoch \d, step \d+", done.output)) == 1


@pytest.mark.thorough
def test_after_sigterm_two_ranks_go_on_as_three(tmp_path):
    case, folder = soak.Speech(), tmp_path / "project"
    case.make(folder)
    assert soak.interrupt(case, folder, 8, signal.SIGTERM, rank=1).output.count("by SIGTERM") == 1
    output = soak.finish(case, folder, ranks=3).output
    assert "Resuming from epoch 2" in output and "epoch 1/3" not in output
