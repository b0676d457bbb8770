import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec


def find_dups(ids, lengths=None):
    keys = [tuple(row if lengths is None else row[: lengths[b]]) for b, row in enumerate(ids.tolist())]
    first = {key: b for b, key in reversed(list(enumerate(keys)))}
    distinct = sorted(first.values())
    rank = {b: i for i, b in enumerate(distinct)}
    shared = [first[key] for key in keys]
    spare = [0] * (len(keys) - len(distinct))
    return np.int32(shared), np.int32([rank[b] for b in shared]), np.int32(distinct + spare), np.int32(len(distinct))


def one_token_apart(batch, width):
    """Rows that are one of 3 prompts with at most one token changed, so that most comparisons are close."""

    def case(d):
        ids = d.ints(50_000, 3, width)[d.ints(3, batch)]
        ids[np.arange(batch), d.ints(width, batch)] += d.ints(2, batch)
        return Args(ids)

    return case


def fill_caches(k_cache, v_cache, compact_k, compact_v, index, local_batch_size=None, ite=0):
    k_cache, v_cache, (length, size), x = k_cache.copy(), v_cache.copy(), compact_v.shape[2:], k_cache.shape[-1]
    count = len(compact_v) if local_batch_size is None else local_batch_size
    for b, c in enumerate(index - ite * count):
        if 0 <= c < count:
            v_cache[b, :, :length] = compact_v[c]
            for chunk in range(size // x):
                plain = compact_k.ndim == 4
                k_cache[b, :, chunk, :length] = (
                    compact_k[c, ..., chunk * x : (chunk + 1) * x] if plain else compact_k[c, :, chunk]
                )
    return k_cache, v_cache


def caches(index, count, heads, size, x, length, capacity, chunked=False, **how):
    def case(d):
        rows, chunks = (len(index), heads), size // x
        compact_k = d.floats(count, heads, *((chunks, length, x) if chunked else (length, size)))
        both = d.floats(*rows, chunks, capacity, x), d.floats(*rows, capacity, size)
        return Args(*both, compact_k, d.floats(count, heads, length, size), np.int32(index), **how)

    return case


def inputs(index, batch, length, width):
    return lambda d: Args(
        d.floats(batch, length, width), d.ints(2, batch, length, length) > 0, d.ints(length + 1, batch), np.int32(index)
    )


MANY = [1, 0, 2] * 22_000

SPECS = [
    Spec(
        jax_ops.find_context_dups,
        find_dups,
        dtypes=("float32",),
        cases={
            "lengths": lambda d: Args(d.ints(2, 40, 5), d.ints(4, 40)),
            "zeros are tokens": lambda d: Args(np.zeros((4, 3), np.int32), np.int32([2, 0, 3, 2])),
            "one token apart": one_token_apart(1100, 77),
            "4096 rows of 2048": one_token_apart(4096, 2048),
            "many sequences": lambda d: Args(d.ints(200, 66_000, 2)),
            "no tokens": lambda d: Args(d.ints(9, 3, 0)),
            "no sequences": lambda d: Args(d.ints(9, 0, 3)),
        },
        wrong_values={"lengths holds 99": lambda d: Args(d.ints(9, 3, 4), np.int32([1, 99, -5]))},
        wrong_types={"input_ids must be int32 or int64, got bfloat16": lambda d: Args(d.floats(2, 3))},
    ),
    Spec(
        jax_ops.compact_inputs,
        lambda hidden, mask, lengths, index: (hidden[index], mask[index], lengths[index]),
        dtypes=("float32", "bfloat16"),
        cases={
            "aligned": inputs([3, 0, 3], 5, 4, 8),
            "unaligned rows": inputs([1], 2, 3, 7),
            "no rows": inputs([], 2, 3, 4),
        },
        wrong_values={"compact_idx holds 5, outside the 5 rows of decoder_input": inputs([5, -1], 5, 4, 8)},
        wrong_types={
            r"decoder_mask must have shape \[B, S, S\]": lambda d: Args(d.floats(1, 2, 3), d.floats(1, 2, 3), [1], [0])
        },
    ),
    Spec(
        jax_ops.uncompact_outputs,
        lambda compact, index: compact[index],
        dtypes=("float32", "bfloat16"),
        cases={
            "rows": lambda d: Args(d.floats(3, 2, 8), d.ints(3, 7)),
            "wide rows": lambda d: Args(d.floats(2, 16384), d.ints(2, 3)),
            "many sequences": lambda d: Args(d.floats(3), np.int32(MANY)),
            "odd bytes": lambda d: Args(d.ints(99, 4, 131).astype(np.uint8), d.ints(4, 5)),
        },
        wrong_values={"batch_to_compact holds -1": lambda d: Args(d.floats(3, 8), np.int32([0, -1]))},
        wrong_types={r"batch_to_compact must have shape \[B\]": lambda d: Args(d.floats(3, 8), d.ints(3, 2, 2))},
    ),
    Spec(
        jax_ops.uncompact_caches,
        fill_caches,
        dtypes=("float32", "bfloat16"),
        cases={
            "third iteration": caches([4, 2, 5, 6, 4], 3, 2, 16, 8, 3, 5, local_batch_size=2, ite=np.array(2, "i4")),
            "eight chunks": caches([1, 0, 1], 2, 3, 64, 8, 34, 40),
            "chunked keys": caches([1, 2, -1], 2, 2, 12, 4, 4, 6, chunked=True),
            "odd sizes": caches([0, 0], 1, 1, 9, 3, 5, 5),
            "no steps": caches([0], 1, 1, 8, 8, 0, 2),
            "no compact rows": caches([0], 0, 1, 8, 8, 1, 2),
        },
        wrong_values={
            "selects compact row 3, outside the 2 rows of compact_v": caches([3], 2, 1, 8, 4, 2, 3, local_batch_size=4)
        },
        wrong_types={
            "compact_v must have at most the caches' 3 steps, got 4": caches([0], 1, 1, 8, 4, 4, 3),
            r"k_cache must have shape \[B, H, D/x, S, x\] with D = 8": caches([0], 1, 1, 8, 3, 2, 3),
        },
    ),
]
