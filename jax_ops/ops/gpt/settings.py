"""The settings of a decoding request, one value for each sequence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._core import Fault, values
from jax_ops._core.arguments import as_index, as_size


def optional_arg(value: Any, default: Any, size: int, dtype: DTypeLike) -> jax.Array:
    """`[size]` of `dtype`: `value`, which must have that many elements, or `default` repeated if it is `None`.

    Plain Python, with no kernel or twin.

    In FasterTransformer: `handleOptArg`.
    """
    size = as_size("optional_arg", "size", size)
    if value is None:
        return jnp.full(size, default, dtype)
    value = jnp.asarray(value, dtype)
    if value.size != size:
        raise ValueError(f"optional_arg: value must have {size} elements, got shape {value.shape}")
    return value.reshape(size)


def seq_limit_len(seq_len: Any, offset: Any) -> jax.Array:
    """uint32 `seq_len + offset`: the step at which each sequence must end. Plain jnp, with no kernel or twin.

    A negative sum is a wrong value.

    In FasterTransformer: `setSeqLimitLen`.
    """
    terms = {"seq_len": as_index(seq_len), "offset": as_index(offset)}
    for name, term in terms.items():
        if term.dtype != np.int32:
            raise TypeError(f"seq_limit_len: {name} must hold integers, got {term.dtype}")
    length, shift = map(jnp.asarray, terms.values())
    if any(a != b and 1 not in (a, b) for a, b in zip(length.shape[::-1], shift.shape[::-1], strict=False)):
        raise ValueError(
            f"seq_limit_len: offset must broadcast to the shape {length.shape} of seq_len, got {shift.shape}"
        )
    values.report(
        "seq_limit_len", Fault.where(length < -shift, length + shift, "seq_len + offset must not be negative, got {}")
    )
    return _unsigned(seq_len) + _unsigned(offset)


def _unsigned(term: Any) -> jax.Array:
    """Modulo 2^32, so that a negative offset subtracts and a length past int32 survives."""
    is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(term))
    return jnp.asarray((jnp if is_traced else np).asarray(term).astype(np.uint32))
