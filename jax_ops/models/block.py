"""The transformer block of every family: for encoding, training, prefill and decoding."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core import Implementation, chain
from jax_ops.engine.protocol import Cache
from jax_ops.models.attention import Attention, split_heads
from jax_ops.models.fusion import Fusion, is_own_linear, is_own_norm
from jax_ops.models.parts import Dropout, Initializer, Linear, Norm, split_key
from jax_ops.models.spec import Spec
from jax_ops.ops.linear.reference import sums_per_output


class Block(nnx.Module):
    """Attention, then a feed-forward layer, as `spec` describes them. A part that it does not call for is None.

    `attention_norm` stands before attention, or after its residual sum. `attention_out_norm` and `down_norm` follow the
    linear layers that they are named for.
    """

    def __init__(self, spec: Spec, new: Initializer) -> None:
        self.spec = spec
        size, inner, biases, place = spec.hidden_size, spec.intermediate_size, spec.biases, spec.norm_place
        qkv_size = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size

        def norm(is_there: bool, size: int = size) -> Norm | None:
            return Norm(size, spec.norm, new) if is_there else None

        self.attention_norm = norm(not spec.has_normed_input)
        self.qkv = Linear(size, qkv_size, new, bias=biases.qkv)
        self.query_norm = norm(spec.norms_heads, spec.head_size)
        self.key_norm = norm(spec.norms_heads, spec.head_size)
        self.attention_out = Linear(spec.num_heads * spec.head_size, size, new, bias=biases.attention_out)
        self.attention_out_norm = norm(place == "around")
        self.mlp_norm = norm(place != "after")
        self.up = Linear(size, sums_per_output(spec.activation) * inner, new, bias=biases.up)
        self.down = Linear(inner, size, new, bias=biases.down)
        self.down_norm = norm(place != "before")

    def __call__(
        self,
        x: jax.Array,
        attention: Attention,
        cache: Cache | None = None,
        *,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> tuple[jax.Array, Cache | None]:
        """The hidden states `[T, E]` after this block, and its cache with their keys and values."""
        spec, rates, fuse = self.spec, self.spec.dropout, Fusion(implementation)
        attention_key, out_key, inner_key, down_key = split_key(dropout_key, 4)
        drop_out = Dropout.draw(len(x), rates.attention_out, out_key)
        drop_inner = Dropout.draw(len(x), rates.inner, inner_key)
        drop_down = Dropout.draw(len(x), rates.down, down_key)

        def attend(qkv: jax.Array) -> tuple[jax.Array, Cache | None]:
            qkv = qkv.reshape(len(qkv), spec.num_heads + 2 * spec.num_kv_heads, spec.head_size)
            context, new_cache = attention(spec, self._norm_heads(fuse, qkv), cache, attention_key, implementation)
            return jax.lax.collapse(context, 1), new_cache

        if spec.norm_place == "after":
            qkv, x = fuse.linear_and_input(self.qkv, x)
            context, cache = attend(qkv)
            x = fuse.linear_add_norm(self.attention_out, drop_out, self.attention_norm, context, x)
            x = fuse.feed_forward_add_norm(
                self.up, spec.activation, drop_inner, self.down, drop_down, self.down_norm, x
            )
        else:
            context, cache = attend(fuse.norm_linear(self.attention_norm, self.qkv, x))
            x = fuse.linear_norm_add(self.attention_out, self.attention_out_norm, drop_out, context, x)
            inner = drop_inner(fuse.norm_linear(self.mlp_norm, self.up, x, spec.activation))
            x = fuse.linear_norm_add(self.down, self.down_norm, drop_down, inner, x)
        return x, cache

    def _norm_heads(self, fuse: Fusion, qkv: jax.Array) -> jax.Array:
        if self.query_norm is None and self.key_norm is None:
            return qkv
        q, k, v = split_heads(self.spec, qkv)
        return jnp.concatenate([fuse.norm(self.query_norm, q), fuse.norm(self.key_norm, k), v], axis=1)


def run_blocks(
    blocks: Sequence[Block],
    x: jax.Array,
    attention: Attention,
    caches: Sequence[Cache] | None = None,
    *,
    dropout_key: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, list[Cache]]:
    """`x[T, E]` through each block in turn, and the new `caches` if there are any.

    In a compiled program, our own blocks become one chain of kernels. A user's may keep state, so they are only called.
    """
    if isinstance(x, jax.core.Tracer) and dropout_key is None and all(map(_is_own_block, blocks)):
        chained: tuple[jax.Array, list[Cache]] = _chained(list(blocks), x, attention, caches, None, implementation)
        return chained
    return _in_turn(blocks, x, attention, caches, dropout_key, implementation)


def _in_turn(
    blocks: Sequence[Block],
    x: jax.Array,
    attention: Attention,
    caches: Sequence[Cache] | None,
    dropout_key: jax.Array | None,
    implementation: Implementation,
) -> tuple[jax.Array, list[Cache]]:
    new_caches = []
    for i, (block, key) in enumerate(zip(blocks, split_key(dropout_key, len(blocks)), strict=True)):
        cache = None if caches is None else caches[i]
        x, cache = block(x, attention, cache, dropout_key=key, implementation=implementation)
        if cache is not None:
            new_caches.append(cache)
    return x, new_caches


# The jit keeps the trace, so that an eager `grad` or `vmap` does not compile at each call.
_chained = jax.jit(chain(_in_turn), static_argnames="implementation")


def _is_own_block(block: Block) -> bool:
    parts = (part for part in vars(block).values() if callable(part))
    return type(block) is Block and all(is_own_linear(part) or is_own_norm(part) for part in parts)
