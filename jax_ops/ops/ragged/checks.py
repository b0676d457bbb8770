"""The checks of an op that takes a `Ragged`."""

import functools

import jax

from jax_ops._core import Fault, values
from jax_ops._core.arguments import as_index
from jax_ops.ops.ragged.batch import Ragged, real_rows


def require_ragged(op_name: str, name: str, x: object) -> None:
    if not isinstance(x, Ragged):
        raise TypeError(f"{op_name}: {name} must be a Ragged, got {type(x).__name__}")


def checked_real_rows(op_name: str, x: Ragged) -> jax.Array:
    """`real_rows` of `x`, after checking its offsets. Unlike offsets, this can be sharded along with the values."""
    require_ragged(op_name, "x", x)
    real, faults = _survey(as_index(x.offsets), len(x.values), x.max_len)
    for fault in faults:
        values.report(op_name, fault)
    return real


@functools.partial(jax.jit, static_argnames=("rows", "max_len"))
def _survey(offsets: jax.Array, rows: int, max_len: int) -> tuple[jax.Array, list[Fault]]:
    return real_rows(offsets, rows), list(values.wrong_offsets("x.offsets", offsets, rows, max_len=max_len))
