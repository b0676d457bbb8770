"""The three ways in which a block's tokens meet: whole sequences, a chunk of a prefill, and a decoding step."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.engine.protocol import Cache, Chunk
from jax_ops.models.fusion import without_insisting
from jax_ops.models.rope import Rope
from jax_ops.models.spec import Config, Spec
from jax_ops.ops.attention import varlen_attention, varlen_attention_qkv
from jax_ops.ops.attention.alibi import alibi_slopes
from jax_ops.ops.attention.decode import step_attention
from jax_ops.ops.attention.heads import cache_heads
from jax_ops.ops.attention.packed import varlen_attention_qkv_to_float8


class Attention(Protocol):
    """A pytree that all the blocks of one call share."""

    def rotation(self, spec: Spec) -> jax.Array | None:
        """By which the block must turn its queries and keys first."""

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

    def keywords(self, spec: Spec) -> dict[str, Any]:
        """For the packed attention ops."""
        tables = {"alibi_slopes": self.slopes, "relative_bias": self.relative_bias}
        return {"scale": spec.scale, "causal": spec.causal, "local_window_size": spec.window, **tables}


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
            qkv,
            self.offsets,
            max_seq_len=self.max_len,
            num_kv_heads=spec.num_kv_heads,
            dropout_rate=0.0 if dropout_key is None else spec.dropout.probabilities,
            dropout_key=dropout_key,
            implementation=implementation,
            **self.positions.keywords(spec),
        )
        return context, None

    def rotation(self, spec: Spec) -> jax.Array | None:
        return self.positions.rotation(spec)

    def to_float8(self, spec: Spec, qkv: jax.Array, implementation: Implementation) -> jax.Array:
        keywords = {
            "num_kv_heads": spec.num_kv_heads,
            "implementation": implementation,
            **self.positions.keywords(spec),
        }
        return varlen_attention_qkv_to_float8(qkv, self.offsets, max_seq_len=self.max_len, **keywords)

    def serves_lone_queries(self, spec: Spec) -> bool:
        """A lone query stands at its last key. That is right if it sees none after it, or if distances do not count."""
        by_distance = spec.window, self.positions.slopes, self.positions.relative_bias
        return spec.causal or all(each is None for each in by_distance)

    def of_lone_queries(self, spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, rows: jax.Array) -> jax.Array:
        """The context of `q[B, H, D]`: one query of each sequence, which lies in `rows`."""
        starts, ends, queries = self.offsets[:-1], self.offsets[1:], jnp.arange(len(self.offsets))
        offsets = self.offsets
        if spec.causal:  # the keys after a query become a sequence without one
            offsets = jnp.append(jnp.stack([starts, jnp.clip(rows + 1, starts, ends)], axis=1), ends[-1])
            queries = jnp.repeat(queries, 2)[1:]
        keywords: dict[str, Any] = self.positions.keywords(spec) | {"max_seq_len_q": 1, "max_seq_len_k": self.max_len}
        context: jax.Array = varlen_attention(q, k, v, queries, offsets, **keywords)
        return context


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prefill:
    """The tokens join the cache. Then all that they see is gathered from its pages, and packed."""

    positions: Positions
    chunk: Chunk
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
        chunk, how = self.chunk, without_insisting(implementation)
        q, *pages = cache_heads(qkv, *cache, chunk.slots, self.positions.rotation(spec), implementation=how)
        cache = Cache(*pages)
        keys, values = (jnp.take(jax.lax.collapse(pages, 0, 2), chunk.key_slots, 0, mode="clip") for pages in cache)
        context = varlen_attention(
            q,
            keys,
            values,
            chunk.offsets,
            chunk.key_offsets,
            max_seq_len_q=min(len(q), self.max_len),
            max_seq_len_k=self.max_len,
            implementation=implementation,
            **self.positions.keywords(spec),
        )
        return context, cache

    def rotation(self, spec: Spec) -> None:
        """They are turned on their way to the cache."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """Each token is the next of one row of `page_table`, and `lengths` counts it."""

    positions: Positions
    page_table: jax.Array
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
            self.page_table,
            self.lengths,
            scale=spec.scale,
            local_window_size=spec.window,
            alibi_slopes=self.positions.slopes,
            rotation=self.positions.rotation(spec),
            implementation=implementation,
        )
        return context, Cache(keys, values)

    def rotation(self, spec: Spec) -> None:
        """The step's kernel turns them itself."""
