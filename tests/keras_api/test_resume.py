import re
import signal

import pytest

from tests import soak

pytestmark = pytest.mark.slow


@pytest.mark.one_stack
def test_a_killed_fit_ends_with_the_same_weights(tmp_path):
    ((done, difference),) = soak.soak(soak.Keras(), tmp_path, 1)
    assert difference <= 1e-6
    assert len(re.findall(r"Resuming from epoch \d, step \d+", done.output)) == 1


@pytest.mark.thorough
def test_after_ctrl_c_two_ranks_go_on_as_three(tmp_path):
    soak.interrupt(soak.Keras(), tmp_path, 5, signal.SIGINT)
    output = soak.finish(soak.Keras(), tmp_path, ranks=3).output
    assert "Resuming from" in output and float(re.search(r"accuracy (\S+)", output)[1]) > 0.9
