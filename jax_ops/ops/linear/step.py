"""A decoder's linear layers, each with the norm before it and the activation or residual after it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Implementation, Op, Problem
from jax_ops.ops.linear.forward import bert_linear_residual, linear_for
from jax_ops.ops.linear.reference import ACTIVATIONS, matmul_precision, sums_per_output
from jax_ops.ops.norm import NormKind, normalize

_TILE_ROWS = 16  # the CUDA kernel reads the weight again, from L2, for each tile of rows
_MOST_ROWS = 64
_MOST_REREAD_ELEMENTS = 1 << 23


def _project(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    norm_weight: jax.Array,
    norm_bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    n: int,
    norm: NormKind | None,
    epsilon: float,
    activation: str,
    in_steps: bool = False,
) -> jax.Array:
    """In plain jnp, or `in_steps` with the general linear layers."""
    x = input if norm is None else normalize(input, norm_weight, norm_bias, epsilon, norm)
    if in_steps and residual is not None:
        return bert_linear_residual(x, weight, bias, residual)
    if in_steps:
        return linear_for("step_linear", x, weight, bias, activation=activation)
    sums = jnp.einsum("...k,nk->...n", x, weight, precision=matmul_precision(), preferred_element_type=jnp.float32)
    sums = ACTIVATIONS[activation](sums if bias is None else sums + bias)
    return (sums if residual is None else sums + residual).astype(input.dtype)


def _check(problem: Problem) -> None:
    given = {slot.name for slot in problem.operands}
    if problem["norm"] not in (("layer", "rms") if "norm_weight" in given else (None,)):
        raise ValueError(f'step_linear: norm must be "layer" or "rms" with a norm_weight only, got {problem["norm"]!r}')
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
    if platform != "cuda":  # where launches cost nothing
        return rows > _TILE_ROWS
    return general_linear_is_faster(rows, problem["w"], problem["k"])


_STEP_LINEAR = Op(
    "step_linear",
    "input: Float[... k], weight: Float[w k], bias: Float[w]?, norm_weight: Float[k]?, norm_bias: Float[k]?,"
    " residual: Float[... n]? -> Float[... n]",
    _project,
    independent=["..."],
    check=_check,
    unfused=functools.partial(_project, in_steps=True),
    unsupported=lambda problem, platform: step_linear_obstacle(platform, problem["Float"], problem["k"]),
    prefer_reference=_steps_are_faster,
)


def step_linear(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    norm: NormKind | None = None,
    norm_weight: jax.Array | None = None,
    norm_bias: jax.Array | None = None,
    epsilon: float = 1e-5,
    activation: str = "none",
    residual: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(norm(input) @ weight.T + bias)` or `input @ weight.T + bias + residual`, for a few rows.

    With a gated activation, the first half of the weight's rows gates the second.
    """
    return _STEP_LINEAR(
        *(input, weight, bias, norm_weight, norm_bias, residual),
        n=np.shape(weight)[0] // sums_per_output(activation),
        norm=norm,
        epsilon=float(epsilon),
        activation=activation,
        implementation=implementation,
    )
