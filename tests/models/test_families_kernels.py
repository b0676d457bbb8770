"""Every family's program for a Hopper GPU runs on our kernels, and never holds a sequence's scores."""

import math
import re

import jax
import pytest
from flax import nnx

from jax_ops import Ragged, models
from jax_ops._core import gpus
from tests.core.test_gpus import H100, HOSTS, install, needs_cuda_build  # noqa: F401
from tests.fixtures.family_cases import CASES, FAMILIES, heads_of, widened

NAMES = [*FAMILIES, "qwen3-windows", "gemma3_text-bidirectional"]
DECODERS = [name for name in FAMILIES if "causal" in heads_of(name)]
TOKENS, LENGTH = 4096, 2000  # no activation of so many tokens is as large as one head's scores


def traced(name, device, quantize=False, call=None, **options):
    """In bfloat16, at widths that the GEMM takes."""
    config = widened(name, 4)
    config |= {key: 2048 for key in ("max_position_embeddings", "n_positions") if key in config}
    model = nnx.eval_shape(lambda: getattr(models, CASES[name].module)(config, rngs=nnx.Rngs(0), dtype="bfloat16"))
    if quantize:
        model = jax.eval_shape(lambda model: model.quantize("float8"), model)
    ids = Ragged.from_list([[5] * LENGTH, [6] * 9], TOKENS)
    sharding = jax.sharding.SingleDeviceSharding(device)
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), (model, ids))
    return jax.jit(call or (lambda model, ids: model(ids, **options))).trace(*inputs)


def largest_array(program):
    """In elements, from the text of StableHLO or of HLO. A workspace counts as 16-bit ones."""
    program = re.sub(r"(?<=tensor<)\d+(?=xui8>)|(?<=u8\[)\d+(?=\])", lambda size: str(int(size[0]) // 2), program)
    shapes = re.findall(r"tensor<((?:\d+x)+)", program) + re.findall(r"\b(?:b?f\d+|[su]\d+|pred)\[([\d,]+)\]", program)
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def check(program, linear=True):
    handlers = set(re.findall(r'(?:custom_call @|custom_call_target=")jax_ops_(\w+)', program))
    handlers |= set(re.findall(r'handler = \\?"(\w+)', program))  # the steps of a chain
    assert any("attention" in handler for handler in handlers - {"attention_schedule"}), handlers
    assert not linear or any("linear" in handler for handler in handlers), handlers
    assert largest_array(program) < LENGTH**2


@needs_cuda_build
@pytest.mark.parametrize("name", NAMES)
def test_the_lowering_for_hopper(name, install):  # noqa: F811
    install(H100)
    program = traced(name, HOSTS[0]).lower(lowering_platforms=("cuda",)).as_text()
    check(program)
    assert "dot_general" not in program


@needs_cuda_build
@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoders_layers_are_one_chain(name, quantize, install):  # noqa: F811
    install(H100)
    program = traced(name, HOSTS[0], quantize).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("@jax_ops_chain") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_compiled_program(name):
    device = jax.devices()[0]
    check(traced(name, device).lower().compile().as_text(), linear=gpus.describe(device).capability == gpus.HOPPER)


def test_the_references_scores_would_show():
    lowered = traced("qwen3", HOSTS[0], implementation="reference").lower()
    assert largest_array(lowered.as_text()) >= LENGTH**2
    assert largest_array(lowered.as_text("hlo")) >= LENGTH**2
