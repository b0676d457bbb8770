"""Turns what callers pass into arrays and hashable attributes."""

from collections.abc import Sequence
from typing import TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core.signature import Term

Array = jax.Array | np.ndarray
Numbers = ArrayLike | Sequence["Numbers"]  # an array, a number, or nested lists of those
Static = bool | int | float | str | None
_Static = TypeVar("_Static", bound=Static)

_INT32 = np.iinfo(np.int32)


def as_array(value: Numbers) -> Array:
    """A NumPy array, whose 64-bit types survive, unless `value` is or holds an array of JAX's."""
    if isinstance(value, jax.Array):
        return value
    holds_jax_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if holds_jax_array else np.asarray(value)


@overload
def as_index(value: jax.Array) -> jax.Array: ...
@overload
def as_index(value: np.ndarray) -> np.ndarray: ...
@overload
def as_index(value: Numbers) -> Array: ...
def as_index(value: Numbers) -> Array:
    """Integers as int32. Larger ones saturate, because a wrapped id could pass for a valid one."""
    array = as_array(value)
    is_integer = array.dtype.kind in "iu"
    if array.dtype == np.int32 or (array.size and not is_integer):
        return array
    if is_integer and array.dtype.itemsize >= 4:
        lowest = _INT32.min if array.dtype.kind == "i" else 0
        array = array.clip(lowest, _INT32.max)
    return array.astype(np.int32)


def as_operand(op_name: str, term: Term, value: Numbers | None) -> Array | list[Array | None] | None:
    """An argument as the array, or the list of arrays, that `term` describes."""
    if not term.count:
        return _as_member(op_name, term, value)
    if not isinstance(value, list | tuple):
        raise TypeError(f"{op_name}: {term.name} must be a list of arrays, got {type(value).__name__}")
    return [_as_member(op_name, term, member) for member in value]


def _as_member(op_name: str, term: Term, value: Numbers | None) -> Array | None:
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer) and any(map(jax.export.is_symbolic_dim, value.shape)):
        raise TypeError(
            f"{op_name}: {term.name} has the symbolic shape {value.shape}, but kernels are chosen by size;"
            " export each shape as a program of its own"
        )
    if isinstance(value, jax.Array | np.ndarray) and term.kind != "Index":
        return value
    array = as_index(value) if term.kind == "Index" else np.asarray(value)
    if array.dtype.kind in "OUS":
        raise TypeError(f"{op_name}: {term.name} must be an array, got {type(value).__name__}")
    return array


@overload
def as_static(op_name: str, name: str, value: _Static) -> _Static: ...
@overload
def as_static(op_name: str, name: str, value: ArrayLike) -> Static | complex: ...
def as_static(op_name: str, name: str, value: Static | ArrayLike) -> Static | complex:
    """A Python value from an argument that decides shapes or is compiled in."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{op_name}: {name} must be static, got a traced value; pass a Python number")
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        return value.item()
    if not isinstance(value, bool | int | float | str | None):
        raise TypeError(f"{op_name}: {name} must be a number, got {type(value).__name__}")
    return value


def as_size(op_name: str, name: str, value: Static) -> int:
    """A static count, for where no signature has it as an axis of its own."""
    value = as_static(op_name, name, value)
    if not isinstance(value, int):
        raise TypeError(f"{op_name}: {name} must be an integer, got {value!r}")
    if value < 0:
        raise ValueError(f"{op_name}: {name} must not be negative, got {value}")
    return value


def as_real(op_name: str, name: str, value: Static) -> float:
    """A static number that the handler reads as a float, even where the caller wrote an integer."""
    value = as_static(op_name, name, value)
    if not isinstance(value, int | float):
        raise TypeError(f"{op_name}: {name} must be a number, got {value!r}")
    return float(value)


def as_factor(op_name: str, name: str, value: ArrayLike) -> Array:
    """A number as a float32 operand, so that it may be traced and changing it never recompiles."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"{op_name}: {name} must be a real number, got {value!r}")
    return array.astype(np.float32)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether an array of `shape` broadcasts to `target` without making it larger."""
    trailing_axes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in trailing_axes)


def axis_size(value: ArrayLike, axis: int) -> int:
    """For a default that is taken before the signature is checked: 0 if `value` lacks the axis."""
    shape = np.shape(value)
    return shape[axis] if -len(shape) <= axis < len(shape) else 0
