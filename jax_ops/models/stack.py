"""Runs a model's blocks, one after another."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_ops._core import Implementation, chain
from jax_ops.engine.protocol import Cache
from jax_ops.models.attention import Attention, Sequences
from jax_ops.models.block import Block, is_own_block
from jax_ops.models.float8_block import Float8Block
from jax_ops.models.fusion import Fusion, Stream
from jax_ops.models.parts import split_key
from jax_ops.models.sharded_block import AXIS, CACHE_SPEC, ShardedBlock, local_attention, local_blocks, mesh_of
from jax_ops.models.widening_block import WideningBlock, for_predicting

Rows = TypeVar("Rows")  # a pytree of arrays with a row for each token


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

    In a compiled program, our own blocks become a chain of kernels. A user's may keep state, so they are only called.
    """
    if (mesh := mesh_of(blocks)) is not None:
        sharded: tuple[jax.Array, list[Cache]] = _sharded(list(blocks), x, attention, caches, mesh, implementation)
        return sharded
    if isinstance(x, jax.core.Tracer) and dropout_key is None and _are_own(blocks):
        chained: tuple[jax.Array, list[Cache]] = _chained(list(blocks), x, attention, caches, implementation)
        return chained
    stream, new_caches = _in_turn(blocks, x, attention, caches, dropout_key, implementation)
    return stream.x, new_caches


def run_blocks_for_one_token(blocks: Sequence[Block], x: jax.Array, attention: Sequences, rows: jax.Array) -> jax.Array:
    """The `rows[B]` of `run_blocks`, one from each sequence. Of the rest, the last block makes only keys and values."""
    if not (len(blocks) and _are_own(blocks)):
        return _take(run_blocks(blocks, x, attention)[0], rows)
    return _chained_for_one_token(list(blocks), x, attention, rows)


def _are_own(blocks: Sequence[Block]) -> bool:
    return all(map(_is_own, blocks))


def _is_own(block: Block) -> bool:
    return isinstance(block, Float8Block | WideningBlock) or is_own_block(block)


def _in_turn(
    blocks: Sequence[Block],
    x: jax.Array,
    attention: Attention,
    caches: Sequence[Cache] | None,
    dropout_key: jax.Array | None,
    implementation: Implementation,
    last: Block | None = None,
) -> tuple[Stream, list[Cache]]:
    """`last` will read the result."""
    stream, new_caches = Stream(x), []
    followers = [block if block is not None and _is_own(block) else None for block in [*blocks, last][1:]]
    for i, (block, key) in enumerate(zip(blocks, split_key(dropout_key, len(blocks)), strict=True)):
        cache = None if caches is None else caches[i]
        if _is_own(block):
            stream, cache = block.advance(stream, attention, cache, followers[i], key, implementation)
        else:
            x, cache = block(stream.x, attention, cache, dropout_key=key, implementation=implementation)
            stream = Stream(x)
        if cache is not None:
            new_caches.append(cache)
    return stream, new_caches


# The jit keeps the trace, so that an eager `grad` or `vmap` does not compile at each call.
@functools.partial(jax.jit, static_argnames="implementation")
@chain
def _chained(
    blocks: Sequence[Block],
    x: jax.Array,
    attention: Attention,
    caches: Sequence[Cache] | None,
    implementation: Implementation,
) -> tuple[jax.Array, list[Cache]]:
    stream, new_caches = _in_turn(blocks, x, attention, caches, None, implementation)
    return stream.x, new_caches


@functools.partial(jax.jit, static_argnames=("mesh", "implementation"))
def _sharded(
    blocks: Sequence[ShardedBlock],
    x: jax.Array,
    attention: Attention,
    caches: Sequence[Cache] | None,
    mesh: Mesh,
    implementation: Implementation,
) -> tuple[jax.Array, list[Cache]]:
    if jax.sharding.get_abstract_mesh().manual_axes or any(jax.typeof(x).sharding.spec):
        raise ValueError("a sharded model takes inputs that are whole on each device, outside of any shard_map")

    # Each device has a copy of the norms' weights, so JAX could not tell that all end with the same `x`.
    @jax.shard_map(mesh=mesh, in_specs=(P(AXIS), P(), P(), CACHE_SPEC), out_specs=(P(), CACHE_SPEC), check_vma=False)
    def on_each_device(
        blocks: Sequence[ShardedBlock], x: jax.Array, attention: Attention, caches: Sequence[Cache] | None
    ) -> tuple[jax.Array, list[Cache]]:
        local = for_predicting(local_blocks(blocks))
        return run_blocks(local, x, local_attention(attention), caches, implementation=implementation)

    return on_each_device(blocks, x, attention, caches)


@chain
def _chained_for_one_token(blocks: Sequence[Block], x: jax.Array, attention: Sequences, rows: jax.Array) -> jax.Array:
    *others, block = blocks
    stream, _ = _in_turn(others, x, attention, None, None, None, last=block)
    spec, fuse, rotation = block.spec, Fusion(), attention.rotation(block.spec)
    norms = block.query_norm, block.key_norm

    def project(stream: Stream, first_head: int, heads: int) -> jax.Array:
        columns = slice(first_head * spec.head_size, (first_head + heads) * spec.head_size)
        return block.project(stream, columns, None)

    if attention.serves_lone_queries(spec):
        heads, kv_heads = spec.num_heads, spec.num_kv_heads
        k = fuse.heads(spec, *norms, rotation, project(stream, heads, kv_heads), queries=0)
        v = project(stream, heads + kv_heads, kv_heads).reshape(k.shape)
        q = fuse.heads(spec, *norms, _take(rotation, rows), project(_take(stream, rows), 0, heads), keys=0)
        context = attention.of_lone_queries(spec, q, k, v, rows)
    else:
        qkv = fuse.heads(spec, *norms, rotation, block.project(stream, slice(None), None))
        context = _take(attention(spec, qkv, None, None, None)[0], rows)
    return block.finish(jax.lax.collapse(context, 1), _take(stream.x, rows), None).x


def _take(arrays: Rows, rows: jax.Array) -> Rows:
    taken: Rows = jax.tree.map(lambda x: jnp.take(x, rows, axis=0, mode="clip"), arrays)
    return taken
