"""What the linear layers and their derivatives share, in plain jnp."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

# {a gated activation: the function that its gates pass through}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def _gate(function: str, sums: jax.Array) -> jax.Array:
    gates, values = jnp.split(sums, 2, axis=-1)
    return ACTIVATIONS[function](gates) * values


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: jax.nn.gelu(x, approximate=True),
    "silu": jax.nn.silu,
    **{name: functools.partial(_gate, function) for name, function in GATED.items()},
}


def sums_per_output(activation: str) -> int:
    return 2 if activation in GATED else 1


def matmul_precision() -> jax.lax.Precision | None:
    """Full float32, unless the user has chosen otherwise with `jax.default_matmul_precision`."""
    return None if jax.config.jax_default_matmul_precision else jax.lax.Precision.HIGHEST  # type: ignore[attr-defined]


def unrounded_sums(input: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`input @ weight.T + bias` in float32."""
    sums = jnp.einsum("...k,nk->...n", input, weight, precision=matmul_precision(), preferred_element_type=jnp.float32)
    return sums if bias is None else sums + bias
