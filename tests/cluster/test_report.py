import json
from argparse import Namespace

import pytest

from hvd_rasa import HvdRasaError
from hvd_rasa.cli import report
from hvd_rasa.cluster.report import PHASES, check_report_path, summarise_report


def test_the_reports_folder_is_made_and_a_bad_path_gets_its_own_cause(tmp_path):
    check_report_path(str(tmp_path / "out/deep/r.json"))
    assert (tmp_path / "out/deep").is_dir()
    (tmp_path / "file").touch()
    for name, cause in {"out": "is a folder", "file/r.json": "file cannot be made"}.items():
        with pytest.raises(HvdRasaError, match=cause):
            check_report_path(str(tmp_path / name))


def test_only_our_own_report_and_picture_are_replaced(tmp_path):
    path, picture = tmp_path / "r.json", tmp_path / "r.png"
    for text in ("language: en", '{"version": 1}', "7"):
        path.write_text(text)
        for name in (str(path), "/dev/null"):
            with pytest.raises(HvdRasaError, match="is no report"):
                check_report_path(name)
    path.write_text(json.dumps(report_of((9, 1))))
    check_report_path(str(path))
    for _ in range(2):
        report.run(Namespace(file=path, out=None))
    picture.write_text("the user's own")
    with pytest.raises(HvdRasaError, match="did not draw it"):
        report.run(Namespace(file=path, out=None))


def report_of(*by_rank, **more):
    """In the first release's form. Each rank is given as its seconds of compute and of waiting."""

    def account(compute, waiting, steps):
        seconds = {**dict.fromkeys(PHASES, 0), "compute": compute, "waiting": waiting}
        return {"seconds": seconds, "steps": steps}

    parts = [{"command": account(0, 0, 0), "DIET": account(*each, 5)} for each in by_rank]
    ranks = [{"rank": rank, "components": each, **more} for rank, each in enumerate(parts)]
    return {"version": 1, "ranks": ranks}


def test_the_summary_gives_at_most_one_piece_of_advice():
    busy, idle = [(90, 10)] * 4, [(100, 0), *[(20, 80)] * 3]
    assert summarise_report(report_of(*busy)).splitlines() == [
        "finished in 1 min 40 s on 4 ranks",
        "  starting, preparing and saving: 0 s",
        "  DIET: 1 min 40 s on 4 ranks (compute 90%, waiting 10%)",
    ]
    assert summarise_report(report_of(*idle)).endswith("60% of their time, so try 2 ranks.")
    summary = summarise_report(report_of(*idle, slow_paths=["this was slow"]))
    assert summary.endswith("advice: this was slow") and summary.count("advice") == 1


def test_a_model_whose_steps_are_mostly_communication_is_called_too_small():
    small = report_of((30, 10), (30, 10))
    assert "advice" not in summarise_report(small)
    small["ranks"][0]["components"]["DIET"]["seconds"].update(communication=60, preparation=500)
    assert "too small to gain from more ranks: communication and waiting took 70%" in (
        summarise_report(small)
    )


def test_a_report_of_the_first_release_is_drawn_and_another_file_is_named(tmp_path):
    path = tmp_path / "r.json"
    path.write_text(json.dumps(report_of((9, 1), (8, 2))), encoding="utf-8-sig")
    report.run(Namespace(file=path, out=tmp_path / "r.svg"))
    assert "rank 1" in (tmp_path / "r.svg").read_text()
    for text, cause in {
        "[1]": "not a report",
        "{": "not a report",
        '{"version": 2}': "Upg",
    }.items():
        path.write_text(text)
        with pytest.raises(HvdRasaError, match=cause):
            report.run(Namespace(file=path, out=None))
