"""How an op lists its cases."""

import dataclasses
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = ("float32", "float16", "bfloat16")


class Draw:
    """Seeded NumPy inputs of one float type."""

    def __init__(self, dtype, seed):
        self.dtype, self.rng = jnp.dtype(dtype), np.random.default_rng(zlib.crc32(seed.encode()))

    def floats(self, *shape, scale=1.0, shift=0.0):
        return self.array(self.rng.standard_normal(shape) * scale + shift)

    def array(self, values):
        return np.asarray(values, np.float64).astype(self.dtype)

    def ints(self, high, *shape):
        return self.rng.integers(high, size=shape, dtype=np.int32)

    def packed(self, lengths, *row_shape, spare=3, **how):
        """Packed values whose spare rows are NaN."""
        return np.concatenate(
            [self.floats(sum(lengths), *row_shape, **how), self.array(np.full((spare, *row_shape), np.nan))]
        )

    def padded(self, lengths, length, *row_shape):
        """Padded values whose padding is NaN."""
        values = self.floats(len(lengths), length, *row_shape)
        values[np.arange(length) >= np.array(lengths, int)[:, None]] = np.nan
        return values


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


class Args:
    """The arguments of one call. NumPy arrays, in lists and Ragged too, are traced; all else is static."""

    def __init__(self, *args, **kwargs):
        self._leaves, self._tree = jax.tree.flatten((args, kwargs))
        self.arrays = [leaf for leaf in self._leaves if isinstance(leaf, np.ndarray)]

    def apply(self, function, arrays, **extra):
        arrays = iter(arrays)
        leaves = [next(arrays) if isinstance(leaf, np.ndarray) else leaf for leaf in self._leaves]
        args, kwargs = jax.tree.unflatten(self._tree, leaves)
        return function(*args, **kwargs, **extra)


@dataclasses.dataclass
class Spec:
    op: Callable
    oracle: Callable  # NumPy alone, given float64 in place of every float; called like the op
    cases: dict[str, Callable[[Draw], Args]]
    # The cases that also run under vmap, jvp and grad; by default, the first. Keep them small.
    transformed: tuple[str, ...] = ()
    # The cases whose gradients are checked in every float type, for an op with a backward kernel.
    backward: tuple[str, ...] = ()
    # {pattern of the message: case}. A wrong value raises when eager, and is reported by checkify under jit.
    wrong_values: dict[str, Callable[[Draw], Args]] = dataclasses.field(default_factory=dict)
    # {pattern of the message: case}. A wrong shape or type raises when traced.
    wrong_types: dict[str, Callable[[Draw], Args]] = dataclasses.field(default_factory=dict)
    dtypes: tuple[str, ...] = FLOATS  # ops that only move data need just one or two
    handler: str = ""  # the custom call to find in the program, where that is not the op's name
    # Whether a kernel serves these arrays on a platform ("cpu" or "cuda"); if not, "kernel" must raise.
    has_kernel: Callable[[str, list], bool] = lambda platform, arrays: True
    rounds: bool = False  # to or from float8, so it has no derivative
    unread: tuple[int, ...] = ()  # the positions of arrays whose values do not enter the result
    tolerance: float = 2e-6  # for float32, relative to the largest expected value

    @property
    def name(self):
        return self.op.__name__

    def draw(self, case, dtype):
        return {**self.cases, **self.wrong_values, **self.wrong_types}[case](Draw(dtype, case))
