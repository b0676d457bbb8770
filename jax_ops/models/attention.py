"""The three ways in which a block's tokens meet: whole sequences, a chunk of a prefill, and a decoding step."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.engine.protocol import Cache
from jax_ops.models.rope import Rope
from jax_ops.models.spec import Config, Spec
from jax_ops.ops.attention import varlen_attention, varlen_attention_qkv
from jax_ops.ops.attention.alibi import alibi_slopes
from jax_ops.ops.attention.decode import rotate, step_attention


class Attention(Protocol):
    """A pytree that all the blocks of one call share."""

    def __call__(
        self,
        spec: Spec,
        qkv: jax.Array,
        cache: Cache | None,
        dropout_key: jax.Array | None,
        implementation: Implementation,
    ) -> tuple[jax.Array, Cache | None]:
        """From a block's projection `[T, H + 2G, D]` and its cache, to the context `[T, H, D]` and the new cache."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Positions:
    """What attention learns of where the tokens stand, computed once for all layers."""

    ropes: tuple[Rope, ...] = dataclasses.field(metadata={"static": True})
    rotations: list[jax.Array]  # one for each of `ropes`
    slopes: jax.Array | None
    relative_bias: jax.Array | None

    @classmethod
    def of(cls, config: Config, positions: jax.Array, relative_bias: jax.Array | None = None) -> "Positions":
        ropes = tuple(dict.fromkeys(spec.rope for spec in config.layers if spec.rope))
        slopes = alibi_slopes(config.num_heads) if config.alibi else None
        return cls(ropes, [rope.rotation(positions) for rope in ropes], slopes, relative_bias)

    def rotation(self, spec: Spec) -> jax.Array | None:
        return None if spec.rope is None else self.rotations[self.ropes.index(spec.rope)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sequences:
    """Each token sees its own sequence, all of which is there. Nothing is cached."""

    positions: Positions
    offsets: jax.Array
    max_len: int = dataclasses.field(metadata={"static": True})

    def __call__(
        self,
        spec: Spec,
        qkv: jax.Array,
        cache: Cache | None,
        dropout_key: jax.Array | None,
        implementation: Implementation,
    ) -> tuple[jax.Array, None]:
        context = varlen_attention_qkv(
            rotate(qkv, self.positions.rotation(spec), spec.num_kv_heads),
            self.offsets,
            max_seq_len=self.max_len,
            num_kv_heads=spec.num_kv_heads,
            scale=spec.scale,
            causal=spec.causal,
            local_window_size=spec.window,
            alibi_slopes=self.positions.slopes,
            relative_bias=self.positions.relative_bias,
            dropout_rate=0.0 if dropout_key is None else spec.dropout.probabilities,
            dropout_key=dropout_key,
            implementation=implementation,
        )
        return context, None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """The tokens are the packed rows from `first` on, wherever that cuts a sequence. The cache is packed alike."""

    positions: Positions
    offsets: jax.Array
    first: jax.Array
    max_len: int = dataclasses.field(metadata={"static": True})

    def __call__(
        self,
        spec: Spec,
        qkv: jax.Array,
        cache: Cache | None,
        dropout_key: jax.Array | None,
        implementation: Implementation,
    ) -> tuple[jax.Array, Cache]:
        assert cache is not None
        rows = len(qkv)
        q, k, v = split_heads(spec, rotate(qkv, self.positions.rotation(spec), spec.num_kv_heads))
        keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, k, self.first, axis=0)
        values = jax.lax.dynamic_update_slice_in_dim(cache.values, v, self.first, axis=0)
        context = varlen_attention(
            q,
            keys,
            values,
            jnp.clip(self.offsets - self.first, 0, rows),
            jnp.minimum(self.offsets, self.first + rows),
            max_seq_len_q=min(rows, self.max_len),
            max_seq_len_k=self.max_len,
            scale=spec.scale,
            causal=True,
            local_window_size=spec.window,
            alibi_slopes=self.positions.slopes,
            implementation=implementation,
        )
        return context, Cache(keys, values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """Each token is the next of one row of the cache, and `lengths` counts it."""

    positions: Positions
    lengths: jax.Array

    def __call__(
        self,
        spec: Spec,
        qkv: jax.Array,
        cache: Cache | None,
        dropout_key: jax.Array | None,
        implementation: Implementation,
    ) -> tuple[jax.Array, Cache]:
        assert cache is not None
        context, keys, values = step_attention(
            qkv,
            cache.keys,
            cache.values,
            self.lengths,
            scale=spec.scale,
            local_window_size=spec.window,
            alibi_slopes=self.positions.slopes,
            rotation=self.positions.rotation(spec),
            implementation=implementation,
        )
        return context, Cache(keys, values)


def split_heads(spec: Spec, qkv: jax.Array) -> list[jax.Array]:
    return jnp.split(qkv, [spec.num_heads, spec.num_heads + spec.num_kv_heads], axis=1)
