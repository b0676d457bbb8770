"""Passes many vectors as one array, because each argument of a jitted call costs the host about a microsecond."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from jax_ops._core.chain_plan import ALIGNMENT


class _Place(NamedTuple):
    array: int
    part: slice | None  # None is the whole


class Bundling(NamedTuple):
    """Where each leaf lies among fewer arrays. The kernels of a `chain` read the parts of a bundle in place."""

    places: list[_Place]

    @classmethod
    def of(cls, leaves: Sequence[jax.Array], bundled: Sequence[jax.Array]) -> Self:
        """The vectors among `bundled` get one array for each type."""
        chosen = {id(leaf) for leaf in bundled if leaf.ndim == 1}
        numbers: dict[int | str, int] = {}
        ends: dict[int, int] = {}
        places = []
        for position, leaf in enumerate(leaves):
            array = numbers.setdefault(leaf.dtype.name if id(leaf) in chosen else position, len(numbers))
            start = ends.get(array, 0)
            ends[array] = start + _padded_size(leaf)
            places.append(_Place(array, slice(start, start + leaf.size) if id(leaf) in chosen else None))
        return cls(places)

    def join(self, leaves: Sequence[jax.Array]) -> list[jax.Array | np.ndarray]:
        whole, parts = {}, dict[int, list[np.ndarray]]()
        for leaf, (array, part) in zip(leaves, self.places, strict=True):
            if part is None:
                whole[array] = leaf
            else:  # on the host, where that needs no compiling
                parts.setdefault(array, []).append(np.pad(np.asarray(leaf), (0, _padded_size(leaf) - leaf.size)))
        return [whole[i] if i in whole else np.concatenate(parts[i]) for i in range(len(whole) + len(parts))]

    def split(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            arrays[array] if part is None else jax.lax.slice_in_dim(arrays[array], part.start, part.stop)
            for array, part in self.places
        ]


def _padded_size(leaf: jax.Array) -> int:
    return leaf.size + -leaf.size % (ALIGNMENT // leaf.dtype.itemsize)
