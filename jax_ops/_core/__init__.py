"""The op factory. `Op` is the way in; docs/adding-an-op.md shows it at work."""

from jax_ops._core.call import Implementation
from jax_ops._core.chain import chain
from jax_ops._core.op import Chainable, Op, twin
from jax_ops._core.signature import Problem
from jax_ops._core.values import Fault

__all__ = ["Chainable", "Fault", "Implementation", "Op", "Problem", "chain", "twin"]
