"""Linear layers for the few rows of a decoding step or a query, with a norm before and an epilogue after."""

import math

import jax
import numpy as np

from jax_ops._core import Chainable, Implementation, Op, Problem
from jax_ops._core.gpus import HOPPER
from jax_ops.ops.linear.forward import bert_linear_residual, linear_for
from jax_ops.ops.linear.limits import is_lone_row
from jax_ops.ops.linear.reference import ACTIVATIONS, sums_per_output, unrounded_sums
from jax_ops.ops.norm import NormKind, norm_of_kind, normalize

_TILE_ROWS = 16  # the kernel for sm_80 reads the weight again, from L2, for each tile of rows
MOST_STEP_ROWS = 64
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
) -> jax.Array:
    x = input if norm is None else normalize(input, norm_weight, norm_bias, epsilon, norm)
    sums = ACTIVATIONS[activation](unrounded_sums(x, weight, bias))
    return (sums if residual is None else sums + residual).astype(input.dtype)


def _project_in_steps(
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
) -> jax.Array:
    """With the general norms and linear layers."""
    if residual is not None:
        return bert_linear_residual(input, weight, bias, residual)
    if norm is not None:
        input = norm_of_kind(norm, input, norm_weight, norm_bias, epsilon)
        return step_linear(input, weight, bias, activation=activation)
    return linear_for("step_linear", input, weight, bias, activation=activation)


def _check(problem: Problem) -> None:
    given = {slot.name for slot in problem.operands}
    if problem["norm"] not in (("layer", "rms") if "norm_weight" in given else (None,)):
        raise ValueError(f'step_linear: norm must be "layer" or "rms" with a norm_weight only, got {problem["norm"]!r}')
    if "norm_bias" in given and problem["norm"] != "layer":
        raise ValueError("step_linear: a norm_bias goes with a layer norm only")
    if "residual" in given and ("norm_weight" in given or problem["activation"] != "none"):
        raise ValueError("step_linear: a residual goes with neither a norm nor an activation")


def _unsupported(problem: Problem, platform: str) -> str | None:
    fits = problem["Float"].itemsize == 2 and problem["k"] > 0 and problem["k"] % 8 == 0
    if platform == "cuda" and not fits:
        return "the CUDA kernel takes 16-bit floats, in rows of a multiple of 8"
    return None


def _steps_are_faster(problem: Problem, platform: str) -> bool:
    rows = math.prod(problem["..."])
    if platform != "cuda":  # where launches cost nothing
        return rows > _TILE_ROWS
    if problem.gpu and problem.gpu.capability == HOPPER:
        if problem["norm"] is not None:
            return not is_lone_row(problem)
        return rows > MOST_STEP_ROWS  # `linear` chooses between this kernel and the GEMM
    rereads = (rows - 1) // _TILE_ROWS
    if rereads > 1 and problem["norm"] is None and problem["w"] > problem["k"]:  # XLA's dot has tiles enough for those
        return True
    return rows > MOST_STEP_ROWS or rereads * problem["w"] * problem["k"] > _MOST_REREAD_ELEMENTS


_STEP_LINEAR = Op(
    "step_linear",
    "input: Float[... k], weight: Float[w k], bias: Float[w]?, norm_weight: Float[k]?, norm_bias: Float[k]?,"
    " residual: Float[... n]? -> Float[... n]",
    _project,
    independent=["..."],
    check=_check,
    unfused=_project_in_steps,
    unsupported=_unsupported,
    prefer_reference=_steps_are_faster,
    chainable=Chainable(awaited=["input", "residual"], overwrites="residual"),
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
    """`activation(norm(input) @ weight.T + bias)` or `input @ weight.T + bias + residual`.

    A few rows take one kernel, and more take the general norms and linear layers.

    Args:
        input: `[..., k]`. All other arrays have its type.
        weight: `[n, k]`, or `[2n, k]` with a gated activation: the gates' rows, and then the values'.
        bias: One for each row of `weight`.
        norm: The kind of norm, given with `norm_weight[k]`. A layer norm may also have a `norm_bias[k]`.
        activation: `"none"`, or one of `linear`'s.
        residual: `[..., n]`. It goes with neither a norm nor an activation.

    Returns:
        `[..., n]`.
    """
    return _STEP_LINEAR(
        *(input, weight, bias, norm_weight, norm_bias, residual),
        n=np.shape(weight)[0] // sums_per_output(activation),
        norm=norm,
        epsilon=float(epsilon),
        activation=activation,
        implementation=implementation,
    )
