"""What a task computes on the device after the layers, and the hidden states that it needs for that."""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops.models.decoder import Decoder
from jax_ops.models.encoder import Encoder
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged, take_rows
from jax_ops.text.steps import Step


class Encoded(NamedTuple):
    """What a head is given for one buffer."""

    model: Transformer
    steps: tuple[Step, ...]
    hidden: Ragged  # with `Head.lone_tokens`, only those
    seconds: jax.Array  # [B]: where the second part of each sequence starts


class Head(abc.ABC):
    """What a task computes after the layers: a few numbers a sequence or token, so that little is copied back.

    It is hashable, because it selects a compiled program.
    """

    reads_pairs: ClassVar[bool] = True  # a second part is a second text, with that token type
    per_token: ClassVar[bool] = False

    def lone_tokens(self, model: Transformer, ids: Ragged) -> jax.Array | int | None:
        """Its place in each sequence, if the head reads only one token."""
        return None

    @abc.abstractmethod
    def __call__(self, encoded: Encoded) -> jax.Array:
        """float32 `[B, ...]`, or `[T, ...]` for a head `per_token`."""


def hidden_for(head: Head, model: Transformer, ids: Ragged, types: jax.Array | None, prunes: bool) -> Ragged:
    """With `prunes`, the last layer leaves out what the head does not read."""

    def whole() -> Ragged:
        if isinstance(model, Decoder) and type(model).__call__ is Decoder.__call__:
            return model._features(ids)
        hidden: Ragged = model(ids) if types is None else model(ids, token_type_ids=types)
        return hidden

    if (places := head.lone_tokens(model, ids)) is None:
        return whole()
    rows, is_real = ids.offsets[:-1] + places, ids.lengths > 0
    if prunes and type(model).__call__ in (Encoder.__call__, Decoder.__call__):  # and not a subclass's own
        values = model._last_hidden_of(ids, jnp.zeros_like(ids.values) if types is None else types, rows)
        values = jnp.where(is_real[:, None], values, 0)
    else:
        values = take_rows(whole().values, rows, is_real)
    return Ragged(values, jnp.arange(len(rows) + 1), 1)
