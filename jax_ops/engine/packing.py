"""Packs a stream of sequences, in order, into buffers of a few fixed shapes."""

import array
import bisect
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Ids: TypeAlias = "array.array[int]"  # unlike a list, it is joined and cut without touching each id
Row = tuple[Ids, int]  # a sequence's ids, and where its second text starts (past its end, if it has none)

_CAPACITIES = 7


def as_ids(ids: Sequence[int]) -> Ids:
    return array.array("i", struct.pack(f"{len(ids)}i", *ids))  # thrice as fast as from the list


class Shape(NamedTuple):
    """Of one device's buffer, which holds `tokens` ids, then `sequences + 1` offsets, then the second texts' starts."""

    tokens: int
    sequences: int


class Batch(NamedTuple):
    shape: Shape
    buffers: np.ndarray  # [devices, tokens + 2 * sequences + 1]: one array, so one copy to the devices
    counts: list[int]  # the real sequences of each


def shapes_within(budget: int, most_sequences: int | None = None) -> list[Shape]:
    """From the cheapest on: halvings of the budget for what is left at the end, and last a shape for tiny texts.

    Each is a program to compile, and there are at most eight.
    """
    capacities = sorted({max(1, budget >> halvings) for halvings in range(_CAPACITIES)})
    usual = [Shape(tokens, max(1, min(budget // 16, tokens // 2))) for tokens in capacities]
    shapes = [*usual, Shape(budget, max(1, budget // 3))]
    return [Shape(tokens, min(sequences, most_sequences or sequences)) for tokens, sequences in shapes]


def pack(rows: Iterable[Row], budget: int, devices: int, most_sequences: int | None = None) -> Iterator[Batch]:
    """No sequence may be longer than `budget`. `most_sequences` limits those of one buffer."""
    shapes, queue = shapes_within(budget, most_sequences), _Queue()
    all_tokens, all_sequences = devices * budget, devices * shapes[-1].sequences
    for ids, second in rows:
        queue.ids += ids
        queue.ends.append(len(queue.ids))
        queue.seconds.append(second)
        if len(queue.ids) > all_tokens or len(queue.seconds) > all_sequences:
            yield queue.pop(shapes[-2:], devices)
    while queue.seconds:
        yield queue.pop(shapes, devices)


class _Queue:
    def __init__(self) -> None:
        self.ids = as_ids([])
        self.ends = [0]
        self.seconds: list[int] = []

    def _cuts(self, shape: Shape, devices: int) -> list[int]:
        """The first sequence of each buffer when they are filled in turn, and the first that is left over."""
        cuts = [0]
        for _ in range(devices):
            fitting = bisect.bisect_right(self.ends, self.ends[cuts[-1]] + shape.tokens) - 1
            cuts.append(min(fitting, cuts[-1] + shape.sequences))
        return cuts

    def pop(self, shapes: list[Shape], devices: int) -> Batch:
        """Fills the first of the shapes that take the most sequences."""
        shape, cuts = max(((shape, self._cuts(shape, devices)) for shape in shapes), key=lambda pair: pair[1][-1])
        taken, ends = cuts[-1], np.array(self.ends)
        buffers = np.zeros((devices, shape.tokens + 2 * shape.sequences + 1), np.int32)
        for buffer, first, last in zip(buffers, cuts, cuts[1:], strict=False):
            start, length, count = ends[first], ends[last] - ends[first], last - first
            values, offsets, seconds = split(buffer, shape)
            values[:length] = self.ids[start : start + length]
            offsets[:count], offsets[count:] = ends[first:last] - start, length
            seconds[:count] = self.seconds[first:last]
        self.ids, self.seconds = self.ids[ends[taken] :], self.seconds[taken:]
        self.ends = (ends[taken:] - ends[taken]).tolist()
        return Batch(shape, buffers, np.diff(cuts).tolist())


def split(buffer: Any, shape: Shape) -> tuple[Any, Any, Any]:
    """The ids, the offsets and the second texts' starts of one buffer, on the host or the device."""
    return buffer[: shape.tokens], buffer[shape.tokens : -shape.sequences], buffer[-shape.sequences :]
