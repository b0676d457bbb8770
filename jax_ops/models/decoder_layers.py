"""The parts of a decoder. Each computes in the type of its input, whatever type its weights have."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core import Implementation, chain
from jax_ops.models.bert_layers import Initializer
from jax_ops.models.decoder_config import DecoderConfig
from jax_ops.ops.attention.alibi import alibi_slopes
from jax_ops.ops.attention.decode import step_attention
from jax_ops.ops.linear.reference import sums_per_output
from jax_ops.ops.linear.step import step_linear
from jax_ops.ops.norm import normalize
from jax_ops.ops.ragged.batch import take_rows

Cache = tuple[jax.Array, jax.Array]  # one layer's keys and values
# From a layer's fused projection [T, H + 2G, D] and its cache, to the context [T, H, D] and the new cache.
Attend = Callable[[jax.Array, Any], tuple[jax.Array, Any]]


def rotation(config: DecoderConfig, positions: jax.Array) -> jax.Array | None:
    """RoPE's cosines and sines, `[T, 2, D / 2]`, for a model that has it."""
    if not config.rope_frequencies:
        return None
    angles = positions[:, None].astype(jnp.float32) * jnp.array(config.rope_frequencies, jnp.float32)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def slopes(config: DecoderConfig) -> jax.Array | None:
    return alibi_slopes(config.num_heads) if config.model_type == "bloom" else None


class Affine(nnx.Module):
    """The weight and the optional bias of a linear layer or a norm."""

    def __init__(self, weight: nnx.Param, has_bias: bool, new: Initializer) -> None:
        self.weight = weight
        self.bias = new.full(0, weight.get_value().shape[0]) if has_bias else None

    def operands(self, dtype: Any) -> tuple[jax.Array, jax.Array | None]:
        return self.weight[...].astype(dtype), None if self.bias is None else self.bias[...].astype(dtype)


class Norm(Affine):
    """A layer norm, or Llama's RMS norm."""

    def __init__(self, config: DecoderConfig, new: Initializer) -> None:
        super().__init__(new.full(1, config.hidden_size), config.model_type != "llama", new)
        self.kind, self.epsilon = config.norm, config.epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(x, *self.operands(x.dtype), self.epsilon, self.kind)


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, new: Initializer) -> None:
        size, wide, heads = config.hidden_size, config.intermediate_size, config.num_heads
        self.attention_norm, self.mlp_norm = Norm(config, new), Norm(config, new)
        self.qkv = Affine(
            new.normal((heads + 2 * config.num_kv_heads) * config.head_size, size), config.attention_bias, new
        )
        self.attention_out = Affine(new.normal(size, heads * config.head_size), config.attention_bias, new)
        self.up = Affine(new.normal(sums_per_output(config.activation) * wide, size), config.mlp_bias, new)
        self.down = Affine(new.normal(size, wide), config.mlp_bias, new)


class Network(nnx.Module):
    """A decoder's weights, and the stages that the ways to run it share."""

    def __init__(self, config: DecoderConfig, dtype: Any, new: Initializer) -> None:
        self.config, self.dtype, size = config, dtype, config.hidden_size
        self.tokens = new.normal(config.vocab_size, size)
        self.positions = new.normal(config.max_length, size) if config.model_type == "gpt2" else None
        self.embedding_norm = Norm(config, new) if config.model_type == "bloom" else None
        self.layers = nnx.List([Layer(config, new) for _ in range(config.num_layers)])
        self.final_norm = Norm(config, new)
        self.output = None if config.tied else new.normal(config.vocab_size, size)

    def _embed(self, ids: jax.Array, positions: jax.Array, soft_rows: jax.Array | None = None) -> jax.Array:
        """Ids from `vocab_size` on read `soft_rows`. Other ids outside the vocabulary give NaN."""
        x = take_rows(self.tokens[...], ids, True, jnp.nan)
        if soft_rows is not None:
            soft_ids = ids - self.config.vocab_size
            x = jnp.where(soft_ids[:, None] >= 0, take_rows(soft_rows, soft_ids, True), x)
        if self.positions is not None:
            x += jnp.take(self.positions[...], positions, axis=0, mode="clip")
        x = x.astype(self.dtype)
        return x if self.embedding_norm is None else self.embedding_norm(x)

    def _layers(
        self, x: jax.Array, attend: Attend, caches: list[Any], implementation: Implementation
    ) -> tuple[jax.Array, list[Any]]:
        config, new_caches = self.config, []
        project = functools.partial(step_linear, epsilon=config.epsilon, implementation=implementation)

        def after(norm: Norm) -> dict[str, Any]:
            weight, bias = norm.operands(self.dtype)
            return {"norm": config.norm, "norm_weight": weight, "norm_bias": bias}

        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = project(x, *layer.qkv.operands(self.dtype), **after(layer.attention_norm))
            context, cache = attend(qkv.reshape(len(x), qkv.shape[1] // config.head_size, config.head_size), cache)
            x = project(jax.lax.collapse(context, 1), *layer.attention_out.operands(self.dtype), residual=x)
            wide = project(x, *layer.up.operands(self.dtype), **after(layer.mlp_norm), activation=config.activation)
            x = project(wide, *layer.down.operands(self.dtype), residual=x)
            new_caches.append(cache)
        return x, new_caches

    def _step(
        self, tokens: jax.Array, lengths: jax.Array, caches: list[Cache], implementation: Implementation
    ) -> tuple[jax.Array, list[Cache]]:
        """The logits after one more token a row, which `lengths` counts, and the caches with it."""
        x, turn = self._embed(tokens, lengths - 1), rotation(self.config, lengths - 1)
        alibi = slopes(self.config)

        def attend(qkv: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
            context, keys, values = step_attention(
                qkv, *cache, lengths, alibi_slopes=alibi, rotation=turn, implementation=implementation
            )
            return context, (keys, values)

        x, caches = chain(self._layers)(x, attend, caches, implementation)
        return self._logits(x, implementation), caches

    def _logits(self, x: jax.Array, implementation: Implementation, *, normed: bool = False) -> jax.Array:
        matrix = (self.tokens if self.output is None else self.output)[...].astype(x.dtype)
        if normed:
            return step_linear(x, matrix, implementation=implementation)
        gain, shift = self.final_norm.operands(x.dtype)
        return step_linear(
            x,
            matrix,
            norm=self.config.norm,
            norm_weight=gain,
            norm_bias=shift,
            epsilon=self.config.epsilon,
            implementation=implementation,
        )
