"""Gives each array of a merged call its memory. Few bytes are used over and over, so that they stay in the L2 cache."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

Array = TypeVar("Array", bound=Hashable)

ALIGNMENT = 256


class Access(NamedTuple, Generic[Array]):
    """What one kernel touches."""

    reads: Sequence[Array]
    writes: Sequence[Array]
    overwritable: Array | None = None  # one of `reads`, whose memory the first of `writes` may take


@dataclasses.dataclass(eq=False)
class Buffer(Generic[Array]):
    """Memory that is in use from the kernel `first` to the kernel `last`, both included."""

    size: int
    first: int
    last: int
    result: Array | None = None  # the result of the call that it is; None for a part of the workspace
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.size


def plan(
    accesses: Sequence[Access[Array]], sizes: Mapping[Array, int], results: Collection[Array]
) -> dict[Array, Buffer[Array]]:
    """The buffer of each array that is written. `results` outlive the call."""
    last = {array: time for time, access in enumerate(accesses) for array in (*access.reads, *access.writes)}
    buffers: dict[Array, Buffer[Array]] = {}
    for time, (reads, writes, old) in enumerate(accesses):
        for array in writes:
            buffers[array] = Buffer(sizes[array], time, last[array])
        if old in buffers and old not in results and last[old] == time and reads.count(old) == 1:
            buffers[writes[0]] = buffers[old]
            buffers[old].last = last[writes[0]]
    for array in results:
        buffers[array].result = array
    _place([buffer for buffer in dict.fromkeys(buffers.values()) if buffer.result is None])
    return buffers


def workspace_bytes(buffers: Mapping[Array, Buffer[Array]]) -> int:
    return max((buffer.end for buffer in buffers.values() if buffer.result is None), default=0)


def _place(buffers: Sequence[Buffer[Array]]) -> None:
    """The largest first, each at the lowest offset that is free for its lifetime."""
    placed: list[Buffer[Array]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        rivals = [other for other in placed if other.first <= buffer.last and buffer.first <= other.last]
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if buffer.end <= rival.offset:
                break
            buffer.offset = max(buffer.offset, -(-rival.end // ALIGNMENT) * ALIGNMENT)
        placed.append(buffer)
