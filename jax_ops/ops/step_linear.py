"""A decoder's linear layers, each with the norm before it and the activation or residual after it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Implementation, Op, Problem
from jax_ops.ops.linear import bert_linear_residual, linear
from jax_ops.ops.linear_reference import ACTIVATIONS, matmul_precision
from jax_ops.ops.norm import layer_norm

_TILE_ROWS = 16  # the CUDA kernel reads the weight again, from L2, for each tile of rows
_MOST_ROWS = 64
_MOST_REREAD_ELEMENTS = 1 << 23


def normalize(x: jax.Array, weight: jax.Array, bias: jax.Array | None, epsilon: float) -> jax.Array:
    """Layer norm, or RMS norm where there is no bias."""
    wide = x.astype(jnp.float32)
    if bias is not None:
        return layer_norm(wide, weight, bias, epsilon).astype(x.dtype)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon) * weight).astype(x.dtype)


def swiglu(x: jax.Array) -> jax.Array:
    gate, value = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return (jax.nn.silu(gate) * value).astype(x.dtype)


def _project(
    input: jax.Array, weight: jax.Array, bias: Any, gain: Any, shift: Any, residual: Any, **attrs: Any
) -> jax.Array:
    x = input if gain is None else normalize(input, gain, shift, attrs["epsilon"])
    sums = jnp.einsum("...k,nk->...n", x, weight, precision=matmul_precision(), preferred_element_type=jnp.float32)
    sums = (ACTIVATIONS | {"swiglu": swiglu})[attrs["activation"]](sums if bias is None else sums + bias)
    return (sums if residual is None else sums + residual).astype(input.dtype)


def _project_in_steps(
    input: jax.Array, weight: jax.Array, bias: Any, gain: Any, shift: Any, residual: Any, **attrs: Any
) -> jax.Array:
    x, activation = input if gain is None else normalize(input, gain, shift, attrs["epsilon"]), attrs["activation"]
    if residual is not None:
        return bert_linear_residual(x, weight, bias, residual)
    return swiglu(linear(x, weight, bias)) if activation == "swiglu" else linear(x, weight, bias, activation=activation)


def _check(problem: Problem) -> None:
    given = {slot.name for slot in problem.operands}
    if "residual" in given and ("norm_weight" in given or problem["activation"] != "none"):
        raise ValueError("step_linear: a residual goes with neither a norm nor an activation")


def step_linear_obstacle(platform: str, dtype: np.dtype, inner: int) -> str | None:
    fits = platform != "cuda" or (dtype.itemsize == 2 and inner > 0 and inner % 8 == 0)
    return None if fits else "the CUDA kernel takes 16-bit floats, in rows of a multiple of 8"


def general_linear_is_faster(rows: int, height: int, inner: int) -> bool:
    """On a GPU, for a weight `[height, inner]`."""
    return rows > _MOST_ROWS or (rows - 1) // _TILE_ROWS * height * inner > _MOST_REREAD_ELEMENTS


def _steps_are_faster(problem: Problem, platform: str) -> bool:
    rows = math.prod(problem["..."])
    if platform != "cuda":  # where launches cost nothing, and the gate has no vector code
        return rows > _TILE_ROWS or problem["activation"] == "swiglu"
    return general_linear_is_faster(rows, problem["w"], problem["k"])


_STEP_LINEAR = Op(
    "step_linear",
    "input: Float[... k], weight: Float[w k], bias: Float[w]?, norm_weight: Float[k]?, norm_bias: Float[k]?,"
    " residual: Float[... n]? -> Float[... n]",
    _project,
    independent=["..."],
    check=_check,
    unfused=_project_in_steps,
    unsupported=lambda problem, platform: step_linear_obstacle(platform, problem["Float"], problem["k"]),
    prefer_reference=_steps_are_faster,
)


def step_linear(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    norm_weight: jax.Array | None = None,
    norm_bias: jax.Array | None = None,
    epsilon: float = 1e-5,
    activation: str = "none",
    residual: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(normalize(input) @ weight.T + bias)` or `input @ weight.T + bias + residual`, for a few rows.

    With "swiglu", the first half of the weight's rows gates the second.
    """
    return _STEP_LINEAR(
        *(input, weight, bias, norm_weight, norm_bias, residual),
        n=np.shape(weight)[0] // (2 if activation == "swiglu" else 1),
        epsilon=float(epsilon),
        activation=activation,
        implementation=implementation,
    )
