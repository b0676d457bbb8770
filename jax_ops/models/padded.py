"""Serves a padded call `[B, S]` with a model that computes on packed tokens."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._core.arguments import Array
from jax_ops.ops.ragged.batch import Ragged, take_rows

Padded = Array | Sequence[Sequence[int]]
Run = Callable[..., Ragged]
Model = TypeVar("Model")  # a pytree


def call_packed(
    run: Run, model: Model, key: jax.Array | None, ids: Array, mask: Padded | None, *per_token: Array
) -> jax.Array:
    """`run(model, key, Ragged ids, their columns, *per_token)` on the tokens that `mask` keeps, as `[B, S, E]`.

    The mask may have its zeros anywhere, and the result has zeros there. A batch that is sharded over explicit
    mesh axes is packed shard by shard, so that no token leaves its device.
    """
    mask = np.ones(ids.shape, bool) if mask is None else mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask must have the shape of input_ids, {ids.shape}, got {mask.shape}")
    arrays = (mask != 0, ids, *per_token)
    shardings = [jax.typeof(x).sharding for x in arrays if isinstance(x, jax.Array)]
    sharding = next((sharding for sharding in shardings if any(sharding.spec)), None)
    if sharding is None:
        return _call(run, model, key, *arrays)

    mesh, axes = sharding.mesh, sharding.spec[0]

    def call_shard(model: Model, key: jax.Array | None, *shards: jax.Array) -> jax.Array:
        if key is not None and axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(axes))
        return _call(run, model, key, *shards)

    specs = (P(), P(), *[P(axes)] * len(arrays))
    explicit = frozenset(mesh.explicit_axes)

    @jax.jit
    def call_shards(*operands: Model | Array | None) -> jax.Array:
        placed = (jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(operands, specs, strict=True))
        return jax.shard_map(call_shard, mesh=mesh, in_specs=specs, out_specs=P(axes), axis_names=explicit)(*placed)

    hidden: jax.Array = call_shards(model, key, *arrays)
    return hidden


def _call(run: Run, model: Model, key: jax.Array | None, mask: Array, *per_token: Array) -> jax.Array:
    length, rows = mask.shape[1], mask.size
    if not isinstance(mask, jax.core.Tracer):  # powers of two, so that few sizes are compiled
        rows = min(rows, 2 ** math.ceil(math.log2(max(1, int(mask.sum())))))
    offsets = jnp.cumulative_sum(mask.sum(1, dtype=jnp.int32), include_initial=True)
    (places,) = jnp.nonzero(mask.ravel(), size=rows)
    ids, *others = (jnp.ravel(x)[places] for x in per_token)
    hidden = run(model, key, Ragged(ids, offsets, length), places % max(1, length), *others)
    return take_rows(hidden.values, jnp.cumsum(mask.ravel(), dtype=jnp.int32).reshape(mask.shape) - 1, mask)
