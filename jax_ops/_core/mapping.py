"""The vmap rule: fold the mapped axis into an independent one, so that one launch serves it.

Where there is none, as when each slice has offsets of its own, the call becomes a loop over the slices. That axis
is then independent too, so it stays sharded, and each device loops over its own slices only.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ops._core import sharding
from jax_ops._core.call import Call
from jax_ops._core.signature import Problem, is_run


def batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call) -> tuple[list[jax.Array], list[int]]:
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    mapped = [axis is not None for axis in axes]
    size = arrays[mapped.index(True)].shape[0]
    problem = call.problem([_slice_of(x) if is_mapped else x for x, is_mapped in zip(arrays, mapped, strict=True)])
    varying = [slot for slot, is_mapped in zip(problem.operands, mapped, strict=True) if is_mapped] + problem.results
    for dims in call.independent if size else ():
        if all(slot.find(dims) is not None for slot in varying):
            return _folded(call, problem, dims, arrays, mapped, size)

    looped = dataclasses.replace(call, loops=(tuple(mapped), *call.loops))
    return sharding.apply(looped.bind, looped, looped.problem(arrays), arrays), [0] * len(problem.results)


def loop(call: Call, *arrays: jax.Array) -> list[jax.Array]:
    """Runs the outermost loop of `call`."""

    def turn(slices: dict[int, jax.Array]) -> list[jax.Array]:
        return call.body.bind(*(slices.get(i, x) for i, x in enumerate(arrays)))

    return jax.lax.map(turn, {i: x for i, x in enumerate(arrays) if call.loops[0][i]})


def _slice_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


def _folded(
    call: Call, problem: Problem, dims: list[str], arrays: Sequence[jax.Array], mapped: list[bool], size: int
) -> tuple[list[jax.Array], list[int]]:
    operands = []
    for x, is_mapped, slot in zip(arrays, mapped, problem.operands, strict=True):
        if (axes := slot.find(dims)) is not None:
            at = axes.start
            x = jnp.moveaxis(x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)), 0, at)
            if not is_run(dims[0]):  # a run simply grows by one axis
                x = x.reshape(*slot.shape[:at], size * slot.shape[at], *slot.shape[at + 1 :])
        operands.append(x)
    starts = [axes.start for slot in problem.results if (axes := slot.find(dims)) is not None]
    if dims == ["*outer"] and problem["axis"] >= 0:
        attrs = call.attrs | {"axis": problem["axis"] + 1}
        call = dataclasses.replace(call, attr_items=tuple(attrs.items()))
    folded = sharding.apply(call.bind, call, call.problem(operands), operands)  # the mapped axis may be sharded
    results = zip(folded, problem.results, starts, strict=True)
    return [x.reshape(*slot.shape[:at], size, *slot.shape[at:]) for x, slot, at in results], starts
