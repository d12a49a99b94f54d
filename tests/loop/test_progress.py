from hvd_rasa.loop import progress
from hvd_rasa.loop.progress import ProgressPrinter, Reading


def test_a_slow_rate_is_not_rounded_to_zero():
    speeds = [Reading(0, 1, 1, 1, 4, seconds, None).speed for seconds in (50, 1.6, 0.002)]
    assert speeds == ["0.08 examples/s", "2.5 examples/s", "2,000 examples/s"]


def test_the_time_left_leaves_out_tracing_and_what_was_done_before_a_resume(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "perf_counter", lambda: clock[0])
    printer = ProgressPrinter()
    for clock[0], step in [(100, 1), (104, 2), (112, 4)]:  # noqa: B020
        printer.show(Reading(8, 10, step, 10, 1, 1, None))
    first, second = capsys.readouterr().err.splitlines()
    assert "left" not in first and second.endswith("batch 4/10: about 1 examples/s, 1 min 4 s left")
