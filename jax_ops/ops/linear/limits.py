"""Which products the CUDA GEMM takes, forward and backward."""

import math

import jax.numpy as jnp

from jax_ops._core import Problem
from jax_ops._core.gpus import HOPPER

_WIDEST_NORM = 8 * 192  # a cluster of the largest tiles
_FEWEST_NORM_ROWS = 192
_WIDEST_LONE_ROW = 4096  # kWidestLoneRow in ffi/gemm/step_linear.h


def hopper_unsupported(problem: Problem, what: str) -> str | None:
    if not problem.gpu or problem.gpu.capability != HOPPER or problem["Float"] == jnp.float32:
        return f"{what} is for float16 and bfloat16 on Hopper"
    return None


def gemm_unsupported(problem: Problem, platform: str, multiple: int = 8) -> str | None:
    """TMA moves rows of whole 16 bytes, which is a `multiple` of elements."""
    if platform != "cuda":
        return None
    n, k, parts = problem["n"], problem["k"], problem.scope.get("parts", 1)
    if obstacle := hopper_unsupported(problem, "the CUDA GEMM"):
        return obstacle
    if n % (parts * multiple) or k % multiple or not k:
        return f"the CUDA GEMM needs n to be a multiple of {parts * multiple} and k of {multiple}, got {n} and {k}"
    return None


def norm_unsupported(problem: Problem, platform: str, multiple: int = 8) -> str | None:
    if platform == "cuda" and problem["n"] > _WIDEST_NORM:
        return f"the CUDA GEMM normalises rows of up to {_WIDEST_NORM}, got {problem['n']}"
    return gemm_unsupported(problem, platform, multiple)


def separate_norm_is_faster(problem: Problem, platform: str) -> bool:
    """One cluster computes a whole row for its norm, so a few rows would leave most of the GPU idle."""
    return platform == "cuda" and math.prod(problem["..."]) < _FEWEST_NORM_ROWS


def is_lone_row(problem: Problem) -> bool:
    """Whether Hopper's kernel for few rows can normalise its input."""
    return math.prod(problem["..."]) == 1 and problem["k"] <= _WIDEST_LONE_ROW
