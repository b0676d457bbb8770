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


class Vjp(NamedTuple):
    forward: Callable[..., Any] | None
    backward: Callable[..., Sequence[Any]]


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
    moving, tangents = _nonzero(tangents)
    vjp = call.op.vjp
    if vjp is None and call.op.unfused:
        return _partial_jvp(call.unfused, primals, moving, tangents)
    if vjp is None:
        return call.bind(*primals), _partial_jvp(call.reference, primals, moving, tangents)[1]
    results, saved = _forward(call, *primals)
    return results, _tangent_p.bind(*primals, *saved, *tangents, call=call, moving=moving)


def _forward(call: Call, *arrays: Any) -> tuple[list[Any], Sequence[Any]]:
    assert call.op.vjp
    if call.op.vjp.forward is None:
        return call.bind(*arrays), ()
    if call.loops:
        return jax.vmap(functools.partial(_forward, call.body), call.loop_axes)(*arrays)
    results, saved = call.op.vjp.forward(*call.operands(arrays), implementation=call.implementation, **call.attrs)
    return jax.tree.leaves(results), saved


def _backward(call: Call, moving: Sequence[int], arrays: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    """The gradients of the `moving` ones among `arrays`. `rest` is what was saved, and then the cotangents."""
    assert call.op.vjp
    if call.loops:
        gradients = jax.vmap(functools.partial(_backward, call.body, moving), (call.loop_axes, 0))(arrays, rest)
        return [x if call.loops[0][i] else x.sum(0) for i, x in zip(moving, gradients, strict=True)]
    operands = call.operands(arrays)
    nested = call.op.vjp.backward(*operands, *rest, implementation=call.implementation, **call.attrs)
    flat = call.tree.flatten_up_to(tuple(None if x is None else g for g, x in zip(nested, operands, strict=True)))
    return [flat[i] for i in moving]


def _nonzero(tangents: Sequence[Any]) -> tuple[tuple[int, ...], list[Any]]:
    moving = tuple(i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)
    return moving, [tangents[i] for i in moving]


def _partial_jvp(function: Callable[..., Any], primals: Sequence[Any], moving: Sequence[int], tangents: Any) -> Any:
    def of_moving(*values: Any) -> Any:
        changed = dict(zip(moving, values, strict=True))
        return function(*(changed.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], list(tangents))


def _tangent(*args: Any, call: Call, moving: tuple[int, ...]) -> list[Any]:
    """Takes the op's operands, what its forward pass saved, and the tangents of the `moving` operands."""
    return _partial_jvp(call.reference, args[: call.tree.num_leaves], moving, args[-len(moving) :])[1]


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call, moving: tuple[int, ...]) -> list[Any]:
    known, count = args[: -len(moving)], call.tree.num_leaves
    gradients = _backward(call, moving, tuple(known[:count]), [*known[count:], *map(ad.instantiate_zeros, cotangents)])
    linear = zip(moving, gradients, args[len(known) :], strict=True)
    return [None] * len(known) + [g.astype(known[i].dtype) if ad.is_undefined_primal(x) else None for i, g, x in linear]


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return _partial_jvp(functools.partial(_tangent, **params), primals, *_nonzero(tangents))


def _tangent_batch(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[list[Any], list[int]]:
    results = jax.vmap(functools.partial(_tangent, **params), tuple(axes))(*args)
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
