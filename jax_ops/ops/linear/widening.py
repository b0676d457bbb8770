"""A linear layer whose weights are stored in float8, and widened to the input's type on their way to the product."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Chainable, Implementation, Op, Problem
from jax_ops._core.slow_path import warn_on_gpu
from jax_ops.ops.float8 import MULTIPLE, NO_GAIN, gain, scaled_sums
from jax_ops.ops.linear.limits import hopper_unsupported, is_lone_row
from jax_ops.ops.linear.reference import ACTIVATIONS, sums_per_output
from jax_ops.ops.norm import NormKind, norm_of_kind, normalize

OptionalNorm = NormKind | Literal["none"]


def norm_weight(input: jax.Array) -> jax.Array:
    """Of the norm before a float8 weight, as in `float8_norm`."""
    return jnp.full(input.shape[-1], gain(input.shape[-1]), jnp.float32)


def _project(
    input: jax.Array,
    weight: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    out_scale: jax.Array | None,
    residual: jax.Array | None,
    *,
    n: int,
    norm: OptionalNorm,
    epsilon: float,
    activation: str,
) -> jax.Array:
    x = input if norm == "none" else normalize(input, norm_weight(input), None, epsilon, norm)
    sums = ACTIVATIONS[activation](scaled_sums(x, weight, scale, bias))
    sums = sums if out_scale is None else sums * out_scale
    return (sums if residual is None else sums + residual).astype(input.dtype)


def _norm_first(input: jax.Array, *operands: Any, norm: OptionalNorm, **attrs: Any) -> jax.Array:
    if norm == "none":
        return _project(warn_on_gpu(input, NO_GAIN), *operands, norm=norm, **attrs)
    normed = norm_of_kind(norm, input, norm_weight(input), None, attrs["epsilon"])
    return _WIDENING_LINEAR(normed, *operands, norm="none", **attrs)


def _unsupported(problem: Problem, platform: str) -> str | None:
    if not problem["k"] or problem["k"] % MULTIPLE or problem["n"] % 4:
        return f"the kernel needs k to be a multiple of {MULTIPLE} and n of 4, got {problem['k']} and {problem['n']}"
    if problem["norm"] != "none" and not is_lone_row(problem):
        return "the kernel takes a norm only for one row"
    return hopper_unsupported(problem, "the kernel")


_WIDENING_LINEAR = Op(
    "widening_linear",
    "input: Float[... k], weight: F8[w k], scale: F32[w], bias: Float[w], out_scale: F32[n]?, residual: Float[... n]?"
    " -> Float[... n]",
    _project,
    independent=["..."],
    unsupported=_unsupported,
    unfused=_norm_first,
    chainable=Chainable(awaited=["input", "residual"], overwrites="residual"),
)


def widening_linear(
    input: jax.Array,
    weight: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    *,
    norm: OptionalNorm = "none",
    epsilon: float = 1e-5,
    activation: str = "none",
    out_scale: jax.Array | None = None,
    residual: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(norm(input) @ weight.T * scale + bias) * out_scale + residual`.

    The shapes are those of `step_linear`. The norm has `norm_weight`.
    """
    return _WIDENING_LINEAR(
        *(input, weight, scale, bias, out_scale, residual),
        n=np.shape(weight)[0] // sums_per_output(activation),
        norm=norm,
        epsilon=float(epsilon),
        activation=activation,
        implementation=implementation,
    )
