import sys

from tests.ranks import run

STILL_WRITING = """
import itertools, pathlib, tempfile, threading
from hvd_rasa.cluster.control.messages import Control
from hvd_rasa.cluster.control.failure import FailureWatch, use_scratch_folder

failures = FailureWatch(Control())
use_scratch_folder(failures)
pathlib.Path(tempfile.gettempdir(), "kept.cache").touch()
tempfile.mkdtemp(prefix="kept."), tempfile.NamedTemporaryFile(prefix="kept.", delete=False)
eval("tempfile.mkdtemp()", {"tempfile": tempfile, "__name__": "rasa.utils.common"})
with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile():
    threading.Timer(0.1, failures.fail_alone, ["another rank is gone", 0.2]).start()
    for number in itertools.count():
        try:
            pathlib.Path(folder, str(number % 50)).mkdir(parents=True, exist_ok=True)
        except OSError:
            pass
"""


def test_a_failure_removes_the_jobs_files_and_leaves_a_components(tmp_path):
    done = run([sys.executable, "-c", STILL_WRITING], TMPDIR=tmp_path)
    assert (done.status, done.output) == (1, "hvd-rasa: error: another rank is gone\n")
    assert [path.name[:5] for path in tmp_path.iterdir()] == ["kept."] * 3
