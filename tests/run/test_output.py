import json

from hypothesis import given
from hypothesis import strategies as st

from hvd_rasa.run.attempt import Line, Lines, Screen
from hvd_rasa.run.mpirun import TAGS
from hvd_rasa.util.notices import MARK, PROGRESS, Notice

TEXTS = st.lists(st.text("aé語 []:,0", max_size=8), max_size=4)


@given(st.lists(TEXTS, min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_lines_are_whole_however_the_pieces_arrive(by_rank, random):
    by_rank = [[f"{rank}{text}" for text in texts] for rank, texts in enumerate(by_rank)]
    left = {rank: "".join(f"{x}\n" for x in texts).encode() for rank, texts in enumerate(by_rank)}
    stream = b""
    while left := {rank: text for rank, text in left.items() if text}:
        rank = random.choice(sorted(left))
        size = random.randint(1, left[rank].index(b"\n") + 1)
        stream += b"[1,%d]<stdout>:%s" % (rank, left[rank][:size])
        left[rank] = left[rank][size:]
    lines, found = Lines(TAGS["Open MPI 4"]), []
    while stream:
        size = random.randint(1, 30)
        found += lines.add(stream[:size])
        stream = stream[size:]
    for rank, texts in enumerate(by_rank):
        assert [line.text for line in found if line.text[0] == str(rank)] == texts


def test_notices_noise_redraws_and_mpiruns_own_lines_are_told_apart():
    notice = Notice(PROGRESS, "epoch 1")
    stream = (
        f"[rank 0]:begun, {MARK}{json.dumps(notice)}\n[rank 0]:ended\n"
        "[rank 1]:E0000 cuda_dnn.cc:8579] Unable to register cuDNN factory: Attempting\n"
        "[rank 1]:1/3\b\b\b\r2/3\r3/3\r\n= BAD TERMINATION\n[rank 0]:Name: "
    )
    lines = Lines(TAGS["MPICH"])
    assert list(lines.add(stream.encode())) == [
        notice,
        Line("begun, ended", True),
        Line("3/3", True),
        Line("= BAD TERMINATION", False),
    ]
    assert lines.unfinished() == "Name: " and list(lines.end()) == [Line("Name: ", True)]


def test_open_mpi_5_tags_only_the_first_line_of_a_write():
    rule = "-" * 74
    stream = f"[1,0]<stderr>: a\nb\nc[1,1]<stderr>: d\ne\n[1,0]<stderr>: f\n{rule}\nit died\n"
    lines = list(Lines(TAGS["Open MPI 5"]).add(stream.encode()))
    assert [line.text for line in lines if line.is_from_rank] == ["a", "b", "d", "e", "cf"]
    assert [line.text for line in lines if not line.is_from_rank] == [rule, "it died"]


def test_the_bar_goes_on_from_one_model_to_the_next():
    screen = Screen()
    screen.note(Notice(PROGRESS, "", "DIET", 0.6))
    screen.note(Notice(PROGRESS, "setting up TED"))
    assert screen.progress() == "[############........] 60%, setting up TED"
    screen.note(Notice(PROGRESS, "TED epoch 1/4", "TED", 0.7, 9))
    assert screen.progress() == "[##############......] 70%, 9 s left, TED epoch 1/4"


def test_models_that_train_side_by_side_share_one_bar():
    screen = Screen()
    screen.note(Notice(PROGRESS, "DIET epoch 2/4", "DIET", 0.25, 90))
    screen.note(Notice(PROGRESS, "TED epoch 4/4", "TED", 0.75, 5))
    expected = "[##########..........] 50%, 1 min 30 s left, DIET epoch 2/4, TED epoch 4/4"
    assert screen.progress() == expected
    for name in ("DIET", "TED"):
        screen.note(Notice(PROGRESS, "", name, 1))
    screen.note(Notice(PROGRESS, "writing the model"))
    assert screen.progress() == "writing the model"
