import ctypes
import os
import threading

from hvd_rasa.cluster.control.heartbeat import native_loop

LIBC = ctypes.CDLL(None)


def test_a_native_loop_repeats_its_calls_until_the_last_is_positive():
    seen, answers = [], iter([0, -1, 1])
    note = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)(
        lambda *arguments: seen.append(arguments) or 1
    )
    ask = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: next(answers))
    native_loop([(note, 2**63, 0), (note, 7, 3), (ask,)])()
    assert seen == [(2**63, 0), (7, 3)] * 3


def test_it_runs_while_another_thread_holds_the_gil():
    (gate, open_gate), (beats, beat) = os.pipe(), os.pipe()
    byte = ctypes.create_string_buffer(1)
    waiting = [(LIBC.write, beat, byte, 1), (LIBC.read, gate, byte, 1)]
    thread = threading.Thread(target=native_loop([*waiting, (LIBC.write, beat, byte, 1)]))
    thread.start()
    os.read(beats, 1)
    holding = ctypes.PyDLL(None)
    holding.write(open_gate, byte, 1)
    assert holding.poll((ctypes.c_int * 2)(beats, 1), 1, 60_000) == 1
    thread.join()
