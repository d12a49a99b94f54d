import pytest

from hvd_rasa.loop import progress
from hvd_rasa.loop.progress import JobPart, ProgressPrinter, Reading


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


def test_the_time_left_covers_later_models_at_the_pace_of_this_one(monkeypatch, capsys):
    clock, notices = [0.0], []
    monkeypatch.setattr(progress.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(progress, "has_terminal", lambda: True)
    monkeypatch.setattr(progress, "show_status", lambda *notice: notices.append(notice[2:]))
    printer = ProgressPrinter(share=JobPart(before=5, own=20, after=15))
    for clock[0], epoch in [(9, 0), (18, 1)]:  # noqa: B020
        printer.show(Reading(epoch, 5, 1, 1, 1, 1, {}))
    printer.end()
    # The model takes 45 s in place of 20, so the 15 s after it count double.
    assert notices == [(9 / 40, None), (13 / 40, pytest.approx(27 + 30)), (25 / 40,)]
    assert capsys.readouterr().err.endswith("27 s left, about 57 s until all models are trained\n")
