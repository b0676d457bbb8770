"""FlashAttention on the caches of the `decode` workload, packed."""

from collections.abc import Iterator

from benchmarks.harness import Row, Timer
from benchmarks.harness.sizes import DECODE_HEADS, WORKLOADS
from benchmarks.harness.torch_side import flash, offsets, op_timer, rand


def rows() -> Iterator[Row]:
    for case, heads in DECODE_HEADS.items():
        yield Row(f"decode/{case}/flash", _flash, *heads)


def _flash(heads: int, kv_heads: int, size: int) -> Timer:
    lengths, capacity = WORKLOADS["decode"]
    return op_timer(
        flash,
        lambda: [rand(len(lengths), heads, size), *rand(2, sum(lengths), kv_heads, size)],
        shared=[offsets([1] * len(lengths)), offsets(lengths), 1, capacity],
    )
