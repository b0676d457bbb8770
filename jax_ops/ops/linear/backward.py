"""The reverse-mode rules of the linear layers.

JAX's own would push a float32 cotangent through both products and compute the sums again. These keep the
products in the operands' type, and take what the forward pass saved.
"""

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation, Op
from jax_ops.ops.add_norm import ADD_NORM_BACKWARD
from jax_ops.ops.linear.reference import ACTIVATIONS, matmul_precision
from jax_ops.ops.norm import column_sums_workspace


def _product_gradients(input: jax.Array, weight: jax.Array, d_sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    precision = matmul_precision()
    return (
        jnp.einsum("...n,nk->...k", d_sums, weight, precision=precision),
        jnp.einsum("...n,...k->nk", d_sums, input, precision=precision),
    )


def _column_sums(x: jax.Array) -> jax.Array:
    return x.sum(range(x.ndim - 1), jnp.float32)


def _activation_gradients(
    sums: jax.Array, cotangent: jax.Array, activation: str = "gelu"
) -> tuple[jax.Array, jax.Array]:
    _, pull_back = jax.vjp(ACTIVATIONS[activation], sums.astype(jnp.float32))
    (d_sums,) = pull_back(cotangent.astype(jnp.float32))
    return d_sums.astype(sums.dtype), _column_sums(d_sums)


_GELU_BACKWARD = Op(
    "gelu_backward",
    "sums: Float[... n], cotangent: Float[... n] -> Float[... n], F32[n]",
    _activation_gradients,
    independent=["..."],
    workspace=column_sums_workspace,
    unsupported=lambda problem, platform: "the width is no multiple of 8" if problem["n"] % 8 else None,
    prefer_reference=lambda problem, platform: platform == "cpu",
)


def linear_backward(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *rest: jax.Array,
    activation: str,
    parts: int,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    """`rest` is the cotangent, after the sums before the activation if there is one."""
    cotangent = rest[-1]
    if activation == "none":
        d_sums, d_bias = cotangent, _column_sums(cotangent)
    elif activation == "gelu":
        has_kernel = len(weight) % 8 == 0
        d_sums, d_bias = _GELU_BACKWARD(rest[0], cotangent, implementation=implementation if has_kernel else None)
    else:
        d_sums, d_bias = _activation_gradients(rest[0], cotangent, activation)
    return *_product_gradients(input, weight, d_sums), d_bias


def linear_residual_backward(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    out: jax.Array,
    cotangent: jax.Array,
    *,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    return *_product_gradients(input, weight, cotangent), _column_sums(cotangent), cotangent


def linear_add_norm_backward(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    projected: jax.Array,
    cotangent: jax.Array,
    *,
    epsilon: float,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    """`projected` is the saved `input @ weight.T + bias`."""
    d_sums, (d_ln_weight, d_ln_bias, d_bias) = ADD_NORM_BACKWARD(
        projected, residual, ln_weight, cotangent, epsilon=epsilon, implementation=implementation
    )
    return *_product_gradients(input, weight, d_sums), d_bias, d_sums, d_ln_weight, d_ln_bias
