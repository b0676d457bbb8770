import numpy as np

from jax_ops.ops.attention.heads import cache_heads, prepare_heads
from tests.ops.cases.norm import rms_norm
from tests.ops.spec import Args, Spec


def oracle(qkv, query_weight, key_weight, rotation, *, queries, keys, epsilon):
    out = qkv.copy()
    for heads, weight in (out[:, :queries], query_weight), (out[:, queries : queries + keys], key_weight):
        if weight is not None:
            heads[...] = rms_norm(heads, weight, epsilon)
        if rotation is not None:
            low, high = np.split(heads, 2, axis=-1)
            turned = (low + 1j * high) * (rotation[:, :1] + 1j * rotation[:, 1:])
            heads[...] = np.concatenate([turned.real, turned.imag], axis=-1)
    return out


def heads(tokens, queries, keys, values, size, norms=True, turns=True, weights=None):
    def case(d):
        norm = [d.floats(size).astype(weights or d.dtype) if norms else None for _ in range(2)]
        rotation = d.rng.uniform(-1, 1, (tokens, 2, size // 2)).astype(np.float32) if turns else None
        qkv = d.floats(tokens, queries + keys + values, size, scale=3)
        return Args(qkv, *norm, rotation, queries=queries, keys=keys, epsilon=1e-3)

    return case


def cache_oracle(qkv, k_pages, v_pages, slots, rotation):
    count, page_size, keys, size = k_pages.shape
    queries, is_cached = qkv.shape[1] - 2 * keys, (slots >= 0) & (slots < count * page_size)
    turned = oracle(qkv, None, None, rotation, queries=queries, keys=keys, epsilon=0)
    q, *new = np.split(turned, [queries, queries + keys], axis=1)
    pools = k_pages.copy(), v_pages.copy()
    for pages, rows in zip(pools, new, strict=True):
        pages.reshape(-1, keys, size)[slots[is_cached]] = rows[is_cached]
    return q, *pools


def cached(tokens, queries, keys, size, page_size, turns=True):
    def case(d):
        count = (tokens + 4) // page_size + 2
        inner = d.rng.permutation(np.arange(2, count * page_size - 2))  # so that the lower slots of vmap differ too
        slots = np.int32([*inner[:tokens], -1, count * page_size, -(2**31), 2**31 - 1])
        rotation = d.rng.uniform(-1, 1, (len(slots), 2, size // 2)).astype(np.float32) if turns else None
        pages = d.floats(2, count, page_size, keys, size)
        return Args(d.floats(len(slots), queries + 2 * keys, size), *pages, slots, rotation)

    return case


def has_kernel(platform, arrays):
    return platform == "cpu" or arrays[0].shape[-1] % 16 == 0


SPECS = [
    Spec(
        prepare_heads,
        oracle,
        has_kernel=has_kernel,
        cases={
            "both": heads(5, 2, 1, 1, 16),
            "turned": heads(129, 3, 3, 3, 64, norms=False),
            "idle lanes": heads(33, 5, 2, 2, 96, turns=False, weights=np.float32),
            "keys alone": heads(7, 0, 3, 0, 512),
            "odd sizes": heads(3, 1, 1, 1, 6),
        },
    ),
    Spec(
        cache_heads,
        cache_oracle,
        has_kernel=has_kernel,
        cases={
            "grouped": cached(5, 2, 1, 16, 4),
            "threads that span queries, keys and values": cached(129, 3, 3, 64, 16),
            "not turned": cached(33, 6, 2, 96, 7, turns=False),
            "odd sizes": cached(3, 1, 1, 6, 1),
        },
    ),
]
