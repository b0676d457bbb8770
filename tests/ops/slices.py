"""Operands for `vmap`: versions of one call that differ in every array, and are all valid."""

import numpy as np

from tests.ops.spec import is_float, offsets

SLICES = 3


def versions(x, rng):
    """`SLICES` different arrays like `x`, which is the first. Padding stays padding."""
    if is_float(x):
        # Each element by a factor of its own, because a norm or a softmax could hide a common one.
        others = [x * rng.uniform(0.5, 1.5, x.shape) for _ in range(1, SLICES)]
    elif x.dtype == bool:
        # Within columns, so that a key which no query sees stays unseen.
        shuffled = {y.tobytes(): y for y in (rng.permuted(x, axis=0) for _ in range(20)) if (y != x).any()}
        others = list(shuffled.values())[: SLICES - 1]
    elif x.ndim == 1 and x[0] == 0 and (np.diff(x) >= 0).all():
        others = [offsets(lowered(np.diff(x), step)) for step in range(1, SLICES)]
    elif x.max() == 1:
        others = [x * rng.integers(2, size=x.shape) for _ in range(1, SLICES)]
    else:
        others = [lowered(x, step) for step in range(1, SLICES)]
    arrays = [np.asarray(version, x.dtype) for version in (x, *others)]
    assert len({version.tobytes() for version in arrays}) == SLICES, f"{x} has too few versions"
    return arrays


def lowered(x, step):
    """A smaller id, length or step is as valid as the one that it replaces."""
    return np.where(x > 0, np.maximum(x - step, 0), x)


def slices(arrays, mapped):
    """For each slice, its operands. Those at the positions in `mapped` differ from slice to slice."""
    rng = np.random.default_rng(1)
    columns = [versions(x, rng) if i in mapped and x.size else [x] * SLICES for i, x in enumerate(arrays)]
    return [list(operands) for operands in zip(*columns, strict=True)]
