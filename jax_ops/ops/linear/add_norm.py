"""A linear layer, a residual sum and the norm after it, as one kernel."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jax_ops._core import Chainable, Implementation, Op, Problem
from jax_ops.ops.add_norm import bert_add_norm
from jax_ops.ops.linear.backward import linear_add_norm_backward
from jax_ops.ops.linear.forward import bert_linear_residual, linear
from jax_ops.ops.linear.limits import norm_unsupported, separate_norm_is_faster
from jax_ops.ops.linear.reference import unrounded_sums
from jax_ops.ops.linear.step import step_linear
from jax_ops.ops.norm import NormKind, norm_of_kind, normalize


def _op(name: str, rest_of_signature: str, reference: Callable[..., Any], unfused: Callable[..., Any]) -> Op:
    return Op(
        name,
        f"input: Float[... k], weight: Float[n k], bias: Float[n]?, residual: Float[... n], {rest_of_signature}",
        reference,
        independent=["..."],
        unfused=unfused,
        unsupported=norm_unsupported,
        prefer_reference=_steps_are_faster,
        chainable=Chainable(awaited=["input", "residual"], overwrites="residual"),
    )


def _steps_are_faster(problem: Problem, platform: str) -> bool:
    # As StreamingIsFaster in ffi/gemm/linear_sm90.cu has it
    streams = platform == "cuda" and math.prod(problem["..."]) <= 256 and problem["n"] * problem["k"] > 1 << 21
    return streams or separate_norm_is_faster(problem, platform)


# ---- After a post-norm block's halves, only the norm goes on


def _linear_add_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    *,
    epsilon: float,
) -> jax.Array:
    sums = unrounded_sums(input, weight, bias) + residual
    return normalize(sums, ln_weight, ln_bias, epsilon, "layer").astype(input.dtype)


def _linear_then_add_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    *,
    epsilon: float,
) -> jax.Array:
    return bert_add_norm(step_linear(input, weight, bias), residual, ln_weight, ln_bias, epsilon)


def _saving_projection(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    *,
    epsilon: float,
    implementation: Implementation,
) -> tuple[jax.Array, tuple[jax.Array]]:
    projected = linear(input, weight, bias, implementation=implementation)
    out = bert_add_norm(projected, residual, ln_weight, ln_bias, epsilon, implementation=implementation)
    return out, (projected,)


_LINEAR_ADD_NORM = _op(
    "linear_add_norm",
    "ln_weight: Weight[n], ln_bias: Weight[n] -> Float[... n]",
    _linear_add_norm,
    _linear_then_add_norm,
)
_LINEAR_ADD_NORM.define_vjp(linear_add_norm_backward, _saving_projection)


def linear_add_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    epsilon: float,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`layer_norm(input @ weight.T + bias + residual, ln_weight, ln_bias, epsilon)`.

    Args:
        input: `[..., k]`.
        weight: `[n, k]`.
        bias: `[n]`.
        residual: `[..., n]`.
        ln_weight, ln_bias: `[n]`, of `input`'s type or float32.

    Returns:
        The norm, like `residual`.
    """
    operands = (input, weight, bias, residual, ln_weight, ln_bias)
    return _LINEAR_ADD_NORM(*operands, epsilon=float(epsilon), implementation=implementation)


# ---- After a pre-norm block's halves, the sum goes on too


def _sum_and_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    norm_weight: jax.Array,
    norm_bias: jax.Array | None,
    *,
    epsilon: float,
    kind: NormKind,
) -> tuple[jax.Array, jax.Array]:
    sums = unrounded_sums(input, weight, bias) + residual
    return sums.astype(input.dtype), normalize(sums, norm_weight, norm_bias, epsilon, kind).astype(input.dtype)


def _sum_then_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    norm_weight: jax.Array,
    norm_bias: jax.Array | None,
    *,
    epsilon: float,
    kind: NormKind,
) -> tuple[jax.Array, jax.Array]:
    sums = bert_linear_residual(input, weight, bias, residual)
    return sums, norm_of_kind(kind, sums, norm_weight, norm_bias, epsilon)


_LINEAR_ADD_AND_NORM = _op(
    "linear_add_and_norm",
    "norm_weight: Weight[n], norm_bias: Weight[n]? -> Float[... n], Float[... n]",
    _sum_and_norm,
    _sum_then_norm,
)


def linear_add_and_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    norm_weight: jax.Array,
    norm_bias: jax.Array | None,
    epsilon: float,
    kind: NormKind,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`input @ weight.T + bias + residual`, and its norm. The shapes are those of `linear_add_norm`."""
    operands = (input, weight, bias, residual, norm_weight, norm_bias)
    return _LINEAR_ADD_AND_NORM(*operands, epsilon=float(epsilon), kind=kind, implementation=implementation)
