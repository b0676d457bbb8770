"""The layer norm of a residual sum, which ends each half of a post-norm layer."""

import functools

import jax
import jax.numpy as jnp

from jax_ops._core import Chainable, Implementation, Op, twin
from jax_ops._core.arguments import as_real
from jax_ops.ops.norm import column_sums_workspace, normalize, unrounded_sum


def _add_norm(
    input: jax.Array, residual: jax.Array, weight: jax.Array, bias: jax.Array, *, epsilon: float
) -> jax.Array:
    return normalize(unrounded_sum(input, residual), weight, bias, epsilon, "layer").astype(input.dtype)


_ADD_NORM = Op(
    "bert_add_norm",
    "input: Float[... E], residual: Float[... E], ln_weight: Weight[E], ln_bias: Weight[E] -> Float[... E]",
    _add_norm,
    independent=["..."],
    chainable=Chainable(awaited=["input", "residual"], overwrites="residual"),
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


ADD_NORM_BACKWARD = Op(
    "bert_add_norm_backward",
    "input: Float[... E], residual: Float[... E], ln_weight: Weight[E], cotangent: Float[... E]"
    " -> Float[... E], F32[3 E]",
    _add_norm_gradients,
    independent=["..."],
    workspace=column_sums_workspace,
)


def _add_norm_backward(
    input: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    cotangent: jax.Array,
    *,
    epsilon: float,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    d_sum, (d_weight, d_bias, _) = ADD_NORM_BACKWARD(
        input, residual, weight, cotangent, epsilon=epsilon, implementation=implementation
    )
    return d_sum, d_sum, d_weight, d_bias


_ADD_NORM.define_vjp(_add_norm_backward)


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
