"""The vector arithmetic under the CPU kernels, on each instruction set that it is compiled for."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_ops
from jax_ops.ops.linear.forward import linear
from tests.ops.cases.linear import ACTIVATIONS

CASES = [
    "varlen_attention-everything-float32",
    "varlen_attention-odd head size-float16",
    "bert_linear_residual-odd sizes-float32",
    "linear-gated, odd sizes-float32",
    "matmul_batch-mixed ranks-bfloat16",
    "softmax_batch-extreme scores-float16",
]


@pytest.mark.parametrize("limit", ["avx2", "baseline"])
def test_narrower_instruction_set_equals_oracle(limit):
    contract = os.path.join(os.path.dirname(__file__), "test_contract.py")
    command = [sys.executable, "-m", "pytest", "-q", *(f"{contract}::test_equals_oracle[{case}]" for case in CASES)]
    environment = os.environ | {"JAX_OPS_CPU_LIMIT": limit, "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert f"{len(CASES)} passed" in run.stdout, run.stdout + run.stderr


def test_every_float16_survives_widening():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(jax_ops.mul_batch([values], implementation="kernel")[0], values)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_activation_is_accurate_to_float32(activation):
    x = np.float32([*np.linspace(-16, 16, 20_000), -1e30, 1e30, np.nan])[:, None]
    with jax.default_device(jax.devices("cpu")[0]):
        result = linear(x, np.ones((1, 1), np.float32), activation=activation, implementation="kernel")
    np.testing.assert_allclose(result, ACTIVATIONS[activation](x.astype(np.float64)), rtol=3e-7, atol=1e-7)
