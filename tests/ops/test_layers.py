"""What the layer ops promise beyond the contract's table of cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops import Ragged
from tests.ops.cases.linear import ACTIVATIONS, has_gemm, operands
from tests.ops.cases.rope import rope
from tests.ops.spec import Draw
from tests.ops.test_contract import PLATFORM, assert_close

both_implementations = pytest.mark.parametrize("implementation", ["kernel", "reference"])


@both_implementations
def test_a_norm_is_of_its_kind_without_a_bias(implementation):
    x, ones = 1e4 + np.float32([0, 1, 2, 3]), np.ones(4, np.float32)
    centred = jax_ops.layer_norm(x, ones, implementation=implementation)
    np.testing.assert_allclose(centred, [-1.342, -0.447, 0.447, 1.342], atol=1e-3)
    np.testing.assert_allclose(jax_ops.rms_norm(x, ones, implementation=implementation), x / 10_001.5, rtol=1e-6)


@both_implementations
def test_a_sum_past_float16_still_has_its_norm(implementation):
    x, ones = np.float16([6e4, 4e4] * 4), np.ones(8, np.float16)
    out, total = jax_ops.layer_norm(x, ones, residual=x, implementation=implementation)
    assert out.tolist() == [1, -1] * 4 and np.isinf(total).all()


@both_implementations
def test_float64_frequencies_keep_their_digits(implementation):
    x, positions, frequencies = Draw("float32", "far").floats(2, 1, 4), np.int32([1_000_003, 5]), [0.7, 0.1]
    turn = functools.partial(jax_ops.rope, frequencies=frequencies, implementation=implementation)
    result = jax.jit(turn)(x, positions)
    assert_close([result], [rope(x.astype(np.float64), positions, frequencies=frequencies)], 2e-5)


@both_implementations
def test_a_nan_wins_the_maximum_of_its_own_sequence(implementation):
    x = Ragged.from_list([np.float32([[1], [np.nan], [2]]), np.float32([[-np.inf]])])
    np.testing.assert_array_equal(jax_ops.nested_pool(x, "max", implementation=implementation), [[np.nan], [-np.inf]])


@pytest.mark.parametrize(
    "mode, expected",
    [("max", [0, 1, 0, 1, 0]), ("cls", [1, 0, 0, 1, 0]), ("last", [0, 0, 1, 1, 0])],
)
def test_the_gradient_of_a_pool_reaches_the_chosen_rows(mode, expected):
    pooled = lambda values: jax_ops.nested_pool(Ragged(values, np.int32([0, 3, 3, 4]), 3), mode).sum()
    assert jax.jit(jax.grad(pooled))(np.float32([[1], [5], [2], [-7], [np.nan]])).ravel().tolist() == expected


@pytest.mark.parametrize("rows, n, k", [(67, 96, 72), (4300, 1568, 72)], ids=["small tiles", "large tiles"])
def test_a_gated_layer_saves_its_gates_and_values_for_the_gradient(rows, n, k):
    """On Hopper, the epilogue then writes three results in turn, which the contract's float32 gradients never do."""
    d = Draw("bfloat16", "gated")
    arrays, cotangent = operands(d, [rows], n, k), d.floats(rows, n // 2)
    if not has_gemm(PLATFORM, arrays):
        pytest.skip("needs a Hopper GPU")

    def with_gradients(*arrays):
        out, pull_back = jax.vjp(functools.partial(jax_ops.linear, activation="swiglu"), *arrays[1:])
        return out, *pull_back(arrays[0])

    compiled = jax.jit(with_gradients).lower(cotangent, *arrays).compile()
    assert "jax_ops_linear_with_pre_activation" in compiled.as_text()

    x, weight, bias, d_out = (array.astype(np.float64) for array in (*arrays, cotangent))
    sums = x @ weight.T + bias
    gates, values = np.split(sums, 2, axis=1)
    opened = 1 / (1 + np.exp(-gates))
    d_sums = np.hstack([d_out * values * opened * (1 + gates * (1 - opened)), d_out * gates * opened])
    expected = [ACTIVATIONS["swiglu"](sums), d_sums @ weight, d_sums.T @ x, d_sums.sum(0)]
    assert_close(compiled(cotangent, *arrays), expected, float(jnp.finfo(jnp.bfloat16).eps))
