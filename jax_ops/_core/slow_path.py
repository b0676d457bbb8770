"""A warning that waits until the program turns out to be for a GPU."""

import functools
import warnings

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla


def warn_on_gpu(x: jax.Array, message: str) -> jax.Array:
    """`x`. The first CUDA program that needs it, or its gradient, gives the warning when it is lowered."""
    return _warn_p.bind(x, message=message)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, x: mlir.ir.Value, *, message: str) -> list[mlir.ir.Value]:
    _warn_once(message)
    return [x]


_warn_p = Primitive("warn_on_gpu")
_warn_p.def_impl(functools.partial(xla.apply_primitive, _warn_p))
_warn_p.def_abstract_eval(lambda x, message: x)
mlir.register_lowering(_warn_p, lambda ctx, x, message: [x])
mlir.register_lowering(_warn_p, _lower_for_cuda, platform="cuda")
ad.deflinear2(_warn_p, lambda cotangent, x, message: [warn_on_gpu(cotangent, message)])
batching.primitive_batchers[_warn_p] = lambda arrays, axes, message: (warn_on_gpu(arrays[0], message), axes[0])
