"""Arrays of more than 2^31 elements, where an `int` index would overflow. Sampled rows go to the oracles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.ops.cases.attention import qkv_oracle
from tests.ops.cases.norm import layer_norm
from tests.ops.cases.ragged_arithmetic import softmax
from tests.ops.cases.rope import rope

pytestmark = pytest.mark.gpu

WIDTH = 1024
ROWS = 2**31 // WIDTH + 512  # 4.3 GB of bfloat16


@functools.partial(jax.jit, static_argnums=range(4))
def noise(*shape):
    """Values in [-2, 2) from a hash of the index, made without a temporary of the same size."""
    bits = sum(
        jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(40_503**axis % 2**32 | 1)
        for axis in range(len(shape))
    )
    bits = bits * np.uint32(0x9E3779B1)
    return (((bits ^ bits >> 15) * np.uint32(0x85EBCA77) >> 24) / 64 - 2).astype(jnp.bfloat16)


def kernel(name, *args, donate=(), **static):
    op = functools.partial(getattr(jax_ops, name), **static, implementation="kernel")
    return jax.jit(op, donate_argnums=donate)(*args)


def sample(x):
    """The first and the last of the leading axis, and one between, as float64."""
    return np.asarray(x[np.array([0, len(x) // 2 + 1, len(x) - 1])], np.float64)


def assert_rounded(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2**-7, atol=2**-7 * np.abs(expected).max())


def test_gathered_rows():
    x = noise(ROWS, WIDTH)
    out = kernel("uncompact_outputs", x, jnp.arange(ROWS - 1, -1, -1))
    np.testing.assert_array_equal(sample(out)[[2, 0]], sample(x)[[0, 2]])


def test_updated_rows():
    batch, new = ROWS // 512, noise(ROWS // 512, 1, 8, 128)
    cache = kernel("kv_append", jnp.zeros((batch, 512, 8, 128), jnp.bfloat16), new, jnp.full(batch, 511), donate=0)
    np.testing.assert_array_equal(sample(cache), np.pad(sample(new), [(0, 0), (511, 0), (0, 0), (0, 0)]))


def test_summed_rows():
    x = jax_ops.Ragged(noise(ROWS, WIDTH), np.int32([0, ROWS]), ROWS)
    np.testing.assert_array_equal(sample(kernel("nested_add", x, x).values), 2 * sample(x.values))


def test_filled_spans():
    mask = kernel("build_decoder_attention_mask", jnp.full(ROWS // WIDTH + 1, 1000), max_seq_len=WIDTH)
    np.testing.assert_array_equal(sample(mask), [np.tri(WIDTH) * (np.arange(WIDTH) < 1000)[:, None]] * 3)


def test_sum_over_lengths():
    x = noise(ROWS // 512, 512, WIDTH)
    np.testing.assert_array_equal(sample(kernel("sum_length_dimension", x)), sample(x).sum(1))


def test_softmax():
    scores = noise(2**15 + 1, 1, 256, 256)
    assert_rounded(
        sample(kernel("nested_softmax", scores, jnp.full(len(scores), 250))), softmax(sample(scores), [250] * 3)
    )


def test_add_norm():
    x, (weight, bias) = noise(ROWS, WIDTH), np.asarray(noise(2, WIDTH), np.float32)
    assert_rounded(sample(kernel("bert_add_norm", x, x, weight, bias)), layer_norm(2 * sample(x), weight, bias))


def test_rope():
    x, positions = noise(ROWS, 8, WIDTH // 8), jnp.arange(ROWS)
    assert_rounded(sample(kernel("rope", x, positions)), rope(sample(x), sample(positions)))


@pytest.mark.parametrize("head_size", [32, 64, 128])
def test_attention(head_size):
    length, heads = 256, 256 // head_size
    batch = 2**31 // (length * 768) + 2
    qkv = noise(batch * length, 3 * heads, head_size)
    out = kernel("varlen_attention_qkv", qkv, length * jnp.arange(batch + 1), max_seq_len=length)
    for rows in (slice(length), slice(-length, None)):
        assert_rounded(np.asarray(out[rows], np.float64), qkv_oracle(np.asarray(qkv[rows], np.float64), [0, length]))
