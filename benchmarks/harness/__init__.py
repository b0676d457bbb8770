"""What every case needs. `jax_side` and `torch_side` add random data and timers for one framework each."""

from benchmarks.harness.rows import Row
from benchmarks.harness.sizes import ENCODERS, SMOKE, TEXTS, WORKLOADS, Encoder, Workload, sized
from benchmarks.harness.timing import Timer

__all__ = ["ENCODERS", "SMOKE", "TEXTS", "WORKLOADS", "Encoder", "Row", "Timer", "Workload", "sized"]
