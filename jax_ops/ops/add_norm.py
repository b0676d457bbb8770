"""The layer norm of a residual sum, which ends each half of a post-norm layer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core import Chainable, Implementation, Op, twin
from jax_ops._core.arguments import as_real
from jax_ops.ops.dropout import drop
from jax_ops.ops.norm import column_sums_workspace, normalize, unrounded_sum


def _add_norm(
    input: jax.Array, residual: jax.Array, weight: jax.Array, bias: jax.Array, *, epsilon: float
) -> jax.Array:
    return normalize(unrounded_sum(input, residual), weight, bias, epsilon, "layer").astype(input.dtype)


def _dropout_add_norm(
    input: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    row_seeds: jax.Array,
    *,
    epsilon: float,
    rate: float,
) -> jax.Array:
    dropped = drop(input.astype(jnp.float32), row_seeds, rate)
    return _add_norm(dropped, residual, weight, bias, epsilon=epsilon).astype(input.dtype)


_OPERANDS = "input: Float[... E], residual: Float[... E], ln_weight: Weight[E]"
_ADD_NORM = Op(
    "bert_add_norm",
    f"{_OPERANDS}, ln_bias: Weight[E] -> Float[... E]",
    _add_norm,
    independent=["..."],
    chainable=Chainable(awaited=["input", "residual"], overwrites="residual"),
)
_DROPOUT_ADD_NORM = Op(
    "dropout_add_norm",
    f"{_OPERANDS}, ln_bias: Weight[E], row_seeds: U32[...] -> Float[... E]",
    _dropout_add_norm,
    independent=["..."],
)


def layer_norm_gradients(
    sums: jax.Array, weight: jax.Array, cotangent: jax.Array, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    """The gradient of the float32 `sums`; and `[3, E]`: those of the weight, the bias, and a bias within the sums."""
    weight = weight.astype(jnp.float32)
    norm = functools.partial(normalize, epsilon=epsilon, kind="layer")
    _, pull_back = jax.vjp(norm, sums, weight, jnp.zeros_like(weight))
    d_sums, d_weight, d_bias = pull_back(cotangent.astype(jnp.float32))
    d_inner_bias = d_sums.sum(range(d_sums.ndim - 1))
    return d_sums, jnp.stack([d_weight, d_bias, d_inner_bias])


def _add_norm_gradients(
    input: jax.Array, residual: jax.Array, weight: jax.Array, cotangent: jax.Array, *, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    d_sums, column_sums = layer_norm_gradients(unrounded_sum(input, residual), weight, cotangent, epsilon)
    return d_sums.astype(input.dtype), column_sums


def _dropout_add_norm_gradients(
    input: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    row_seeds: jax.Array,
    cotangent: jax.Array,
    *,
    epsilon: float,
    rate: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    sums = unrounded_sum(drop(input.astype(jnp.float32), row_seeds, rate), residual)
    d_sums, column_sums = layer_norm_gradients(sums, weight, cotangent, epsilon)
    d_input = drop(d_sums, row_seeds, rate)
    column_sums = column_sums.at[2].set(d_input.sum(range(d_input.ndim - 1)))
    return d_input.astype(input.dtype), d_sums.astype(input.dtype), column_sums


_backward_op = functools.partial(Op, independent=["..."], workspace=column_sums_workspace)
_ADD_NORM_BACKWARD = _backward_op(
    "bert_add_norm_backward", f"{_OPERANDS}, cotangent: Float[... E] -> Float[... E], F32[3 E]", _add_norm_gradients
)
_DROPOUT_ADD_NORM_BACKWARD = _backward_op(
    "dropout_add_norm_backward",
    f"{_OPERANDS}, row_seeds: U32[...], cotangent: Float[... E] -> Float[... E], Float[... E], F32[3 E]",
    _dropout_add_norm_gradients,
)


class AddNormGradients(NamedTuple):
    input: jax.Array
    residual: jax.Array
    ln_weight: jax.Array
    ln_bias: jax.Array
    input_bias: jax.Array  # of a bias within the input


def add_norm_gradients(
    input: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    row_seeds: jax.Array | None,
    cotangent: jax.Array,
    *,
    rate: float = 0.0,
    **options: Any,
) -> AddNormGradients:
    if row_seeds is None:
        d_sum, column_sums = _ADD_NORM_BACKWARD(input, residual, weight, cotangent, **options)
        return AddNormGradients(d_sum, d_sum, *column_sums)
    d_input, d_residual, column_sums = _DROPOUT_ADD_NORM_BACKWARD(
        input, residual, weight, row_seeds, cotangent, rate=rate, **options
    )
    return AddNormGradients(d_input, d_residual, *column_sums)


def _add_norm_backward(
    input: jax.Array, residual: jax.Array, weight: jax.Array, bias: jax.Array, cotangent: jax.Array, **options: Any
) -> tuple[jax.Array, ...]:
    d = add_norm_gradients(input, residual, weight, None, cotangent, **options)
    return d.input, d.residual, d.ln_weight, d.ln_bias


def _dropout_add_norm_backward(
    input: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    row_seeds: jax.Array,
    cotangent: jax.Array,
    **options: Any,
) -> tuple[jax.Array | None, ...]:
    d = add_norm_gradients(input, residual, weight, row_seeds, cotangent, **options)
    return d.input, d.residual, d.ln_weight, d.ln_bias, None


_ADD_NORM.define_vjp(_add_norm_backward)
_DROPOUT_ADD_NORM.define_vjp(_dropout_add_norm_backward)


def dropout_add_norm(
    input: jax.Array,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    epsilon: float,
    row_seeds: jax.Array | None,
    rate: float,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`bert_add_norm` of `drop(input, row_seeds, rate)`, which is not rounded."""
    operands = input, residual, ln_weight, ln_bias
    if row_seeds is None:
        return _ADD_NORM(*operands, epsilon=epsilon, implementation=implementation)
    return _DROPOUT_ADD_NORM(*operands, row_seeds, epsilon=epsilon, rate=rate, implementation=implementation)


def bert_add_norm(
    input: jax.Array,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    epsilon: float = 1e-5,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`layer_norm(input + residual, ln_weight, ln_bias, epsilon)`.

    In ixformer: `bert_add_norm`.

    Args:
        input: `[..., E]`.
        residual: Like `input`. The norm sees the sum before it is rounded.
        ln_weight, ln_bias: `[E]`, of `input`'s type or float32.
        epsilon: Static.

    Returns:
        The norm, like `input`.
    """
    epsilon = as_real("bert_add_norm", "epsilon", epsilon)
    return _ADD_NORM(input, residual, ln_weight, ln_bias, epsilon=epsilon, implementation=implementation)


ref_bert_add_norm = twin(bert_add_norm)
