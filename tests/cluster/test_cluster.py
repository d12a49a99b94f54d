import sys
from pathlib import Path

import pytest

from tests.ranks import run, run_script


@pytest.mark.slow
def test_waiting_ranks_sleep_and_share_one_copy_of_the_data_on_a_host():
    run_script(3, Path(__file__).with_name("on_ranks.py"), timeout=60).succeeded()


@pytest.mark.parametrize(("variables", "loaded"), [({}, False), ({"HVD_RASA": 1}, True)])
def test_unlaunched_python_loads_nothing_and_launched_only_the_hook(variables, loaded):
    script = "import sys; print([x in sys.modules for x in ('hvd_rasa', 'numpy', 'mpi4py')])"
    done = run([sys.executable, "-c", script], **variables).succeeded()
    assert done.output.strip() == str([loaded, False, False])
