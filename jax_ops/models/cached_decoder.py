"""A decoder as the engine's `LanguageModel`."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.engine.protocol import Cache, Chunk, Limits
from jax_ops.models.attention import Positions, Prefill, Step
from jax_ops.models.fusion import is_own_norm
from jax_ops.models.quantizing import cast_weights
from jax_ops.models.sharding import cache_layout
from jax_ops.models.stack import run_blocks
from jax_ops.models.widening_block import for_predicting

if TYPE_CHECKING:
    from jax_ops.models.decoder import Decoder


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CachedDecoder:
    model: "Decoder"
    soft_rows: jax.Array | None = None  # the embeddings of the ids past the vocabulary

    @classmethod
    def of(cls, model: "Decoder", soft_rows: jax.Array | None = None) -> "CachedDecoder":
        if not model.config.block.causal:
            raise ValueError(f"{type(model).__name__}: a model whose tokens see both ways cannot generate")
        model._require_logits()
        return cls(model, soft_rows)

    @property
    def limits(self) -> Limits:
        config, layers = self.model.config, self.model.layers
        kv_heads, sharding = cache_layout(config, layers)
        token = 1, 1, kv_heads, config.block.head_size
        elements = math.prod(token if sharding is None else sharding.shard_shape(token))
        return Limits(
            vocab_size=config.vocab_size,
            max_length=config.max_length,
            eos_ids=config.eos_ids,
            start_ids=config.start_ids,
            token_bytes=2 * len(layers) * elements * self.model.dtype.itemsize,
            is_sharded=sharding is not None,
        )

    def flattened(self) -> tuple[list[jax.Array], jax.tree_util.PyTreeDef]:
        weights, structure = jax.tree.flatten(self)
        if all(weight.dtype == self.model.dtype for weight in weights):
            return weights, structure  # `Decoder.generate` asks at each call, and each walk takes a millisecond
        return jax.tree.flatten(CachedDecoder(cast_weights(self.model, self.model.dtype), self.soft_rows))

    def for_many_steps(self) -> "CachedDecoder":
        ready: CachedDecoder = jax.tree.map(
            lambda part: part.without_offset() if is_own_norm(part) else part, self, is_leaf=is_own_norm
        )
        return ready

    def empty_caches(self, pages: int, page_size: int) -> list[Cache]:
        config, layers = self.model.config, self.model.layers
        kv_heads, sharding = cache_layout(config, layers)

        @functools.partial(jax.jit, out_shardings=sharding)
        def empty() -> jax.Array:
            return jnp.zeros((pages, page_size, kv_heads, config.block.head_size), self.model.dtype)

        return [Cache(empty(), empty()) for _ in layers]

    def prefill(self, chunk: Chunk, caches: list[Cache], max_len: int, implementation: Implementation) -> list[Cache]:
        x = self.model._embed(chunk.ids, chunk.positions, self.soft_rows, implementation)
        attention = Prefill(Positions.of(self.model.config, chunk.positions), chunk, max_len)
        return run_blocks(for_predicting(self.model.layers), x, attention, caches, implementation=implementation)[1]

    def step(
        self,
        ids: jax.Array,
        page_table: jax.Array,
        lengths: jax.Array,
        caches: list[Cache],
        implementation: Implementation,
    ) -> tuple[jax.Array, list[Cache]]:
        x = self.model._embed(ids, lengths - 1, self.soft_rows, implementation)
        attention = Step(Positions.of(self.model.config, lengths - 1), page_table, lengths)
        hidden, caches = run_blocks(
            for_predicting(self.model.layers), x, attention, caches, implementation=implementation
        )
        return self.model._vocabulary_logits(self.model.final_norm, hidden, implementation), caches
