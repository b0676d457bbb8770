"""Decode attention over the caches of the `decode` workload: ours, and stock JAX's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import Row, Timer
from benchmarks.harness.jax_side import op_timer, rand
from benchmarks.harness.sizes import DECODE_HEADS, WORKLOADS, sized
from jax_ops import decode_attention, ref_decode_attention


def rows() -> Iterator[Row]:
    for case, heads in DECODE_HEADS.items():
        yield Row(f"decode/{case}/jax_ops", _timer, decode_attention, ref_decode_attention, *heads)
        for who in ("xla", "cudnn"):
            yield Row(f"decode/{case}/jax-{who}", _timer, functools.partial(_stock, sized(who, "xla")), None, *heads)


def _stock(implementation: Any, q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=lengths, implementation=implementation)


def _timer(attend: Callable[..., Any], twin: Any, heads: int, kv_heads: int, size: int) -> Timer:
    lengths, capacity = WORKLOADS["decode"]
    cache = (len(lengths), capacity, kv_heads, size)
    return op_timer(
        attend,
        lambda: [rand(len(lengths), heads, size), rand(*cache), rand(*cache)],
        shared=[jnp.array(lengths)],
        twin=twin,
        calls=sized(16, 2),
        facts={"bytes": 4 * sum(lengths) * kv_heads * size},
    )
