"""A stated maximum length that is too small, under `jit`, where nothing can raise: each number is right, or NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops import Ragged
from tests.ops.attention.attention_oracle import attention_oracle
from tests.ops.spec import Draw, offsets
from tests.ops.test_contract import assert_close

LENGTHS, KEY_LENGTHS = [3, 9, 0, 4], [4, 7, 2, 1]  # only the second sequence is longer than 4
ENOUGH = 9


@pytest.fixture(autouse=True)
def on_cpu():
    """The twins are the same code on every device."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def derivatives(function, primals):
    """The result and its derivatives of both modes and orders, each as a list of arrays."""
    rng = np.random.default_rng(0)
    like = lambda x: rng.standard_normal(x.shape, np.float32)
    tangents, cotangent = tuple(map(like, primals)), like(jax.eval_shape(function, *primals))
    gradient = lambda *primals: jax.vjp(function, *primals)[1](cotangent)

    @jax.jit
    def every_kind(primals):
        return {
            "result": [function(*primals)],
            "jvp": [jax.jvp(function, primals, tangents)[1]],
            "grad": gradient(*primals),
            "jvp of grad": jax.jvp(gradient, primals, tangents)[1],
            "grad of grad": jax.vjp(gradient, *primals)[1](tangents),
        }

    return jax.device_get(every_kind(primals))


def assert_right_or_nan(results, expected, may_be_nan):
    for result, wanted, allowed in zip(results, expected, may_be_nan, strict=True):
        assert np.isfinite(wanted).all()
        assert_close([np.where(np.isnan(result) & allowed, wanted, result)], [wanted], 5e-5)


def long_rows(packed, lengths):
    rows, cuts = np.arange(len(packed)), offsets(lengths)
    return ((rows >= cuts[1]) & (rows < cuts[2])).reshape(-1, *[1] * (packed.ndim - 1))


D = Draw("float32", "small bounds")
Q, K, V, QKV = (
    D.packed(LENGTHS, 2, 8),
    D.packed(KEY_LENGTHS, 1, 8),
    D.packed(KEY_LENGTHS, 1, 8),
    D.packed(LENGTHS, 6, 8),
)
SLOPES = np.float32([0.3, 0.1])


def cross(q, k, v, slopes, **how):
    return jax_ops.varlen_attention(q, k, v, offsets(LENGTHS), offsets(KEY_LENGTHS), alibi_slopes=slopes, **how)


@functools.cache
def cross_with_room():
    roomy = functools.partial(cross, max_seq_len_q=ENOUGH, implementation="reference")
    expected = derivatives(roomy, (Q, K, V, SLOPES))
    wanted = attention_oracle(*map(np.float64, (Q, K, V)), offsets(LENGTHS), offsets(KEY_LENGTHS), alibi_slopes=SLOPES)
    assert_close(expected["result"], [wanted], 5e-6)
    return expected


@pytest.mark.parametrize(
    "bound_q, bound_k, implementation", [(8, ENOUGH, "kernel"), (ENOUGH, 6, "reference"), (4, None, "reference")]
)
def test_long_sequence_is_right_or_nan_and_the_others_are_right(bound_q, bound_k, implementation):
    cut = functools.partial(cross, max_seq_len_q=bound_q, max_seq_len_k=bound_k, implementation=implementation)
    results, expected = derivatives(cut, (Q, K, V, SLOPES)), cross_with_room()
    queries, keys = long_rows(Q, LENGTHS), long_rows(K, KEY_LENGTHS)
    for kind in expected:
        may_be_nan = [queries] if kind in ("result", "jvp") else [queries, keys, keys, True]
        assert_right_or_nan(results[kind], expected[kind], may_be_nan)
    if implementation == "kernel":  # which needs no bound
        assert_close([*results["result"], *results["grad"]], [*expected["result"], *expected["grad"]], 5e-5)


def test_a_bound_of_zero():
    results = derivatives(functools.partial(cross, max_seq_len_q=0, implementation="reference"), (Q, K, V, SLOPES))
    for kind, expected in cross_with_room().items():
        assert_right_or_nan(results[kind], expected, [True] * len(expected))


def test_fused_projection():
    attend = functools.partial(jax_ops.varlen_attention_qkv, cu_seq_lens=offsets(LENGTHS), causal=True)
    results, expected = (derivatives(functools.partial(attend, max_seq_len=n), (QKV,)) for n in (4, ENOUGH))
    for kind in expected:
        assert_right_or_nan(results[kind], expected[kind], [long_rows(QKV, LENGTHS)])


def test_nested_arithmetic_needs_no_bound():
    values, weight = D.packed(LENGTHS, 8), D.floats(8, 8)

    def chain(bound, values):
        x = Ragged(values, offsets(LENGTHS), bound)
        x = jax_ops.nested_add(jax_ops.nested_linear(x, weight), jax_ops.ref_nested_matmul(x, weight))
        return jnp.square(jax_ops.nested_addmm(weight[0], x, weight, alpha=0.5).values)

    results, expected = (derivatives(functools.partial(chain, bound), (values,)) for bound in (4, ENOUGH))
    jax.tree.map(np.testing.assert_array_equal, results, expected)
