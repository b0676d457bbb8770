"""Layer norms and RMS norms over the last axis, with an optional residual sum before them."""

import functools
import math
from typing import Literal, overload

import jax
import jax.numpy as jnp

from jax_ops._core import Chainable, Implementation, Op, Problem, twin
from jax_ops._core.arguments import as_real

NormKind = Literal["layer", "rms"]  # a layer norm subtracts the mean, with or without a bias
NormAndSum = tuple[jax.Array, jax.Array]


def normalize(x: jax.Array, weight: jax.Array, bias: jax.Array | None, epsilon: float, kind: NormKind) -> jax.Array:
    """In plain jnp. It computes in float32, and returns `x`'s type."""
    wide = x.astype(jnp.float32)
    if kind == "layer":
        wide -= jax.lax.stop_gradient(wide[..., :1])  # so that a large common offset costs no digits
        wide -= wide.mean(-1, keepdims=True)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    wide *= weight.astype(jnp.float32)
    return (wide if bias is None else wide + bias.astype(jnp.float32)).astype(x.dtype)


def column_sums_workspace(problem: Problem, platform: str) -> int:
    """Room for `ColumnSums` (ffi/common/column_sums.h), for an op whose results are rows and their sums."""
    rows, *_, sums = problem.results
    return min(math.prod(rows.shape[:-1]), 512) * 4 * math.prod(sums.shape)


def unrounded_sum(input: jax.Array, residual: jax.Array | None) -> jax.Array:
    wide = input.astype(jnp.float32)
    return wide if residual is None else wide + residual.astype(jnp.float32)


def _norm(
    input: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    epsilon: float,
    kind: NormKind,
) -> jax.Array | NormAndSum:
    total = unrounded_sum(input, residual)
    out = normalize(total, weight, bias, epsilon, kind).astype(input.dtype)
    return out if residual is None else (out, total.astype(input.dtype))


def _norm_gradients(
    input: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    cotangent: jax.Array,
    sum_cotangent: jax.Array | None,
    *,
    epsilon: float,
    kind: NormKind,
) -> tuple[jax.Array, jax.Array]:
    weight = weight.astype(jnp.float32)
    norm = functools.partial(normalize, epsilon=epsilon, kind=kind)
    _, pull_back = jax.vjp(norm, unrounded_sum(input, residual), weight, jnp.zeros_like(weight))
    d_sum, d_weight, d_bias = pull_back(cotangent.astype(jnp.float32))
    return unrounded_sum(d_sum, sum_cotangent).astype(input.dtype), jnp.stack([d_weight, d_bias])


_OPERANDS = "input: Float[... E], residual: Float[... E]?, weight: Weight[E]"
_forward_op = functools.partial(Op, "norm", independent=["..."], chainable=Chainable(awaited=["input", "residual"]))
_NORM = _forward_op(f"{_OPERANDS}, bias: Weight[E]? -> Float[... E]", _norm)
_NORM_AND_SUM = _forward_op(f"{_OPERANDS}, bias: Weight[E]? -> Float[... E], Float[... E]", _norm)
# Gives the gradient of each term, and those of the weight and the bias.
_NORM_BACKWARD = Op(
    "norm_backward",
    f"{_OPERANDS}, cotangent: Float[... E], sum_cotangent: Float[... E]? -> Float[... E], F32[2 E]",
    _norm_gradients,
    independent=["..."],
    workspace=column_sums_workspace,
)


def _norm_backward(
    input: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
    cotangent: jax.Array,
    sum_cotangent: jax.Array | None = None,
    *,
    epsilon: float,
    kind: NormKind,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    d_sum, (d_weight, d_bias) = _NORM_BACKWARD(
        input, residual, weight, cotangent, sum_cotangent, epsilon=epsilon, kind=kind, implementation=implementation
    )
    return d_sum, d_sum, d_weight, d_bias


_NORM.define_vjp(_norm_backward)
_NORM_AND_SUM.define_vjp(_norm_backward)


def _apply(
    kind: NormKind,
    input: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
    epsilon: float,
    implementation: Implementation,
) -> jax.Array | NormAndSum:
    name = f"{kind}_norm"
    epsilon = as_real(name, "epsilon", epsilon)
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"{name}: epsilon must be finite and not negative, got {epsilon}")
    op = (_NORM if residual is None else _NORM_AND_SUM).labelled(name)
    return op(input, residual, weight, bias, epsilon=epsilon, kind=kind, implementation=implementation)


def norm_of_kind(
    kind: NormKind,
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    epsilon: float,
    implementation: Implementation = None,
) -> jax.Array:
    if kind == "rms":
        return rms_norm(input, weight, epsilon, implementation=implementation)
    return layer_norm(input, weight, bias, epsilon, implementation=implementation)


def norm_and_sum(
    kind: NormKind,
    input: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    epsilon: float,
    implementation: Implementation = None,
) -> NormAndSum:
    normed, total = _apply(kind, input, residual, weight, bias, epsilon, implementation)
    return normed, total


@overload
def layer_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = ...,
    epsilon: float = ...,
    *,
    residual: None = ...,
    implementation: Implementation = ...,
) -> jax.Array: ...
@overload
def layer_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = ...,
    epsilon: float = ...,
    *,
    residual: jax.Array,
    implementation: Implementation = ...,
) -> NormAndSum: ...
def layer_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    epsilon: float = 1e-5,
    *,
    residual: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array | NormAndSum:
    """`(x - mean(x)) / sqrt(var(x) + epsilon) * weight + bias` over the last axis, for `x = input + residual`.

    On a GPU, both norms read a row once if `E` is a multiple of 8 up to 16,384, or up to 8,192 for the gradient. Other
    rows take a slower kernel.

    Args:
        input: `[..., E]`.
        weight: `[E]`, of `input`'s type or float32.
        bias: Like `weight`. Without it the mean is still subtracted.
        epsilon: Static, and not negative.
        residual: Like `input`. The norm sees the sum before it is rounded.

    Returns:
        The norm, like `input`. With `residual`, the pair of it and `input + residual`.
    """
    return _apply("layer", input, residual, weight, bias, epsilon, implementation)


@overload
def rms_norm(
    input: jax.Array,
    weight: jax.Array,
    epsilon: float = ...,
    *,
    residual: None = ...,
    implementation: Implementation = ...,
) -> jax.Array: ...
@overload
def rms_norm(
    input: jax.Array,
    weight: jax.Array,
    epsilon: float = ...,
    *,
    residual: jax.Array,
    implementation: Implementation = ...,
) -> NormAndSum: ...
def rms_norm(
    input: jax.Array,
    weight: jax.Array,
    epsilon: float = 1e-6,
    *,
    residual: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array | NormAndSum:
    """`x / sqrt(mean(x ** 2) + epsilon) * weight` over the last axis, for `x = input + residual`.

    Args:
        input: `[..., E]`.
        weight: `[E]`, of `input`'s type or float32.
        epsilon: Static, and not negative.
        residual: Like `input`. The norm sees the sum before it is rounded.

    Returns:
        The norm, like `input`. With `residual`, the pair of it and `input + residual`.
    """
    return _apply("rms", input, residual, weight, None, epsilon, implementation)


ref_layer_norm = twin(layer_norm)
ref_rms_norm = twin(rms_norm)
