"""What each task computes on the device after the encoder: a few numbers a sequence, so that little is copied back."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from jax_ops.models import Bert
from jax_ops.ops.ragged.batch import Ragged
from jax_ops.ops.ragged.logits import bert_unpack_start_end_logits
from jax_ops.ops.ragged.pooling import nested_pool

_MAX_ANSWER_TOKENS = 15


class Head(Protocol):
    """Hashable, because it selects a compiled program."""

    def __call__(self, model: Bert, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        """float32 `[B, ...]`. `seconds[B]` tells where the second text of each sequence starts."""


@dataclasses.dataclass(frozen=True)
class Embedding:
    pooling: str
    normalize: bool

    def __call__(self, model: Bert, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        pooled = nested_pool(hidden, self.pooling)
        return pooled / jnp.maximum(jnp.linalg.norm(pooled, axis=1, keepdims=True), 1e-12) if self.normalize else pooled


@dataclasses.dataclass(frozen=True)
class Logits:
    def __call__(self, model: Bert, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        return model.classify(hidden)


@dataclasses.dataclass(frozen=True)
class BestSpan:
    """The first and last token of the likeliest span, counted from the context's start, and its score."""

    closing_tokens: int  # the special ones after the context

    def __call__(self, model: Bert, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        logits = bert_unpack_start_end_logits(model.token_logits(hidden).values, hidden.offsets, hidden.max_len)
        column = jnp.arange(hidden.max_len)
        in_context = (column >= seconds[:, None]) & (column < hidden.lengths[:, None] - self.closing_tokens)
        # The first token stands for "no answer here": it takes its share of the probability, but is never chosen.
        start, end = (
            jnp.where(in_context, jax.nn.softmax(side, where=in_context | (column == 0)), 0) for side in logits
        )
        end = jnp.pad(end, ((0, 0), (0, _MAX_ANSWER_TOKENS - 1)))
        ends = jnp.stack([end[:, extra : extra + hidden.max_len] for extra in range(_MAX_ANSWER_TOKENS)], axis=-1)
        scores = jnp.where(in_context[..., None], start[..., None] * ends, -1).reshape(len(start), -1)
        first, extra = jnp.divmod(scores.argmax(1), _MAX_ANSWER_TOKENS)
        return jnp.stack([first - seconds, first - seconds + extra, scores.max(1)], axis=1).astype(jnp.float32)
