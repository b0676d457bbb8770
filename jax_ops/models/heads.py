"""What may stand on top of the layers of any family."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops.models.fusion import Fusion
from jax_ops.models.parts import Initializer, Linear, Norm, dropout, split_key
from jax_ops.models.spec import Config, HeadSpec
from jax_ops.ops.ragged.batch import Ragged, take_rows
from jax_ops.ops.ragged.pooling import nested_pool

HeadName = Literal["tokens", "answers", "masked"]
Labels = Sequence[str] | int


class Heads(NamedTuple):
    """Which of them one model has."""

    pooler: bool = False
    labels: tuple[str, ...] = ()
    labels_tokens: bool = False  # the labels are for each token, and not for the sequence
    spans: bool = False
    logits: bool = False  # of the next token, or of a masked one

    @classmethod
    def requested(cls, spec: HeadSpec, labels: Labels | None, head: HeadName | None) -> "Heads | None":
        """What the arguments `labels` and `head` ask for, if anything."""
        if head not in (None, *get_args(HeadName)):
            raise ValueError(f"head must be None or one of {', '.join(map(repr, get_args(HeadName)))}, got {head!r}")
        if head in ("answers", "masked"):
            if labels is not None:
                raise ValueError(f"head={head!r} takes no labels")
            return cls(spans=head == "answers", logits=head == "masked")
        if labels is None:
            if head == "tokens":
                raise ValueError("head='tokens' needs labels: their names, or their number")
            return None
        tags = head == "tokens"
        return cls(pooler=spec.pooling == "pooler" and not tags, labels=label_names(labels), labels_tokens=tags)

    def have_transform(self, spec: HeadSpec) -> bool:
        if self.labels or self.spans:
            return spec.always_transforms
        return self.logits and spec.transform_activation is not None


def label_names(labels: Labels) -> tuple[str, ...]:
    names = tuple(f"LABEL_{i}" for i in range(labels)) if isinstance(labels, int) else tuple(map(str, labels))
    if isinstance(labels, str) or not names or len(set(names)) < len(names):
        raise ValueError(f"labels must be a list of distinct names or their number, got {labels!r}")
    return names


class Transform(nnx.Module):
    """A linear layer, an activation and a norm, which lead back to the width of the embeddings."""

    def __init__(self, config: Config, new: Initializer) -> None:
        self.activation = config.heads.transform_activation
        self.linear = Linear(config.hidden_size, config.table_width, new, bias=config.heads.transform_bias)
        self.norm = Norm(config.table_width, config.block.norm, new)

    def __call__(self, x: jax.Array) -> jax.Array:
        fuse = Fusion()
        return fuse.norm(self.norm, fuse.linear(self.linear, x, self.activation))


class Classifier(nnx.Module):
    """float32 logits from one vector for each sequence."""

    def __init__(self, config: Config, num_labels: int, new: Initializer) -> None:
        self.spec, size = config.heads, config.hidden_size
        self.hidden = Linear(size, size, new) if self.spec.classifier_activation else None
        self.out = Linear(size, num_labels, new, bias=self.spec.classifier_bias)

    def __call__(self, x: jax.Array, *, dropout_key: jax.Array | None = None) -> jax.Array:
        rate, activation = self.spec.classifier_dropout, self.spec.classifier_activation
        first_key, second_key = split_key(dropout_key, 2)
        if self.spec.drops_pooled:
            x = dropout(x, rate, first_key)
        if self.hidden is not None:
            x = jnp.tanh(self.hidden(x)) if activation == "tanh" else Fusion().linear(self.hidden, x, activation)
        return self.out(dropout(x, rate, second_key).astype(jnp.float32))


def pool_tokens(hidden: Ragged | jax.Array, mode: str) -> jax.Array:
    """`[B, E]`: the first token ("cls"), the "last" or the "mean". A padded batch has zeros just in its padding."""
    if isinstance(hidden, Ragged):
        if mode == "mean":
            return nested_pool(hidden, mode).astype(hidden.values.dtype)
        rows = hidden.offsets[:-1] if mode == "cls" else hidden.offsets[1:] - 1
        return take_rows(hidden.values, rows, hidden.lengths > 0)
    if mode == "cls":
        return hidden[:, 0]
    real = jnp.any(hidden != 0, axis=-1, keepdims=True)
    if mode == "last":
        columns = jnp.arange(hidden.shape[1])[:, None]
        real &= columns == jnp.where(real, columns, 0).max(axis=1, keepdims=True)
    total = jnp.where(real, hidden, 0).sum(axis=1, dtype=jnp.float32)
    return (total / jnp.maximum(real.sum(axis=1), 1)).astype(hidden.dtype)
