"""What stands between a block's projection and its attention: the norms of the heads, RoPE, and a prefill's cache."""

import jax
import jax.numpy as jnp

from jax_ops._core import Chainable, Implementation, Op, Problem
from jax_ops.ops.norm import normalize


def _turn(heads: jax.Array, rotation: jax.Array) -> jax.Array:
    """RoPE on `heads[T, N, D]` in float32, by the cosines and sines in `rotation[T, 2, D / 2]`."""
    low, high = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.split(rotation, 2, axis=1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def prepared_heads(
    qkv: jax.Array,
    query_weight: jax.Array | None,
    key_weight: jax.Array | None,
    rotation: jax.Array | None,
    *,
    queries: int,
    keys: int,
    epsilon: float,
) -> jax.Array:
    """`prepare_heads` in jnp."""

    def prepared(heads: jax.Array, weight: jax.Array | None) -> jax.Array:
        if weight is not None:
            heads = normalize(heads.astype(jnp.float32), weight, None, epsilon, "rms")
        return (heads if rotation is None else _turn(heads, rotation)).astype(qkv.dtype)

    q, k, v = jnp.split(qkv, [queries, queries + keys], axis=1)
    return jnp.concatenate([prepared(q, query_weight), prepared(k, key_weight), v], axis=1)


def _check(problem: Problem) -> None:
    if not 0 < problem["queries"] + problem["keys"] <= problem["N"]:
        raise ValueError(f"prepare_heads: the queries and keys must be some of the {problem['N']} heads")


def _unsupported(problem: Problem, platform: str) -> str | None:
    size = problem["D"]
    if platform == "cuda" and (size % 16 or size > 512):
        return f"the CUDA kernel needs heads of a multiple of 16, up to 512, got {size}"
    return "the head size is odd" if size % 2 else None


_PREPARE_HEADS = Op(
    "prepare_heads",
    "qkv: Float[T N D], query_weight: Weight[D]?, key_weight: Weight[D]?, rotation: F32[T 2 D//2]? -> Float[T N D]",
    prepared_heads,
    independent=["T"],
    aliases={"qkv": 0},
    check=_check,
    unsupported=_unsupported,
    chainable=Chainable(awaited=["qkv"], overwrites="qkv"),
)


def prepare_heads(
    qkv: jax.Array,
    query_weight: jax.Array | None,
    key_weight: jax.Array | None,
    rotation: jax.Array | None,
    *,
    queries: int,
    keys: int,
    epsilon: float = 0.0,
    implementation: Implementation = None,
) -> jax.Array:
    """An RMS norm of each query and key head, and then RoPE, in place.

    Args:
        qkv: `[T, N, D]`: so many `queries`, then `keys`, and then heads that stay as they are.
        query_weight, key_weight: `[D]`. Without one, those heads have no norm.
        rotation: `[T, 2, D / 2]`, the cosines and sines.
    """
    sizes = {"queries": queries, "keys": keys, "epsilon": float(epsilon)}
    return _PREPARE_HEADS(qkv, query_weight, key_weight, rotation, **sizes, implementation=implementation)


def _cached_heads(
    qkv: jax.Array, k_pages: jax.Array, v_pages: jax.Array, slots: jax.Array, rotation: jax.Array | None, *, H: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    count, page_size, keys, _ = k_pages.shape
    turned = prepared_heads(qkv, None, None, rotation, queries=H, keys=keys, epsilon=0)
    q, k, v = jnp.split(turned, [H, H + keys], axis=1)
    places = jnp.where(slots < 0, count, slots // page_size), slots % page_size
    return q, k_pages.at[places].set(k, mode="drop"), v_pages.at[places].set(v, mode="drop")


_CACHE_HEADS = Op(
    "cache_heads",
    "qkv: Float[T H+2*G D], k_pages: Float[N P G D], v_pages: Float[N P G D], slots: Index[T], rotation: F32[T 2 D//2]?"
    " -> Float[T H D], keys: Float[N P G D], values: Float[N P G D]",
    _cached_heads,
    aliases={"k_pages": 1, "v_pages": 2},
    unsupported=_unsupported,
    chainable=Chainable(awaited=["qkv"]),
)


def cache_heads(
    qkv: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    slots: jax.Array,
    rotation: jax.Array | None,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """RoPE, in the one pass that takes a prefill's queries out of `qkv[T, H + 2G, D]` and caches the rest.

    Args:
        k_pages, v_pages: `[N, P, G, D]`.
        slots: `[T]`, each token's place among the `N * P`. One outside of them is not cached.
        rotation: As for `prepare_heads`.

    Returns:
        The queries `[T, H, D]`, and the new pages.
    """
    heads = qkv.shape[1] - 2 * k_pages.shape[2]
    return _CACHE_HEADS(qkv, k_pages, v_pages, slots, rotation, H=heads, implementation=implementation)
