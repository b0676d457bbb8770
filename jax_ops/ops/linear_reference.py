"""What the linear layers and their derivatives share, in plain jnp."""

from collections.abc import Callable

import jax

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: jax.nn.gelu(x, approximate=True),
}


def matmul_precision() -> jax.lax.Precision | None:
    """Full float32, unless the user has chosen otherwise with `jax.default_matmul_precision`."""
    return None if jax.config.jax_default_matmul_precision else jax.lax.Precision.HIGHEST  # type: ignore[attr-defined]
