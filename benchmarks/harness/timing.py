"""The one timing loop that every side goes through."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.harness.sizes import sized

Run = Callable[[int], None]  # starts the work that many times, then waits for the device

L2_BYTES = 50 << 20
# Under load the GPU soon lowers its clock to keep to its power cap. Without a rest, the side that comes first gains.
REST_SECONDS = sized(0.5, 0)


class Loop(NamedTuple):
    """The time is the median of `samples`, each of `runs` in a row. Work that takes long gets fewer of both."""

    samples: int
    runs: int
    device_only: bool  # subtracts a lone run, and with it the first dispatch and the last wait


MODEL_LOOP = Loop(7, 10, device_only=False)
DEVICE_LOOP = Loop(3, 12, device_only=True)


@dataclasses.dataclass
class Timer:
    """A compiled and warm row, waiting for its turn on the GPU.

    Attributes:
        load: Puts the data on the device and returns the work. The data goes when the result is dropped.
        calls: How many calls, or steps, one run holds.
        baseline: Like `load`, for work whose time is subtracted first.
        facts: More fields for the result line. With an "error" among them, the time does not count.
    """

    load: Callable[[], Run]
    calls: int = 1
    baseline: Callable[[], Run] | None = None
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    loop: Loop = dataclasses.field(default=MODEL_LOOP, kw_only=True)

    def microseconds(self) -> float:
        seconds = _median_seconds(self.load(), self.loop)
        seconds -= _median_seconds(self.baseline(), self.loop) if self.baseline else 0
        return round(seconds * 1e6 / self.calls, 1)


def _seconds(run: Run, times: int) -> float:
    start = time.perf_counter()
    run(times)
    return time.perf_counter() - start


def _median_seconds(run: Run, loop: Loop) -> float:
    time.sleep(REST_SECONDS)
    run(1)
    fitting = int(0.24 / _seconds(run, 2))
    samples, runs = (loop.samples, min(loop.runs, fitting)) if fitting else (3, 1)
    median = lambda times: statistics.median(_seconds(run, times) for _ in range(sized(samples, 1)))
    # A smoke run is too short and too noisy for a difference.
    return (median(runs + 1) - median(1) if sized(loop.device_only, False) else median(runs)) / runs


def input_sets(input_bytes: int) -> int:
    """How many inputs an op case rotates through, so that none is still in the L2 cache when its turn comes."""
    return sized(max(2, min(8, math.ceil(6 * L2_BYTES / max(1, input_bytes)))), 2)


def calls_in_a_run(bytes_moved: int) -> int:
    """Enough calls of an op in one program for about a millisecond of device work, which hides the host's."""
    return sized(max(8, min(64, (3 << 30) // max(1, bytes_moved))), 4)
