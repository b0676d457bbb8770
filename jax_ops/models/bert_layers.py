"""The parts of an encoder. Each computes in the type of its input, whatever type its weights have."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core import Implementation
from jax_ops.models.bert_config import BertConfig
from jax_ops.ops.add_norm import bert_add_norm
from jax_ops.ops.attention import varlen_attention_qkv
from jax_ops.ops.attention.variant import dropout_keeps
from jax_ops.ops.embedding import bert_embedding
from jax_ops.ops.linear.forward import linear, linear_add_norm
from jax_ops.ops.ragged.batch import Ragged


@dataclasses.dataclass(frozen=True)
class Initializer:
    """Makes new weights. Without `rngs` they are only shapes, for a checkpoint to fill."""

    rngs: nnx.Rngs | None
    dtype: Any
    deviation: float

    def normal(self, *shape: int) -> nnx.Param:
        if self.rngs is None:
            return self.full(0, *shape)
        return nnx.Param(self.deviation * jax.random.normal(self.rngs.params(), shape, self.dtype))

    def full(self, value: float, *shape: int) -> nnx.Param:
        abstract = self.rngs is None
        return nnx.Param(jax.ShapeDtypeStruct(shape, self.dtype) if abstract else jnp.full(shape, value, self.dtype))


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None or not rate:
        return x
    # Attention's hash, which takes a tenth of the operations that JAX's generator spends on an element.
    seed, (rows, columns) = jax.random.bits(key, (), jnp.uint32), jnp.indices(x.shape, sparse=True)
    return jnp.where(dropout_keeps(seed, rows, columns, rate), x / (1 - rate), 0)


def split_key(key: jax.Array | None, count: int) -> list[Any]:
    return [None] * count if key is None else list(jax.random.split(key, count))


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, new: Initializer) -> None:
        self.weight, self.bias = new.normal(outputs, inputs), new.full(0, outputs)

    def operands(self, dtype: Any) -> tuple[jax.Array, jax.Array]:
        return self.weight[...].astype(dtype), self.bias[...].astype(dtype)

    def __call__(self, x: jax.Array, activation: str | None = None, implementation: Implementation = None) -> jax.Array:
        return linear(x, *self.operands(x.dtype), activation=activation, implementation=implementation)


class Norm(nnx.Module):
    def __init__(self, size: int, new: Initializer) -> None:
        self.weight, self.bias = new.full(1, size), new.full(0, size)

    def operands(self) -> tuple[jax.Array, jax.Array]:
        return self.weight[...], self.bias[...]


class Embeddings(nnx.Module):
    def __init__(self, config: BertConfig, new: Initializer) -> None:
        self.epsilon, size = config.epsilon, config.hidden_size
        self.tokens = new.normal(config.vocab_size, size)
        self.positions = new.normal(config.num_positions, size)
        self.types = new.normal(config.num_token_types, size) if config.num_token_types else None
        self.norm = Norm(size, new)

    def __call__(
        self, ids: jax.Array, positions: jax.Array, types: jax.Array, implementation: Implementation
    ) -> jax.Array:
        tokens = self.tokens[...]
        if self.types is None:
            type_table, types = jnp.zeros((1, tokens.shape[1]), tokens.dtype), jnp.zeros_like(ids)
        else:
            type_table = self.types[...]
        weights = (tokens, self.positions[...], type_table, *self.norm.operands())
        return bert_embedding(*weights, ids, positions, types, self.epsilon, implementation=implementation)


class Layer(nnx.Module):
    def __init__(self, config: BertConfig, new: Initializer) -> None:
        self.config, size = config, config.hidden_size
        self.qkv = Dense(size, 3 * size, new)
        self.attention_out, self.attention_norm = Dense(size, size, new), Norm(size, new)
        self.up = Dense(size, config.intermediate_size, new)
        self.down, self.down_norm = Dense(config.intermediate_size, size, new), Norm(size, new)

    def __call__(self, hidden: Ragged, implementation: Implementation) -> Ragged:
        config, x = self.config, hidden.values

        def add_norm(dense: Dense, norm: Norm, input: jax.Array, residual: jax.Array) -> jax.Array:
            operands = (input, *dense.operands(x.dtype), residual, *norm.operands())
            return linear_add_norm(*operands, config.epsilon, implementation=implementation)

        heads = (3 * config.num_heads, config.hidden_size // config.num_heads)
        qkv = self.qkv(x, None, implementation).reshape(len(x), *heads)
        attended = varlen_attention_qkv(qkv, hidden.offsets, max_seq_len=hidden.max_len, implementation=implementation)
        x = add_norm(self.attention_out, self.attention_norm, attended.reshape(x.shape), x)
        x = add_norm(self.down, self.down_norm, self.up(x, config.activation, implementation), x)
        return Ragged(x, hidden.offsets, hidden.max_len)

    def with_dropout(self, hidden: Ragged, key: jax.Array, implementation: Implementation) -> Ragged:
        """Op by op, because dropout stands between each projection and its norm."""
        config, x = self.config, hidden.values
        attention_key, out_key, down_key = split_key(key, 3)
        if config.family == "distilbert":  # which drops nothing after the attention's projection
            out_key = None

        def add_norm(dense: Dense, norm: Norm, input: jax.Array, residual: jax.Array, key: Any) -> jax.Array:
            projected = dropout(dense(input, None, implementation), config.hidden_dropout, key)
            return bert_add_norm(projected, residual, *norm.operands(), config.epsilon, implementation=implementation)

        heads = (3 * config.num_heads, config.hidden_size // config.num_heads)
        attended = varlen_attention_qkv(
            self.qkv(x, None, implementation).reshape(len(x), *heads),
            hidden.offsets,
            max_seq_len=hidden.max_len,
            dropout_rate=config.attention_dropout,
            dropout_key=attention_key,
            implementation=implementation,
        )
        x = add_norm(self.attention_out, self.attention_norm, attended.reshape(x.shape), x, out_key)
        x = add_norm(self.down, self.down_norm, self.up(x, config.activation, implementation), x, down_key)
        return Ragged(x, hidden.offsets, hidden.max_len)


class Classifier(nnx.Module):
    """Logits from the first token. BERT's has no hidden layer of its own, because it uses the pooler."""

    def __init__(self, config: BertConfig, num_labels: int, new: Initializer) -> None:
        size = config.hidden_size
        self.hidden = None if config.family == "bert" else Dense(size, size, new)
        self.out = Dense(size, num_labels, new)
