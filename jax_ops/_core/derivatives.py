"""Derivatives: the reference's, except that reverse mode may have a kernel.

`custom_vjp` would give up forward mode. Instead, the tangent of an op with a backward kernel is a linear
primitive: evaluated, it is the reference's JVP; transposed, it is the backward kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._core import sharding
from jax_ops._core.call import Call

Arrays = Sequence[jax.Array]
Tangents = Sequence[jax.Array | ad.Zero]
Moving = tuple[int, ...]  # the positions of the arrays whose tangents are not zero
PyTree = Any


class Vjp(NamedTuple):
    """See `Op.define_vjp`."""

    forward: Callable[..., tuple[PyTree, Arrays]] | None
    backward: Callable[..., Sequence[PyTree]]


def jvp(primals: Arrays, all_tangents: Tangents, *, call: Call) -> tuple[Arrays, Arrays]:
    moving, tangents = _nonzero(all_tangents)
    vjp = call.op.vjp
    if vjp is None and call.op.unfused:
        return _partial_jvp(call.unfused, primals, moving, tangents)
    if vjp is None:
        results = call.bind(*primals)
        _, result_tangents = _partial_jvp(call.reference, primals, moving, tangents)
        return results, result_tangents
    results, saved = _forward(call, *primals)
    return results, _tangent_p.bind(*primals, *saved, *tangents, call=call, moving=moving)


def _forward(call: Call, *arrays: jax.Array) -> tuple[list[jax.Array], Arrays]:
    assert call.op.vjp
    if call.op.vjp.forward is None:
        return call.bind(*arrays), ()
    if call.loops:
        return jax.vmap(functools.partial(_forward, call.body), call.loop_axes)(*arrays)
    results, saved = call.op.vjp.forward(*call.operands(arrays), implementation=call.implementation, **call.attrs)
    return jax.tree.leaves(results), saved


def _backward(call: Call, moving: Moving, arrays: Arrays, rest: Arrays) -> list[jax.Array]:
    """The gradients of the `moving` ones among `arrays`. `rest` is what was saved, and then the cotangents."""
    assert call.op.vjp
    if call.loops:
        gradients = jax.vmap(functools.partial(_backward, call.body, moving), (call.loop_axes, 0))(arrays, rest)
        return [x if call.loops[0][i] else x.sum(0) for i, x in zip(moving, gradients, strict=True)]
    operands = call.operands(arrays)
    nested = call.op.vjp.backward(*operands, *rest, implementation=call.implementation, **call.attrs)
    like_operands = tuple(None if x is None else gradient for x, gradient in zip(operands, nested, strict=True))
    flat = call.tree.flatten_up_to(like_operands)
    return [flat[i] for i in moving]


def _nonzero(tangents: Tangents) -> tuple[Moving, Arrays]:
    nonzero = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    return tuple(nonzero), list(nonzero.values())


def _partial_jvp(
    function: Callable[..., Arrays], primals: Arrays, moving: Moving, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    def of_moving(*values: jax.Array) -> Arrays:
        changed = dict(zip(moving, values, strict=True))
        return function(*(changed.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], list(tangents))


def _tangent(*args: jax.Array, call: Call, moving: Moving) -> Arrays:
    """Takes the op's operands, what its forward pass saved, and the tangents of the `moving` operands."""
    operands, tangents = args[: call.tree.num_leaves], args[-len(moving) :]
    _, result_tangents = _partial_jvp(call.reference, operands, moving, tangents)
    return result_tangents


def _transpose(cotangents: Tangents, *args: jax.Array, call: Call, moving: Moving) -> list[jax.Array | None]:
    """`args` are those of `_tangent`, with placeholders for the tangents whose gradients are wanted."""
    known, tangents = args[: -len(moving)], args[-len(moving) :]
    operands, saved = known[: call.tree.num_leaves], known[call.tree.num_leaves :]
    gradients = _backward(call, moving, operands, [*saved, *map(ad.instantiate_zeros, cotangents)])
    transposed: list[jax.Array | None] = [None] * len(known)
    for position, gradient, tangent in zip(moving, gradients, tangents, strict=True):
        is_wanted = ad.is_undefined_primal(tangent)
        transposed.append(gradient.astype(operands[position].dtype) if is_wanted else None)
    return transposed


def _tangent_jvp(primals: Arrays, tangents: Tangents, *, call: Call, moving: Moving) -> tuple[Arrays, Arrays]:
    return _partial_jvp(functools.partial(_tangent, call=call, moving=moving), primals, *_nonzero(tangents))


def _tangent_batch(args: Arrays, axes: Sequence[int | None], *, call: Call, moving: Moving) -> tuple[Arrays, list[int]]:
    results = jax.vmap(functools.partial(_tangent, call=call, moving=moving), tuple(axes))(*args)
    return results, [0] * len(results)


_tangent_p = Primitive("jax_ops_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(
    lambda *args, call, moving: sharding.result_types(*args[: call.tree.num_leaves], call=call)
)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent, multiple_results=True))
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _tangent_jvp
batching.primitive_batchers[_tangent_p] = _tangent_batch
