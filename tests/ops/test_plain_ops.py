"""The three ops that have no kernel or twin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import alibi_slopes, optional_arg, seq_limit_len


@pytest.mark.parametrize(
    "exponents",
    [[], [8], [4, 8, 2], [1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]],
    ids=lambda exponents: f"{len(exponents)} heads",
)
def test_alibi_slopes(exponents):
    slopes = alibi_slopes(len(exponents))
    assert slopes.dtype == jnp.float32
    np.testing.assert_array_equal(slopes, np.float32([0.5**exponent for exponent in exponents]))


def test_optional_arg():
    assert optional_arg(None, 0.5, 3, jnp.bfloat16).dtype == optional_arg([1], 0, 1, "bfloat16").dtype == jnp.bfloat16
    assert optional_arg(None, 0.5, 3, jnp.float32).tolist() == [0.5] * 3
    assert jax.jit(lambda x: optional_arg(x, 9, 2, jnp.int32))(np.array([[4], [0]])).tolist() == [4, 0]


def test_seq_limit_len():
    limits = seq_limit_len(np.array([5, 2**31 + 1]), -2)
    assert (limits.dtype, limits.tolist()) == (jnp.uint32, [3, 2**31 - 1])
    assert jax.jit(seq_limit_len)(np.uint32([2**31 - 1, 0]), 7).tolist() == [2**31 + 6, 7]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: alibi_slopes(-1), ValueError, "alibi_slopes: num_heads must not be negative, got -1"),
        (lambda: alibi_slopes(2.5), TypeError, "alibi_slopes: num_heads must be an integer"),
        (lambda: optional_arg([1, 2], 0, 3, int), ValueError, r"optional_arg: value must have 3 .* shape \(2,\)"),
        (lambda: optional_arg(None, 0, -3, int), ValueError, "optional_arg: size must not be negative"),
        (lambda: seq_limit_len([1.5], 1), TypeError, "seq_limit_len: seq_len must hold integers"),
        (lambda: seq_limit_len([1, 2], [1, 2, 3]), ValueError, "seq_limit_len: offset must broadcast"),
        (lambda: seq_limit_len([1, 9], -3), ValueError, "seq_limit_len: .* must not be negative, got -2"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
