"""What a JAX user has without us: XLA's fusions, and cuDNN's attention on a padded batch."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import ENCODERS, TEXTS, Encoder, Row, Timer, Workload, sized
from benchmarks.harness.jax_side import call_timer, op_timer, rand
from benchmarks.harness.sizes import ATTENTION_HEADS, TOKENS

Pairs = list[tuple[jax.Array, jax.Array]]


def rows() -> Iterator[Row]:
    yield Row("add_norm/16384x768/xla", _add_norm)
    yield Row("linear_gelu/3072x768/xla", _linear_gelu, 3072, 768)
    for k in (768, 3072):
        yield Row(f"linear_residual/768x{k}/xla", _linear_residual, 768, k)
    for name, workload in TEXTS.items():
        for head_dim in (64, 32):
            yield Row(f"attention/d{head_dim}/{name}/jax-padded-cudnn", _attention, head_dim, workload)
        for model, encoder in ENCODERS.items():
            yield Row(f"encoder/{model}/{name}/jax-padded-cudnn", _encoder, encoder, workload)


def _layer_norm(x: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-12) * gain + shift).astype(x.dtype)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    implementation: Any = sized("cudnn", "xla")
    return jax.nn.dot_product_attention(
        q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation=implementation
    )


def layer_weights(hidden: int) -> tuple[Pairs, Pairs]:
    shapes = [(hidden, 3 * hidden), (hidden, hidden), (hidden, 4 * hidden), (4 * hidden, hidden)]
    linears = [(rand(k, n, scale=0.03), rand(n, scale=0.03)) for k, n in shapes]
    return linears, [(1 + rand(hidden, scale=0.1), rand(hidden, scale=0.1)) for _ in range(2)]


def padded_encoder(x: jax.Array, layers: list[tuple[Pairs, Pairs]], lengths: jax.Array, *, heads: int) -> jax.Array:
    for (qkv, out, up, down), norms in layers:
        q, k, v = jnp.unstack((x @ qkv[0] + qkv[1]).reshape(*x.shape[:2], 3, heads, -1), axis=2)
        x = _layer_norm(x + _attend(q, k, v, lengths).reshape(x.shape) @ out[0] + out[1], *norms[0])
        x = _layer_norm(x + jax.nn.gelu(x @ up[0] + up[1], approximate=False) @ down[0] + down[1], *norms[1])
    return x


def _encoder(encoder: Encoder, workload: Workload) -> Timer:
    layers = [layer_weights(encoder.hidden) for _ in range(encoder.depth)]
    x = rand(len(workload.lengths), workload.max_len, encoder.hidden)
    return call_timer(functools.partial(padded_encoder, heads=encoder.heads), x, layers, jnp.array(workload.lengths))


def _attention(head_dim: int, workload: Workload) -> Timer:
    shape = (len(workload.lengths), workload.max_len, ATTENTION_HEADS, head_dim)
    return op_timer(_attend, lambda: [rand(*shape) for _ in "qkv"], shared=[jnp.array(workload.lengths)])


def _add_norm() -> Timer:
    add_norm = lambda a, b, gain, shift: _layer_norm(a + b, gain, shift)
    return op_timer(add_norm, lambda: [rand(TOKENS, 768), rand(TOKENS, 768)], shared=[rand(768), rand(768)])


def _linear_gelu(n: int, k: int) -> Timer:
    layer = lambda x, weight, bias: jax.nn.gelu(x @ weight + bias, approximate=False)
    return op_timer(layer, lambda: [rand(TOKENS, k)], shared=[rand(k, n, scale=0.03), rand(n)])


def _linear_residual(n: int, k: int) -> Timer:
    layer = lambda x, residual, weight, bias: x @ weight + bias + residual
    weights = [rand(k, n, scale=0.03), rand(n)]
    return op_timer(layer, lambda: [rand(TOKENS, k), rand(TOKENS, n)], shared=weights, donate={1: 0})
