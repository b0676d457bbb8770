"""Linear layers with a fused epilogue: our own GEMM where it wins, and XLA's dot elsewhere."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation, Op, twin
from jax_ops.ops.norm import bert_add_norm

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: jax.nn.gelu(x, approximate=True),
}


def matmul_precision() -> jax.lax.Precision | None:
    """Full float32, unless the user has chosen otherwise with `jax.default_matmul_precision`."""
    return None if jax.config.jax_default_matmul_precision else jax.lax.Precision.HIGHEST  # type: ignore[attr-defined]


def _linear(input: jax.Array, weight: jax.Array, bias: Any, out: Any = None, *, activation: str = "none") -> jax.Array:
    sums = jnp.einsum("...k,nk->...n", input, weight, precision=matmul_precision(), preferred_element_type=jnp.float32)
    if bias is not None:
        sums += bias
    sums = ACTIVATIONS[activation](sums)
    return (sums if out is None else sums + out).astype(input.dtype)


_LINEAR = Op(
    "linear", "input: Float[... k], weight: Float[n k], bias: Float[n]? -> Float[... n]", _linear, independent=["..."]
)

_LINEAR_RESIDUAL = Op(
    "bert_linear_residual",
    "input: Float[... k], weight: Float[n k], bias: Float[n]?, out: Float[... n] -> Float[... n]",
    _linear,
    independent=["..."],
    aliases={"out": 0},
)


def linear(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    activation: str | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(input[..., k] @ weight[n, k].T + bias[n])`, for the models and the nested ops."""
    return _LINEAR(input, weight, bias, activation=activation or "none", implementation=implementation)


def linear_add_norm(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    epsilon: float,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Layer norm of `input @ weight.T + bias + residual`: the end of each half of a BERT layer."""
    projected = linear(input, weight, bias, implementation=implementation)
    return bert_add_norm(projected, residual, ln_weight, ln_bias, epsilon, implementation=implementation)


def bert_linear_residual(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    out: jax.Array,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`input[..., k] @ weight[n, k].T + bias[n] + out[..., n]`, in `out`'s buffer.

    In ixformer: `bert_linear_residual`.
    """
    return _LINEAR_RESIDUAL(input, weight, bias, out, implementation=implementation)


ref_bert_linear_residual = twin(bert_linear_residual)
