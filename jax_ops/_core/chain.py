"""`chain`: a `jit` in which consecutive kernels share one custom call, so that each starts while the last one ends."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax._src import checkify as checkify_rules
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.core.primitives import jit_p
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_ops._core import chain_runs, lowering
from jax_ops._core.chain_steps import Program

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def chain(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with each run of chainable ops as one custom call on a GPU.

    The results have the same bits as op by op. The ops stay separate where the call is differentiated, mapped or
    checkified, where the compiler divides it over several devices, and where it has side effects.

    Args:
        function: Traced anew at each call, and otherwise as under `jax.jit`: it must not change what it closes over.

    Returns:
        A function with the same arguments and results.
    """

    @functools.wraps(function)
    def chained(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        def chain() -> Result:
            return function(*args, **kwargs)

        traced, shapes = jax.make_jaxpr(jax.jit(chain), return_shape=True)()
        jaxpr = traced.jaxpr.replace(eqns=[_as_chain(eqn) for eqn in traced.eqns])
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts))())

    return chained


def _as_chain(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is not jit_p or eqn.effects:  # merging moves work, which could change the order of effects
        return eqn
    params = dict(eqn.params)
    params["jit_inline"] = params.pop("inline")  # JAX's lowering keeps that keyword for itself
    return eqn.replace(primitive=_chain_p, params=params)


def _borrowed(jit_rule: Callable[..., Result]) -> Callable[..., Result]:
    return lambda *args, jit_inline, **params: jit_rule(*args, inline=jit_inline, **params)


def _op_by_op(*arrays: jax.Array, jaxpr: ClosedJaxpr, **jit_params: object) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*arrays)


def _lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, jaxpr: ClosedJaxpr, **_: object
) -> Any:
    function = jaxpr_as_fun(jaxpr)
    if platform in chain_runs.PLATFORMS and _is_per_device(ctx):
        program = Program(jaxpr, platform, lowering.target_gpu(ctx, platform))
        function = functools.partial(chain_runs.evaluate, program)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def _is_per_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the arrays are one device's own. The compiler could not divide a merged call."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # inside a shard_map
        return context.manual_axes == set(context.mesh.axis_names)
    return context.num_devices == 1


# It has the parameters of a jit, and borrows its rules. What those transform is a plain jit again.
_chain_p = Primitive("chain")
_chain_p.multiple_results = True
_chain_p.def_impl(_op_by_op)
_chain_p.def_effectful_abstract_eval(_borrowed(jit_p.abstract_eval))
ad.primitive_jvps[_chain_p] = _borrowed(ad.primitive_jvps[jit_p])
batching.fancy_primitive_batchers[_chain_p] = _borrowed(batching.fancy_primitive_batchers[jit_p])
checkify_rules.error_checks[_chain_p] = _borrowed(checkify_rules.error_checks[jit_p])
partial_eval.dce_rules[_chain_p] = partial_eval.dce_rules[jit_p]
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(_chain_p, functools.partial(_lower, _platform), platform=_platform)
