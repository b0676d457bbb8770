"""The reverse-mode rules of the linear layers.

JAX's own would push a float32 cotangent through both products and compute the sums again. These keep the
products in the operands' type, and take what the forward pass saved.
"""

import functools
import math

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation, Op, Problem
from jax_ops.ops.add_norm import add_norm_gradients
from jax_ops.ops.linear.limits import gemm_unsupported
from jax_ops.ops.linear.reference import ACTIVATIONS, matmul_precision
from jax_ops.ops.norm import column_sums_workspace


def _input_gradient(weight: jax.Array, d_sums: jax.Array) -> jax.Array:
    return jnp.einsum("...n,nk->...k", d_sums, weight, precision=matmul_precision())


def weight_gradient(input: jax.Array, d_sums: jax.Array) -> jax.Array:
    return jnp.einsum("...n,...k->nk", d_sums, input, precision=matmul_precision())


def product_gradients(input: jax.Array, weight: jax.Array, d_sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _input_gradient(weight, d_sums), weight_gradient(input, d_sums)


def column_sums(x: jax.Array) -> jax.Array:
    return x.sum(range(x.ndim - 1), jnp.float32)


def _activation_gradients(
    sums: jax.Array, cotangent: jax.Array, activation: str = "gelu"
) -> tuple[jax.Array, jax.Array]:
    _, pull_back = jax.vjp(ACTIVATIONS[activation], sums.astype(jnp.float32))
    (d_sums,) = pull_back(cotangent.astype(jnp.float32))
    return d_sums.astype(sums.dtype), column_sums(d_sums)


_GELU_BACKWARD = Op(
    "gelu_backward",
    "sums: Float[... n], cotangent: Float[... n] -> Float[... n], F32[n]",
    _activation_gradients,
    independent=["..."],
    workspace=column_sums_workspace,
    unsupported=lambda problem, platform: "the width is no multiple of 8" if problem["n"] % 8 else None,
    prefer_reference=lambda problem, platform: platform == "cpu",
)


def _gemm_unsupported(problem: Problem, platform: str) -> str | None:
    if not problem["n"] or not math.prod(problem["..."]):
        return "there is nothing to sum"
    return gemm_unsupported(problem, platform)


def _dot_is_faster(problem: Problem, platform: str) -> bool:
    """Backward there are only large tiles, which a few rows cannot spread. They are tuned for weights that fit L2."""
    outgrows_cache = platform == "cuda" and problem["n"] * problem["k"] > 8 << 20
    return math.prod(problem["..."]) * problem["k"] < 1 << 21 or outgrows_cache


def _sums_by_slab(problem: Problem, platform: str) -> int:
    return math.ceil(math.prod(problem["..."]) / 64) * problem["k"] * 4


_OPERANDS = "cotangent: Float[... n], weight: Float[n k]"
_gemm = functools.partial(Op, independent=["..."], unsupported=_gemm_unsupported, prefer_reference=_dot_is_faster)
_BACKWARD_ADD = _gemm(
    "linear_backward_add",
    f"{_OPERANDS}, addend: Float[... k] -> Float[... k]",
    lambda cotangent, weight, addend: _input_gradient(weight, cotangent) + addend,
)
_BACKWARD_GELU = _gemm(
    "linear_backward_gelu",
    f"{_OPERANDS}, sums: Float[... k] -> Float[... k], F32[k]",
    lambda cotangent, weight, sums: _activation_gradients(sums, _input_gradient(weight, cotangent)),
    unfused=lambda cotangent, weight, sums: _GELU_BACKWARD(sums, _input_gradient(weight, cotangent)),
    workspace=_sums_by_slab,
)


def linear_backward_add(
    cotangent: jax.Array, weight: jax.Array, addend: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`cotangent @ weight + addend`."""
    return _BACKWARD_ADD(cotangent, weight, addend, implementation=implementation)


def activation_gradients_through(
    cotangent: jax.Array, weight: jax.Array, sums: jax.Array, activation: str, *, implementation: Implementation = None
) -> tuple[jax.Array, jax.Array]:
    """The gradients of `sums`, and of a bias within them, from the cotangent of `activation(sums) @ weight.T`."""
    if activation == "gelu":
        return _BACKWARD_GELU(cotangent, weight, sums, implementation=implementation)
    return _activation_gradients(sums, _input_gradient(weight, cotangent), activation)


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
        d_sums, d_bias = cotangent, column_sums(cotangent)
    elif activation == "gelu":
        has_kernel = len(weight) % 8 == 0
        d_sums, d_bias = _GELU_BACKWARD(rest[0], cotangent, implementation=implementation if has_kernel else None)
    else:
        d_sums, d_bias = _activation_gradients(rest[0], cotangent, activation)
    return *product_gradients(input, weight, d_sums), d_bias


def linear_residual_backward(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    out: jax.Array,
    cotangent: jax.Array,
    *,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    return *product_gradients(input, weight, cotangent), column_sums(cotangent), cotangent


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
    d = add_norm_gradients(
        projected, residual, ln_weight, None, cotangent, epsilon=epsilon, implementation=implementation
    )
    return *product_gradients(input, weight, d.input), d.input_bias, d.residual, d.ln_weight, d.ln_bias
