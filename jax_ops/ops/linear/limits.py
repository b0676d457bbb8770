"""Which products the CUDA GEMM takes, forward and backward."""

import jax.numpy as jnp

from jax_ops._core import Problem
from jax_ops._core.gpus import HOPPER


def gemm_unsupported(problem: Problem, platform: str) -> str | None:
    if platform != "cuda":
        return None
    if not problem.gpu or problem.gpu.capability != HOPPER or problem["Float"] == jnp.float32:
        return "the CUDA GEMM is for float16 and bfloat16 on Hopper"
    n, k = problem["n"], problem["k"]
    if n % 32 or k % 8 or not k:
        return f"the CUDA GEMM needs n to be a multiple of 32 and k of 8, got n = {n} and k = {k}"
    return None


def dot_is_faster(problem: Problem, platform: str) -> bool:
    """The CUDA GEMM reads the weights again for each band of rows, so they must fit the L2 cache."""
    return platform == "cuda" and problem["n"] * problem["k"] > 8 << 20
