"""Where a JAX row spends its time on the device."""

import collections
import tempfile
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness.timing import Timer

RUNS = 3


def kernel_times(timer: Timer) -> list[dict[str, Any]]:
    """Each kernel's launches and device time for one call, the costliest first."""
    run = timer.load()
    run(1)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run(RUNS)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    durations = collections.defaultdict(list)
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    durations[event.name].append(event.duration_ns / 1e3)
    calls = RUNS * timer.calls
    return [
        {"kernel": name, "launches": round(len(times) / calls, 2), "us": round(sum(times) / calls, 1)}
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]
