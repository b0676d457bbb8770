"""Where XLA's code for a reference measures faster than our kernel, on an H100."""

from jax_ops._core import Problem


def on_gpu(problem: Problem, platform: str) -> bool:
    """For a reference that XLA turns into one fusion at full speed, which it can also merge with its neighbours."""
    return platform == "cuda"
