"""A `Ragged` that was pickled in format version 1 looks for its class here."""

from jax_ops.ops.ragged.batch import Ragged

__all__ = ["Ragged"]
