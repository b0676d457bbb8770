"""Linear layers and norms that pass float8 from one to the next. They round, but scale only as they are told.

A result past `LARGEST` is the caller's fault: models/quantizing.py chooses scales that rule one out.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import Chainable, Implementation, Op, Problem
from jax_ops._core.signature import FLOAT8
from jax_ops._core.slow_path import warn_on_gpu
from jax_ops.ops.linear.forward import linear
from jax_ops.ops.linear.limits import gemm_unsupported, norm_unsupported, separate_norm_is_faster
from jax_ops.ops.linear.reference import ACTIVATIONS, sums_per_output, unrounded_sums
from jax_ops.ops.norm import NormKind, normalize, unrounded_sum

LARGEST = 448.0
MULTIPLE = 16
NO_GAIN = (
    "float8 gains no speed here, because its products are computed in wider types: the kernels need a Hopper GPU,"
    f" a 16-bit dtype, and sizes that are multiples of {MULTIPLE}"
)

WideAndNarrow = tuple[jax.Array, jax.Array]


def gain(width: int) -> float:
    """For normalised rows. No element of one exceeds the root of its width."""
    return LARGEST / math.sqrt(width)


def scaled_sums(input: jax.Array, weight: jax.Array, scale: jax.Array | None, bias: jax.Array) -> jax.Array:
    if scale is None:
        return unrounded_sums(input, weight, bias)
    return unrounded_sums(input.astype(bias.dtype), weight.astype(bias.dtype), None) * scale + bias


def _warning_first(reference: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, *operands, **attrs: reference(warn_on_gpu(input, NO_GAIN), *operands, **attrs)


def _product(name: str, rest_of_signature: str, reference: Callable[..., jax.Array]) -> Op:
    return Op(
        name,
        f"input: F8[... k], weight: F8[n k], scale: F32[n], bias: Float[n]{rest_of_signature}",
        reference,
        independent=["..."],
        unsupported=functools.partial(gemm_unsupported, multiple=MULTIPLE),
        unfused=_warning_first(reference),
        chainable=Chainable(awaited=["input"]),
    )


def _project(input: jax.Array, weight: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return scaled_sums(input, weight, scale, bias).astype(bias.dtype)


def _activate(
    input: jax.Array,
    weight: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    out_scale: jax.Array,
    *,
    activation: str,
    parts: int,
) -> jax.Array:
    return (ACTIVATIONS[activation](scaled_sums(input, weight, scale, bias)) * out_scale).astype(FLOAT8)


def _both_forms(
    sums: jax.Array, dtype: jnp.dtype, weight: jax.Array | None, bias: jax.Array | None, epsilon: float, kind: NormKind
) -> WideAndNarrow:
    wide = sums if weight is None else normalize(sums, weight, bias, epsilon, kind)
    narrow = normalize(sums, jnp.float32(gain(sums.shape[-1])), None, epsilon, kind)
    return wide.astype(dtype), narrow.astype(FLOAT8)


def _norm(
    input: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array | None,
    bias: jax.Array | None,
    *,
    epsilon: float,
    kind: NormKind,
) -> WideAndNarrow:
    return _both_forms(unrounded_sum(input, residual), input.dtype, weight, bias, epsilon, kind)


def _add_norm(
    input: jax.Array,
    weight: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array,
    residual: jax.Array,
    norm_weight: jax.Array | None,
    norm_bias: jax.Array | None,
    *,
    epsilon: float,
    kind: NormKind,
) -> WideAndNarrow:
    return _both_forms(
        scaled_sums(input, weight, scale, bias) + residual, bias.dtype, norm_weight, norm_bias, epsilon, kind
    )


def _product_then_norm(
    input: jax.Array, weight: jax.Array, scale: jax.Array | None, bias: jax.Array, *rest: jax.Array | None, **attrs: Any
) -> WideAndNarrow:
    product = linear(input, weight, bias) if scale is None else float8_linear(input, weight, scale, bias)
    return _NORM(product, *rest, **attrs)


def _check_operands(problem: Problem) -> None:
    wanted = FLOAT8 if any(slot.name == "scale" for slot in problem.operands) else problem["Float"]
    if problem["Data"] != wanted:
        raise TypeError(f"float8_linear_add_norm: input must be {wanted}, got {problem['Data']}")


_PROJECT = _product("float8_linear", " -> Float[... n]", _project)
_ACTIVATE = _product("float8_linear_activate", ", out_scale: F32[n//parts] -> F8[... n//parts]", _activate)
_NORM = Op(
    "float8_norm",
    "input: Float[... E], residual: Float[... E]?, weight: Weight[E]?, bias: Weight[E]? -> Float[... E], F8[... E]",
    _norm,
    independent=["..."],
    unsupported=lambda problem, platform: "the kernel takes 16-bit floats" if problem["Float"].itemsize > 2 else None,
    chainable=Chainable(awaited=["input", "residual"]),
)
_ADD_NORM = Op(
    "float8_linear_add_norm",
    "input: Data[... k], weight: Data[n k], scale: F32[n]?, bias: Float[n], residual: Float[... n],"
    " norm_weight: Weight[n]?, norm_bias: Weight[n]? -> Float[... n], F8[... n]",
    _add_norm,
    independent=["..."],
    check=_check_operands,
    unsupported=functools.partial(norm_unsupported, multiple=MULTIPLE),
    prefer_reference=separate_norm_is_faster,
    unfused=_product_then_norm,
    chainable=Chainable(awaited=["input", "residual"], overwrites="residual"),
)


def float8_linear(
    input: jax.Array, weight: jax.Array, scale: jax.Array, bias: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`input[..., k] @ weight[n, k].T * scale + bias`, from float8 to the type of `bias`."""
    return _PROJECT(input, weight, scale, bias, implementation=implementation)


def float8_linear_activate(
    input: jax.Array,
    weight: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    out_scale: jax.Array,
    activation: str,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(float8_linear(...)) * out_scale` in float8, for one of `linear`'s activations."""
    attrs = {"activation": activation, "parts": sums_per_output(activation)}
    return _ACTIVATE(input, weight, scale, bias, out_scale, **attrs, implementation=implementation)


def float8_norm(
    input: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    kind: NormKind,
    *,
    implementation: Implementation = None,
) -> WideAndNarrow:
    """Normalises `input + residual`.

    Returns:
        What goes on as the residual: the norm with its `weight` and `bias`, or without a weight the sum itself. And in
        float8, the normalised rows times `gain`.
    """
    return _NORM(input, residual, weight, bias, epsilon=float(epsilon), kind=kind, implementation=implementation)


def float8_linear_add_norm(
    input: jax.Array,
    weight: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array,
    residual: jax.Array,
    norm_weight: jax.Array | None,
    norm_bias: jax.Array | None,
    epsilon: float,
    kind: NormKind,
    *,
    implementation: Implementation = None,
) -> WideAndNarrow:
    """`float8_norm` of `float8_linear`. Without a `scale`, `input` and `weight` have the type of `residual`."""
    operands = input, weight, scale, bias, residual, norm_weight, norm_bias
    return _ADD_NORM(*operands, epsilon=float(epsilon), kind=kind, implementation=implementation)
