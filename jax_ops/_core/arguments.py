"""Turns what callers pass into arrays and hashable attributes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.signature import Term

_INT32 = np.iinfo(np.int32)
_ARRAYS = (jax.Array, np.ndarray)


def as_index(value: Any) -> Any:
    """Integers as int32. Larger ones saturate, because a wrapped id could pass for a valid one."""
    if not isinstance(value, jax.Array):
        is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        value = jnp.asarray(value) if is_traced else np.asarray(value)
    if value.dtype == np.int32 or (value.size and value.dtype.kind not in "iu"):
        return value
    if value.dtype.kind in "iu" and value.dtype.itemsize >= 4:
        value = value.clip(_INT32.min if value.dtype.kind == "i" else 0, _INT32.max)
    return value.astype(np.int32)


def as_operand(op_name: str, term: Term, value: Any) -> Any:
    def as_array(array: Any) -> Any:
        if isinstance(array, jax.core.Tracer) and any(map(jax.export.is_symbolic_dim, array.shape)):
            raise TypeError(
                f"{op_name}: {term.name} has the symbolic shape {array.shape}, but kernels are chosen by size;"
                " export each shape as a program of its own"
            )
        if array is None or (isinstance(array, _ARRAYS) and term.kind != "Index"):
            return array
        converted = as_index(array) if term.kind == "Index" else np.asarray(array)
        if converted.dtype.kind in "OUS":
            raise TypeError(f"{op_name}: {term.name} must be an array, got {type(array).__name__}")
        return converted

    if not term.count:
        return as_array(value)
    if not isinstance(value, list | tuple):
        raise TypeError(f"{op_name}: {term.name} must be a list of arrays, got {type(value).__name__}")
    return [as_array(member) for member in value]


def as_static(op_name: str, name: str, value: Any) -> Any:
    """A Python value from an argument that decides shapes or is compiled in."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{op_name}: {name} must be static, got a traced value; pass a Python number")
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        return value.item()
    if not isinstance(value, bool | int | float | str | None):
        raise TypeError(f"{op_name}: {name} must be a number, got {type(value).__name__}")
    return value


def as_size(op_name: str, name: str, value: Any) -> int:
    """A static count, for where no signature has it as an axis of its own."""
    value = as_static(op_name, name, value)
    if not isinstance(value, int):
        raise TypeError(f"{op_name}: {name} must be an integer, got {value!r}")
    if value < 0:
        raise ValueError(f"{op_name}: {name} must not be negative, got {value}")
    return value


def as_real(op_name: str, name: str, value: Any) -> float:
    """A static number that the handler reads as a float, even where the caller wrote an integer."""
    value = as_static(op_name, name, value)
    if not isinstance(value, int | float):
        raise TypeError(f"{op_name}: {name} must be a number, got {value!r}")
    return float(value)


def as_factor(op_name: str, name: str, value: Any) -> Any:
    """A number as a float32 operand, so that it may be traced and changing it never recompiles."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"{op_name}: {name} must be a real number, got {value!r}")
    return array.astype(np.float32)
