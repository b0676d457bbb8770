"""Wrong values: a ValueError in an eager call, an error under checkify, and no cost under plain jit."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import checkify as checkify_rules
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_NONE = jnp.iinfo(jnp.int32).min


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fault:
    """Whether a kind of wrong value occurs, and an example to put at the `{}` of the message."""

    found: jax.Array
    example: jax.Array
    message: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def where(cls, wrong: jax.Array, values: jax.Array, message: str) -> "Fault":
        return cls(wrong.any(), jnp.where(wrong, values, _NONE).max(initial=_NONE), message)


def ids_outside(name: str, ids: jax.Array, table_name: str, rows: int) -> Fault:
    return Fault.where((ids < 0) | (ids >= rows), ids, f"{name} holds {{}}, outside the {rows} rows of {table_name}")


def lengths_outside(name: str, lengths: jax.Array, limit_name: str, limit: int) -> Fault:
    message = f"{name} holds {{}}, but must lie between 0 and {limit_name} = {limit}"
    return Fault.where((lengths < 0) | (lengths > limit), lengths, message)


def wrong_offsets(name: str, offsets: jax.Array, rows: int, **longest: int) -> Iterator[Fault]:
    """Faults in the offsets of a packed array of `rows` rows. A keyword names a limit on the lengths."""
    lengths = jnp.diff(offsets)
    yield Fault.where(offsets[0] != 0, offsets[0], f"{name} must start at 0, got {{}}")
    yield Fault.where(lengths < 0, offsets[1:], f"{name} must not decrease, but falls to {{}}")
    yield Fault.where(offsets > rows, offsets, f"{name} reaches {{}}, past the {rows} packed rows")
    for limit_name, limit in longest.items():
        message = f"{name} has a sequence of length {{}}, longer than {limit_name} = {limit}"
        yield Fault.where(lengths > limit, lengths, message)


def report(op_name: str, fault: Fault) -> None:
    _report_p.bind(fault.found, fault.example, message=f"{op_name}: {fault.message}")


# checkify.debug_check would serve, but its effect takes every jitted caller off JAX's fast dispatch path
# (130 µs a call against 7). This primitive has no effect, so it is dead code unless checkify sees it.
_report_p = Primitive("report_wrong_value")
_report_p.multiple_results = True
_report_p.def_abstract_eval(lambda *_, message: [])
mlir.register_lowering(_report_p, lambda *_, message: [])


@_report_p.def_impl
def _raise(found: jax.Array, example: jax.Array, *, message: str) -> list[jax.Array]:
    if found:
        raise ValueError(message.format(example))
    return []


def _report_any(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, message: str
) -> tuple[list[jax.Array], list[int]]:
    found, example = args
    return _report_p.bind(found.any(), example.max(initial=_NONE), message=message), []


def _report_to_checkify(*args: Any, message: str) -> tuple[checkify.Error, list[jax.Array]]:
    *state, found, example = args  # the leading arguments differ between JAX versions
    error, _ = checkify.checkify(lambda: checkify.check(~found, message, example))()
    leaves, tree = jax.tree.flatten(error)
    return checkify_rules.error_checks[checkify_rules.check_p](*state, *leaves, err_tree=tree, debug=False)


batching.primitive_batchers[_report_p] = _report_any
checkify_rules.error_checks[_report_p] = _report_to_checkify
