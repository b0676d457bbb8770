"""The two-way map between a module's weights and the tensors of a checkpoint."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jax_ops.checkpoint.weights import Array, Weights

WeightPath = tuple[str | int, ...]  # as in `nnx.state`


class HeadCounts(NamedTuple):
    queries: int
    keys: int


@dataclasses.dataclass(frozen=True)
class Stored:
    """A module as a checkpoint has it. Several names, with spaces between them, are stacked along the first axis."""

    names: str

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def to_ours(self, array: Array, heads: HeadCounts) -> Array:
        return array

    def to_theirs(self, array: Array, heads: HeadCounts) -> Array:
        return self.to_ours(array, heads)


class Transposed(Stored):
    """The matrix is `[in, out]`."""

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1]

    def to_ours(self, array: Array, heads: HeadCounts) -> Array:
        return array.T


class GatesLast(Stored):
    """A gated layer's values come before its gates."""

    def to_ours(self, array: Array, heads: HeadCounts) -> Array:
        return np.roll(array, len(array) // 2, axis=0)


class HeadByHead(Stored):
    """Each head's query, key and value lie together."""

    def to_ours(self, array: Array, heads: HeadCounts) -> Array:
        return array.reshape(heads.queries, 3, -1).swapaxes(0, 1).reshape(array.shape)

    def to_theirs(self, array: Array, heads: HeadCounts) -> Array:
        return array.reshape(3, heads.queries, -1).swapaxes(0, 1).reshape(array.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """A family's names in checkpoints, by our paths. A key is a module, or a weight that stands alone.

    Attributes:
        prefixes: What may stand before the names of `body` and `layers`. The first is written, if there is a head.
        answer_prefix: Written in its place when the head is for answers.
        layers: The name of the list of layers, and `layer` the names within each.
        output_bias_twin: A second name of the output's bias. It is tied to the first whenever the matrix is tied.
        unused: A regular expression for tensors that need not be read: buffers, and heads for pre-training.
    """

    prefixes: tuple[str, ...]
    answer_prefix: str | None = None
    body: Mapping[str, str]
    layers: str
    layer: Mapping[str, str | Stored]
    heads: Mapping[str, str]
    output_bias_twin: str | None = None
    unused: str

    def table(self, name: str) -> WeightPath:
        """The path of the body's table `name`, which encoders and decoders keep at different depths."""
        return next(path for key in self.body if (path := tuple(key.split(".")))[-1] == name)

    def names(self, path: WeightPath, prefix: str = "") -> list[str]:
        """Of the tensors that make one weight."""
        return [name if self.is_head(path) else prefix + name for name in self._place(path)[0]]

    def is_head(self, path: WeightPath) -> bool:
        return any(key.partition(".")[0] == path[0] for key in self.heads)

    def arrangement(self, path: WeightPath) -> Stored:
        return self._place(path)[1]

    def rows(self, path: WeightPath, height: int, heads: HeadCounts) -> list[range]:
        """Which of a weight's `height` rows each of its `names` has."""
        ends = itertools.accumulate(_heights(height, len(self.names(path)), heads), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def read(
        self, weights: Weights, path: WeightPath, shape: tuple[int, ...], dtype: DTypeLike, heads: HeadCounts
    ) -> Array:
        names, stored = self._place(path)
        rows, *rest = stored.stored_shape(shape)
        heights = _heights(rows, len(names), heads)
        parts = [weights.take(name, (height, *rest), dtype) for name, height in zip(names, heights, strict=True)]
        return stored.to_ours(np.concatenate(parts) if len(parts) > 1 else parts[0], heads)

    def tensors(self, path: WeightPath, array: Array, prefix: str, heads: HeadCounts) -> dict[str, Array]:
        """What `read` would make `array` of."""
        array = self.arrangement(path).to_theirs(array, heads)
        parts = zip(self.names(path, prefix), self.rows(path, len(array), heads), strict=True)
        return {name: array[rows.start : rows.stop] for name, rows in parts}

    def _place(self, path: WeightPath) -> tuple[list[str], Stored]:
        start = ""
        entries: Mapping[str, str | Stored] = {**self.body, **self.heads}
        if path[0] == "layers":
            start, entries, path = f"{self.layers}.{path[1]}.", self.layer, path[2:]
        weight = ".".join(map(str, path))
        module, _, leaf = weight.rpartition(".")
        entry, end = (entries[weight], "") if weight in entries else (entries[module], f".{leaf}")
        stored = Stored(entry) if isinstance(entry, str) else entry
        return [start + name + end for name in stored.names.split()], stored


def _heights(rows: int, parts: int, heads: HeadCounts) -> list[int]:
    """Three parts are queries, keys and values. Others are equal."""
    shares = [heads.queries, heads.keys, heads.keys] if parts == 3 else [1] * parts
    return [rows * share // sum(shares) for share in shares]
