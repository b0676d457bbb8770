"""The settings of a decoding request, one value for each sequence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core import Fault, values
from jax_ops._core.arguments import Numbers, as_array, as_index, as_size


def optional_arg(value: Numbers | None, default: ArrayLike, size: int, dtype: DTypeLike) -> jax.Array:
    """`value`, or `default` repeated if it is `None`. Plain Python, with no kernel or twin.

    In FasterTransformer: `handleOptArg`.

    Args:
        value: `size` numbers in any shape, or `None`.
        default: A number.
        size: Static.
        dtype: That of the result.

    Returns:
        `[size]`.
    """
    size = as_size("optional_arg", "size", size)
    if value is None:
        return jnp.full(size, default, dtype)
    value = jnp.asarray(value, dtype)
    if value.size != size:
        raise ValueError(f"optional_arg: value must have {size} elements, got shape {value.shape}")
    return value.reshape(size)


def seq_limit_len(seq_len: Numbers, offset: Numbers) -> jax.Array:
    """`seq_len + offset`: the step at which each sequence must end. Plain jnp, with no kernel or twin.

    In FasterTransformer: `setSeqLimitLen`.

    Args:
        seq_len: Integers of any shape.
        offset: Integers that broadcast with them. They may be negative, but a negative sum is a wrong value.

    Returns:
        The sums, as uint32.
    """
    terms = {"seq_len": as_index(seq_len), "offset": as_index(offset)}
    for name, term in terms.items():
        if term.dtype != np.int32:
            raise TypeError(f"seq_limit_len: {name} must hold integers, got {term.dtype}")
    length, shift = map(jnp.asarray, terms.values())
    trailing_axes = zip(reversed(length.shape), reversed(shift.shape), strict=False)
    if any(a != b and 1 not in (a, b) for a, b in trailing_axes):
        raise ValueError(
            f"seq_limit_len: offset must broadcast to the shape {length.shape} of seq_len, got {shift.shape}"
        )
    negative_sum = Fault.where(length < -shift, length + shift, "seq_len + offset must not be negative, got {}")
    values.report("seq_limit_len", negative_sum)
    return _unsigned(seq_len) + _unsigned(offset)


def _unsigned(term: Numbers) -> jax.Array:
    """Modulo 2^32, so that a negative offset subtracts and a length past int32 survives."""
    return jnp.asarray(as_array(term).astype(np.uint32))
