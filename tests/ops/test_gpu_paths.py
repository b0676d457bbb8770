"""CUDA code that the contract does not reach on a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import _extension
from jax_ops._core import gpus
from jax_ops.ops.linear import forward as linear
from jax_ops.ops.linear.step import step_linear
from jax_ops.ops.linear.widening import widening_linear
from tests.ops import test_contract as contract
from tests.ops.attention import test_attention_variants as variants
from tests.ops.attention import test_key_edges as key_edges
from tests.ops.cases import SPECS, attention
from tests.ops.cases.linear import ACTIVATIONS

pytestmark = pytest.mark.gpu

STEP_LINEAR = next(spec for spec in SPECS if spec.op is step_linear)


@pytest.fixture
def as_sm80():
    _extension.limit_capability(80)
    yield
    _extension.limit_capability(gpus.common().capability)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "spec, case", [pytest.param(s, c, id=f"{s.name}-{c}") for s in attention.SPECS for c in s.cases]
)
def test_attention_on_sm80(as_sm80, spec, case, dtype):
    contract.test_equals_oracle(spec, case, dtype)
    if case in spec.backward:
        contract.test_backward_kernel_equals_float32_twin(spec, case, dtype)


@pytest.mark.parametrize("kind, dtype", [("plain", "bfloat16"), ("general", "float16")])
@pytest.mark.parametrize("size", variants.ALIGNED_SIZES)
def test_attention_variants_on_sm80(as_sm80, size, kind, dtype):
    """On Hopper only unaligned heads reach the mma kernels, which load those in another way."""
    variants.test_head_size(size, kind, dtype)


def test_window_edges_on_sm80(as_sm80):
    key_edges.test_kernel_sees_exactly_its_keys("varlen, causal window, slopes", "float16")


@pytest.mark.parametrize("case", STEP_LINEAR.cases)
def test_step_linear_on_sm80(as_sm80, case):
    contract.test_equals_oracle(STEP_LINEAR, case, "bfloat16")


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_float8_is_widened_exactly(dtype):
    if gpus.common().capability != 90:
        pytest.skip("needs a Hopper GPU")
    bits = np.arange(256, dtype=np.uint8)
    weight = np.where(bits % 128 == 127, 0, bits).view(jnp.float8_e4m3fn).reshape(16, 16)  # but for the NaNs
    operands = np.eye(16, dtype=dtype), weight, np.ones(16, np.float32), np.zeros(16, dtype)
    result = widening_linear(*operands, implementation="kernel")
    np.testing.assert_array_equal(np.float32(result), np.float32(weight).T)


def in_one_pass(x, activation):
    return linear._BIAS_ACTIVATION(x, None, activation=activation, parts=1, implementation="kernel")


def in_the_epilogue(x, activation):
    if gpus.common().capability != 90:
        pytest.skip("needs a Hopper GPU")
    return linear.linear(x, jnp.eye(32, dtype=x.dtype), activation=activation, implementation="kernel")


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("apply", [in_one_pass, in_the_epilogue])
def test_gelu_of_every_value_is_exact_to_its_rounding(apply, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(-1, 32)
    x = np.where(np.isfinite(x.astype(np.float32)), x, np.zeros_like(x))
    expected, info = ACTIVATIONS["gelu"](x.astype(np.float64)), jnp.finfo(dtype)
    spacing = float(info.eps) * 2 ** np.floor(np.log2(np.maximum(abs(expected), float(info.tiny))))
    error = abs(np.asarray(apply(x, "gelu")).astype(np.float64) - expected)
    assert (error <= 0.6 * spacing + 1e-9).all()


@pytest.mark.parametrize("width", [7, 64])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "swiglu"])
def test_bias_and_activation_pass(activation, dtype, width):
    parts = 2 if activation == "swiglu" else 1
    shapes = [(300, parts * width), (parts * width,)]
    x, bias = (jax.random.normal(jax.random.key(len(shape)), shape, dtype) for shape in shapes)
    result = linear._BIAS_ACTIVATION(x, bias, activation=activation, parts=parts, implementation="kernel")
    expected = ACTIVATIONS[activation](np.asarray(x, np.float64) + np.asarray(bias, np.float64))
    contract.assert_close([result], [expected], 1e-6)
