"""Where XLA's code for a reference measures faster than our kernel, on an H100."""

import math

from jax_ops._core import Problem


def on_gpu(problem: Problem, platform: str) -> bool:
    """For a reference that XLA turns into one fusion at full speed, which it can also merge with its neighbours."""
    return platform == "cuda"


def few_bytes_appended(problem: Problem, platform: str) -> bool:
    new = problem.operands[1]
    return platform == "cuda" and math.prod(new.shape) * new.dtype.itemsize < 1 << 20


def plain_transpose(problem: Problem, platform: str) -> bool:
    """Without `skip`, XLA often folds the transpose into a layout, and moves nothing."""
    return platform == "cuda" and len(problem.operands) == 1


def few_strips(problem: Problem, platform: str) -> bool:
    """The kernel gives a block to each 256 bytes of the result's columns, and needs about a thousand blocks."""
    return platform == "cuda" and problem["B"] * problem["E"] * problem["Float"].itemsize < 256 * 1024


def long_scan(problem: Problem, platform: str) -> bool:
    """The kernel is a single block."""
    return platform == "cuda" and problem["B"] > 4096
