import numpy as np

from jax_ops.ops.attention.heads import prepare_heads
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


SPECS = [
    Spec(
        prepare_heads,
        oracle,
        has_kernel=lambda platform, arrays: platform == "cpu" or arrays[0].shape[-1] % 16 == 0,
        cases={
            "both": heads(5, 2, 1, 1, 16),
            "turned": heads(129, 3, 3, 3, 64, norms=False),
            "idle lanes": heads(33, 5, 2, 2, 96, turns=False, weights=np.float32),
            "keys alone": heads(7, 0, 3, 0, 512),
            "odd sizes": heads(3, 1, 1, 1, 6),
        },
    )
]
