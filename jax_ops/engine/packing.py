"""Packs a stream of sequences, in order, into buffers of a few fixed shapes."""

import array
import bisect
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids: TypeAlias = "array.array[int]"  # unlike a list, it is joined and cut without touching each id
Row = tuple[Ids, int]  # a sequence's ids, and where its second text starts (past its end, if it has none)

_Buffer = TypeVar("_Buffer", NDArray[np.int32], jax.Array)

_CAPACITIES = 7
_USUAL_PADDED_LENGTH = 512


def as_ids(ids: Sequence[int]) -> Ids:
    return array.array("i", struct.pack(f"{len(ids)}i", *ids))  # thrice as fast as from the list


class Shape(NamedTuple):
    """Of one device's buffer, which holds `tokens` ids, then `sequences + 1` offsets, then the second texts' starts."""

    tokens: int
    sequences: int
    max_len: int  # no sequence in it is longer

    @property
    def size(self) -> int:
        return self.tokens + 2 * self.sequences + 1


class Batch(NamedTuple):
    shape: Shape
    buffers: NDArray[np.int32]  # [devices, tokens + 2 * sequences + 1]: one array, so one copy to the devices
    counts: list[int]  # the real sequences of each


class Shapes(NamedTuple):
    """Each is a program to compile. Both lists start with the cheapest.

    Attributes:
        usual: At most eight: halvings of the budget for what is left at the end, and last a shape for tiny texts.
        long: Doublings, for sequences that are too long for those. So only a long text pays for a high limit.
    """

    usual: list[Shape]
    long: list[Shape]

    def up_to(self, length: int) -> list[Shape]:
        """The long shapes, as far as the first that holds a sequence of that length."""
        pairs = itertools.pairwise([self.usual[-1], *self.long])
        return [shape for shorter, shape in pairs if shorter.max_len < length]


def plan_shapes(budget: int, max_len: int, most_scores: int | None = None) -> Shapes:
    """The shapes for sequences of up to `max_len` tokens.

    Args:
        budget: The tokens of a full buffer. Only a sequence that is longer than this gets a larger one.
        max_len: No sequence is longer.
        most_scores: For a device that pads, the most that `sequences * max_len ** 2` of a shape should be.
    """

    def shape(tokens: int, sequences: int, length: int) -> Shape:
        if most_scores is not None:
            sequences = min(sequences, most_scores // length**2)
        return Shape(tokens, max(1, sequences), min(length, tokens))

    length = min(max_len, budget)
    if most_scores is not None:
        length = min(length, _USUAL_PADDED_LENGTH)
    capacities = sorted({max(1, budget >> halvings) for halvings in range(_CAPACITIES)})
    usual = [shape(tokens, min(budget // 16, tokens // 2), length) for tokens in capacities]
    usual.append(shape(budget, budget // 3, length))
    long = []
    while length < max_len:
        length = min(2 * length, max_len)
        long.append(shape(max(budget, length), budget // 16, length))
    return Shapes(usual, long)


def pack(rows: Iterable[Row], shapes: Shapes, devices: int) -> Iterator[Batch]:
    """No sequence may be longer than the `max_len` that the shapes were planned for."""
    queue = _Queue()
    most_sequences = devices * shapes.usual[-1].sequences
    # While more rows come, buffers are full ones, unless a long sequence cuts one short.
    choices = full = shapes.usual[-2:]

    def choose() -> list[Shape]:
        long = shapes.up_to(queue.longest())
        return shapes.usual + long if long else full

    for ids, second in rows:
        queue.ids += ids
        queue.ends.append(len(queue.ids))
        queue.seconds.append(second)
        if len(ids) > choices[-1].max_len:
            choices = choose()
        while len(queue.ids) > devices * choices[-1].tokens or len(queue.seconds) > most_sequences:
            yield queue.pop(choices, devices)
            choices = choose()
    while queue.seconds:
        yield queue.pop(shapes.usual + shapes.up_to(queue.longest()), devices)


class _Queue:
    def __init__(self) -> None:
        self.ids = as_ids([])
        self.ends = [0]
        self.seconds: list[int] = []

    def longest(self) -> int:
        return int(np.diff(self.ends).max(initial=0))

    def pop(self, shapes: list[Shape], devices: int) -> Batch:
        """Fills the first of the shapes that take the most sequences."""
        ends = np.array(self.ends)
        lengths = np.diff(ends)
        cuts_by_shape = {shape: self._cuts(shape, devices, lengths) for shape in shapes}
        shape = max(shapes, key=lambda shape: cuts_by_shape[shape][-1])
        cuts = cuts_by_shape[shape]
        buffers = np.zeros((devices, shape.size), np.int32)
        for buffer, (first, last) in zip(buffers, itertools.pairwise(cuts), strict=True):
            values, offsets, seconds = split(buffer, shape)
            fill(values, offsets, self.ids[ends[first] : ends[last]], lengths[first:last])
            seconds[: last - first] = self.seconds[first:last]
        taken = cuts[-1]
        self.ids, self.seconds = self.ids[ends[taken] :], self.seconds[taken:]
        self.ends = (ends[taken:] - ends[taken]).tolist()
        return Batch(shape, buffers, np.diff(cuts).tolist())

    def _cuts(self, shape: Shape, devices: int, lengths: NDArray[np.int64]) -> list[int]:
        """The first sequence of each buffer when they are filled in turn, and the first that is left over."""
        first_too_long = int(np.flatnonzero(lengths > shape.max_len).min(initial=len(lengths)))
        cuts = [0]
        for _ in range(devices):
            fitting = bisect.bisect_right(self.ends, self.ends[cuts[-1]] + shape.tokens) - 1
            cuts.append(min(fitting, cuts[-1] + shape.sequences, first_too_long))
        return cuts


def fill(values: NDArray[np.int32], offsets: NDArray[np.int32], ids: ArrayLike, lengths: NDArray[np.int64]) -> None:
    """Writes sequences, whose `ids` lie end to end, into a buffer of zeros. The slots after them are left empty."""
    total = lengths.sum()
    values[:total] = ids
    offsets[1 : len(lengths) + 1] = lengths.cumsum()
    offsets[len(lengths) + 1 :] = total


def split(buffer: _Buffer, shape: Shape) -> tuple[_Buffer, _Buffer, _Buffer]:
    """The ids, the offsets and the second texts' starts of one buffer, on the host or the device."""
    return buffer[: shape.tokens], buffer[shape.tokens : -shape.sequences], buffer[-shape.sequences :]
