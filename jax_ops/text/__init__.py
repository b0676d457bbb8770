"""Text in, results out."""

from jax_ops.text.loading import load
from jax_ops.text.results import Answer, Classification, Entity, Generation

__all__ = ["Answer", "Classification", "Entity", "Generation", "load"]
