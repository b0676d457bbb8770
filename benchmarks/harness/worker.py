"""A process that prepares rows, keeps them, and times one when it is asked to."""

import multiprocessing
import os
import re
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness.rows import Address
from benchmarks.harness.timing import Timer

Result = dict[str, Any]

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out.of.memory|ALLOC_FAILED", re.IGNORECASE)
_BROKEN_CONTEXT = re.compile("CUDA.error|illegal|launch failure|misaligned", re.IGNORECASE)


class Worker:
    """The runner's end. PyTorch and JAX never share a process."""

    def __init__(self, is_torch: bool, kernels: bool) -> None:
        self.is_torch, self.alive = is_torch, True
        self.held: list[Address] = []
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kernels), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, verb: str, address: Address) -> None:
        self.pipe.send((verb, address))

    def answer(self, timeout: float = 0) -> Result:
        """The reply to `ask`. A worker that crashed, hangs or can no longer use the GPU is stopped."""
        try:
            result = self.pipe.recv() if self.pipe.poll(timeout) else {"error": "timed out", "fatal": True}
        except (EOFError, OSError):
            self._process.join(5)
            result = {"error": f"the worker died with status {self._process.exitcode}", "fatal": True}
        if result.pop("fatal", False):
            self.stop()
        return result

    def stop(self) -> None:
        self.alive = False
        self._process.kill()

    def join(self) -> None:
        self._process.join()


def ran_out_of_memory(result: Result) -> bool:
    return bool(_OUT_OF_MEMORY.search(result.get("error", "")))


def _serve(pipe: Connection, kernels: bool) -> None:
    os.dup2(2, 1)  # standard output is for the results
    timers: dict[Address, Timer] = {}
    while True:
        verb, address = pipe.recv()
        start = time.perf_counter()
        try:
            if verb == "prepare":
                timers[address] = address.row().prepare()
                result = {"prepare_s": round(time.perf_counter() - start, 1)}
            else:
                result = _measure(timers.pop(address), kernels and address.is_ours)
                result["measure_s"] = round(time.perf_counter() - start, 1)
        except Exception as error:
            traceback.print_exc(limit=-4)
            text = f"{type(error).__name__}: {error}"
            result = {"error": text[:400], "fatal": bool(_BROKEN_CONTEXT.search(text))}
        if address.is_torch:
            from benchmarks.harness.torch_side import release_memory

            release_memory()
        pipe.send(result)


def _measure(timer: Timer, kernels: bool) -> Result:
    result = {"us_of_wrong_result" if "error" in timer.facts else "us": timer.microseconds(), **timer.facts}
    if kernels:
        from benchmarks.harness.profile import kernel_times

        result["kernels"] = kernel_times(timer)
    return result
