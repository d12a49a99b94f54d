"""Ends the job when a rank is frozen or cut off, or when all wait for each other.

Rank 0 exchanges heartbeats with every other rank. A stalled rank also tells rank 0 where it is.
"""

from __future__ import annotations

import ctypes
import os
import select
import threading
import time
from typing import Any, Callable, Sequence

from hvd_rasa.cluster.collectives.group import out_of_step
from hvd_rasa.cluster.control import deadlock
from hvd_rasa.cluster.control.failure import FailureWatch
from hvd_rasa.cluster.control.messages import Control, Tag
from hvd_rasa.util.console import logger

_LONGEST_INTERVAL = 5
# mpirun notices a lost node only while the job runs. Once it is ending the job, it waits for ever.
_WAIT_FOR_LAUNCHER = 18
_HEAD_START = 25  # Ranks above 1 wait this much longer, so that only one reports a silent rank 0.


class Heartbeat:
    def __init__(
        self, control: Control, nodes: Sequence[str], timeout: float, failures: FailureWatch
    ) -> None:
        self._control, self._nodes, self._timeout = control, nodes, timeout
        self._failures, self._interval = failures, min(timeout / 10, _LONGEST_INTERVAL)
        self._silence, self._listened = dict.fromkeys(control.peers, 0.0), time.monotonic()
        self._standstill = deadlock.Standstill(control.size)
        self._turns: list[deadlock.Wait | None] = [None] * control.size
        self._has_stopped, (stop_read, self._stop_write) = False, os.pipe()
        self._sender = threading.Thread(target=self._compile_sender(stop_read), daemon=True)
        self._sender.start()
        control.on("position", self._note_position)
        control.every(self._interval, self._listen)

    def stop(self) -> None:
        """Call before MPI is finalised."""
        self._has_stopped = True
        os.write(self._stop_write, b".")
        self._sender.join()

    def _compile_sender(self, stop_read: int) -> Callable[[], None]:
        from mpi4py import MPI

        mpi, tag = ctypes.CDLL(MPI.__file__), Tag.HEARTBEAT
        comm, byte = MPI._handleof(self._control.comm), MPI._handleof(MPI.BYTE)
        flag, status = (ctypes.c_int * 1)(), (ctypes.c_int64 * 16)()
        calls: list[tuple[Any, ...]] = []
        for peer in self._control.peers:
            calls.append((mpi.MPI_Send, flag, 0, byte, peer, tag, comm))
            # Probing lets MPI make progress, and so drain its queues of incoming messages.
            calls.append((mpi.MPI_Iprobe, peer, tag, comm, flag, status))
        pollfd = (ctypes.c_int * 2)(stop_read, select.POLLIN)
        return native_loop(
            [*calls, (ctypes.CDLL(None).poll, pollfd, 1, int(1000 * self._interval))]
        )

    def _listen(self) -> None:
        if self._has_stopped:
            return
        rank, now = self._control.rank, time.monotonic()
        # Time in which this rank was itself frozen does not count as the others' silence.
        waited, self._listened = min(now - self._listened, 2 * self._interval), now
        for peer in self._silence:
            self._silence[peer] += waited
            while message := self._control.comm.Improbe(peer, Tag.HEARTBEAT):
                message.Recv(bytearray())
                self._silence[peer] = 0
        limit = self._timeout + (_HEAD_START if rank > 1 else 0)
        if silent := [peer for peer, seconds in self._silence.items() if seconds > limit]:
            names = ", ".join(f"rank {peer} on {self._nodes[peer]}" for peer in silent)
            may_be_lost = rank < 2 and any(self._nodes[x] != self._nodes[rank] for x in silent)
            self._failures.fail_alone(
                f"{names} gave no sign of life for {self._timeout:g} s: it is frozen, or cut "
                "off from the network. HVD_RASA_TIMEOUT sets that time.",
                _WAIT_FOR_LAUNCHER if may_be_lost else 0,
            )
        position = rank, deadlock.turns.lasting(), deadlock.activity.stall(self._timeout)
        if self._note_position(*position) and rank:
            self._control.send(0, "position", *position)
        if rank == 0:
            self._judge()

    def _note_position(
        self, rank: int, turn: deadlock.Wait | None, stall: deadlock.Stall | None
    ) -> bool:
        """Returns whether this is a change."""
        before, self._turns[rank] = self._turns[rank], turn
        return self._standstill.note(rank, stall) or turn != before

    def _judge(self) -> None:
        if labels := deadlock.find_mismatch(self._turns):
            self._failures.fail(str(out_of_step(labels)))
        if stalls := self._standstill.end_round():
            places = f"{self._timeout:g} s (HVD_RASA_TIMEOUT):{deadlock.describe_stalls(stalls)}"
            if deadlock.is_deadlock(stalls):
                self._failures.fail(f"deadlock: the ranks have waited for each other for {places}")
            logger.warning(f"no rank has moved for {places}")


def native_loop(calls: Sequence[tuple[Any, ...]]) -> Callable[[], None]:
    """Compiles a loop that makes these calls in turn, until the last returns more than zero.

    Healthy code may hold the GIL for minutes, and the loop never needs it. Each call is a C
    function that returns an int, and its arguments: whole numbers, MPI's handles or ctypes arrays.
    Each fits one register, so no header is needed. Numba would take five times as long.
    """
    from llvmlite import binding, ir

    module, word, integer = ir.Module(), ir.IntType(64), ir.IntType(32)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "loop")
    entry, body, end = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    ir.IRBuilder(end).ret_void()
    builder = ir.IRBuilder(body)
    for call in calls:
        address, *arguments = (word(ctypes.cast(x, ctypes.c_void_p).value or 0) for x in call)
        kind = ir.FunctionType(integer, [word] * len(arguments))
        result = builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)
    builder.cbranch(builder.icmp_signed(">", result, integer(0)), end, body)

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(opt=0)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    compiled = ctypes.CFUNCTYPE(None)(engine.get_function_address("loop"))
    return lambda keep_alive=(engine, calls): compiled()  # type: ignore[misc]
