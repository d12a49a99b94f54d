from types import SimpleNamespace

import tensorflow as tf

from hvd_rasa.cluster.devices import trial


def test_trials_name_an_error_a_wrong_result_and_a_silent_move_to_another_device(monkeypatch):
    def moves(ones):
        return type("Elsewhere", (), {"device": "/device:GPU:0"})

    broken = {
        "an error": lambda ones: tf.debugging.check_numerics(ones / 0, "no cuDNN"),
        "a doubling": lambda ones: 2 * ones,
        "a move": moves,
    }
    monkeypatch.setattr(trial, "TRIALS", {**trial.TRIALS, **broken})
    faults = trial.device_faults("CPU")
    assert list(faults) == list(broken)
    assert "no cuDNN" in faults["an error"] and "wrong result" in faults["a doubling"]
    assert "not on the CPU" in faults["a move"]


def test_an_allreduce_that_fails_or_adds_wrongly_is_named():
    def fault(allreduce):
        hvd = SimpleNamespace(allreduce=allreduce, rank=lambda: 1, size=lambda: 2, Sum=None)
        return trial.allreduce_fault(hvd, "CPU")

    assert fault(lambda mine, op: mine + 1) is None
    assert "wrong result" in fault(lambda mine, op: mine)
    assert "no NCCL" in fault(lambda mine, op: tf.debugging.check_numerics(mine / 0, "no NCCL"))
