"""The CPU kernels are compiled for three instruction sets, and a process uses only the best that its CPU has."""

import os
import subprocess
import sys

import pytest

CASES = [
    "varlen_attention-everything-float32",
    "varlen_attention-odd head size-float16",
    "bert_linear_residual-odd sizes-float32",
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
