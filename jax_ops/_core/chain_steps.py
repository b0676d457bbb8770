"""A traced function as one flat list of steps, after each op has chosen between its kernel and the alternatives."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import custom_jvp_call_p, jit_p, reshape_p, slice_p

from jax_ops._core import lowering
from jax_ops._core.call import Call
from jax_ops._core.chain_plan import ALIGNMENT
from jax_ops._core.gpus import Gpu
from jax_ops._core.signature import Problem


@dataclasses.dataclass(eq=False)
class Value:
    aval: ShapedArray
    array: jax.Array | None = None  # once it is computed; never for one that stays inside a merged call
    within: "tuple[Value, int] | None" = None  # a vector that it is a part of, and the offset in bytes

    @property
    def bytes(self) -> int:
        return self.aval.size * self.aval.dtype.itemsize


class Step(NamedTuple):
    eqn: JaxprEqn
    operands: list[Value]
    results: list[Value]
    problem: Problem | None  # only for the kernel of a chainable op

    @property
    def call(self) -> Call:
        return self.eqn.params["call"]

    @property
    def only_reshapes(self) -> bool:
        return self.eqn.primitive is reshape_p and self.eqn.params["dimensions"] is None

    def compute(self) -> None:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            arrays = primitive.bind(*(x.array for x in self.operands), **primitive.get_bind_params(self.eqn.params))
        for result, array in zip(self.results, arrays if primitive.multiple_results else [arrays], strict=True):
            result.array = array


class Program:
    """`jaxpr` without its dead code, and with every jit and unfused op replaced by its steps."""

    def __init__(self, jaxpr: ClosedJaxpr, platform: str, gpu: Gpu | None) -> None:
        self.platform = platform
        self._route = functools.cache(functools.partial(_route, platform, gpu))  # layers repeat their calls
        self.steps: list[Step] = []
        self.inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.outputs = self._inline(jaxpr, self.inputs)
        self.steps = _needed(self.steps, self.outputs)

    def _inline(self, closed: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {var: _value(var, const) for var, const in zip(jaxpr.constvars, closed.consts, strict=True)}

        def read(atom: Var | Literal) -> Value:
            return _value(atom, atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            results = self._add(eqn, [read(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        route = None
        if eqn.primitive is jit_p or eqn.primitive.name == "chain":
            route = eqn.params["jaxpr"]
        elif eqn.primitive is custom_jvp_call_p:
            route = eqn.params["call_jaxpr"]
        elif _is_op(eqn):
            with eqn.ctx.manager:
                route = self._route(eqn.params["call"], *(x.aval for x in operands))
        if isinstance(route, ClosedJaxpr):
            return self._inline(route, operands)
        results = [_value(var) for var in eqn.outvars]
        if eqn.primitive is slice_p:
            results[0].within = _aligned_part(operands[0], **eqn.params)
        self.steps.append(Step(eqn, operands, results, route))
        return results


def _value(atom: Var | Literal, array: jax.Array | None = None) -> Value:
    return Value(cast(ShapedArray, atom.aval), array)


def _aligned_part(
    whole: Value, start_indices: Sequence[int], strides: Sequence[int] | None, **_: object
) -> tuple[Value, int] | None:
    if whole.aval.ndim != 1 or strides not in (None, (1,)) or not jnp.issubdtype(whole.aval.dtype, jnp.floating):
        return None
    offset = start_indices[0] * whole.aval.dtype.itemsize
    return None if offset % ALIGNMENT else (whole, offset)


def _is_op(eqn: JaxprEqn) -> bool:
    call = eqn.params.get("call")
    return isinstance(call, Call) and eqn.primitive in (call.op.primitive, call.op.primitive_without_devices)


def _route(platform: str, gpu: Gpu | None, call: Call, *avals: ShapedArray) -> ClosedJaxpr | Problem | None:
    """The steps of an op that runs unfused, the problem of a chainable kernel, or None for any other."""
    if call.loops:
        return None
    problem = dataclasses.replace(call.problem(avals), gpu=gpu)
    if not lowering.takes_kernel(call, problem, platform):
        return jax.make_jaxpr(call.unfused)(*avals) if call.op.unfused else None
    # An empty call may launch nothing, and would then pass its place as the first of a run to a chained launch.
    is_empty = not all(math.prod(slot.shape) for slot in problem.operands + problem.results)
    return problem if call.op.chainable and not is_empty else None


def _needed(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """Above all this drops the ops' searches for wrong values, which could split a run."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.results):
            needed.update(step.operands)
            kept.append(step)
    return kept[::-1]
