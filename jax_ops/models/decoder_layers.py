"""The parts of a decoder. Each computes in the type of its input, whatever type its weights have."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core import Implementation
from jax_ops.models.bert_layers import Initializer
from jax_ops.models.decoder_config import DecoderConfig
from jax_ops.ops.alibi import alibi_slopes
from jax_ops.ops.packed import take_rows
from jax_ops.ops.step_linear import normalize, step_linear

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
        self.epsilon = config.epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(x, *self.operands(x.dtype), self.epsilon)

    def as_prologue(self, dtype: Any) -> dict[str, Any]:
        """The keywords that make `step_linear` apply this norm first."""
        weight, bias = self.operands(dtype)
        return {"norm_weight": weight, "norm_bias": bias, "epsilon": self.epsilon}


class Layer(nnx.Module):
    """In a decoding step this is five kernels: four linear layers and attention."""

    def __init__(self, config: DecoderConfig, new: Initializer) -> None:
        size, wide, self.activation = config.hidden_size, config.intermediate_size, config.activation
        heads, self.head_size = config.num_heads, config.head_size
        self.attention_norm, self.mlp_norm = Norm(config, new), Norm(config, new)
        self.qkv = Affine(
            new.normal((heads + 2 * config.num_kv_heads) * self.head_size, size), config.attention_bias, new
        )
        self.attention_out = Affine(new.normal(size, heads * self.head_size), config.attention_bias, new)
        self.up = Affine(new.normal(2 * wide if self.activation == "swiglu" else wide, size), config.mlp_bias, new)
        self.down = Affine(new.normal(size, wide), config.mlp_bias, new)

    def __call__(
        self, x: jax.Array, attend: Attend, cache: Any, implementation: Implementation
    ) -> tuple[jax.Array, Any]:
        def project(linear: Affine, input: jax.Array, **fused: Any) -> jax.Array:
            return step_linear(input, *linear.operands(x.dtype), **fused, implementation=implementation)

        qkv = project(self.qkv, x, **self.attention_norm.as_prologue(x.dtype))
        context, cache = attend(qkv.reshape(len(x), qkv.shape[1] // self.head_size, self.head_size), cache)
        x = project(self.attention_out, jax.lax.collapse(context, 1), residual=x)
        wide = project(self.up, x, **self.mlp_norm.as_prologue(x.dtype), activation=self.activation)
        return project(self.down, wide, residual=x), cache


class Network(nnx.Module):
    """A decoder's weights, and the three stages that every way to run it shares."""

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
        caches = list(caches)
        for i, layer in enumerate(self.layers):
            x, caches[i] = layer(x, attend, caches[i], implementation)
        return x, caches

    def _logits(self, x: jax.Array, implementation: Implementation, *, normed: bool = False) -> jax.Array:
        matrix = (self.tokens if self.output is None else self.output)[...].astype(x.dtype)
        norm = {} if normed else self.final_norm.as_prologue(x.dtype)
        return step_linear(x, matrix, **norm, implementation=implementation)
