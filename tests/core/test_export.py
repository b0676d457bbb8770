"""A function that calls our ops survives `jax.export`, its serialisation, and the move to another process."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._core import extension
from tests.core.test_transformations import assert_trees_close, mesh_of
from tests.ops.cases import SPECS
from tests.ops.spec import Draw, offsets
from tests.ops.test_contract import PLATFORM, fastest, transformed

d = Draw("float32", "export")
TOKENS = jax_ops.Ragged(d.floats(12, 8), offsets([5, 0, 6]), 6)
WEIGHT = d.floats(48, 8, scale=0.3)
CPU_AND_CUDA = ("cpu", "cuda")


@jax.jit
def layer(weight, tokens):
    qkv = jax_ops.nested_linear(tokens, weight).values.reshape(-1, 6, 8)
    attended = jax_ops.varlen_attention_qkv(qkv, tokens.offsets, max_seq_len=tokens.max_len, causal=True)
    return jax_ops.Ragged(attended, tokens.offsets, tokens.max_len)


def with_gradient(function):
    loss = lambda weight, tokens: (jnp.sin(function(weight, tokens).values).sum(), function(weight, tokens))
    return jax.jit(jax.grad(loss, has_aux=True))


def serialized(function, *args, vjp_order=0, platforms=None):
    exported = export.export(function, platforms=platforms, disabled_checks=jax_ops.export_exemptions())(*args)
    return exported.serialize(vjp_order)


def handlers(exported):
    return set(re.findall(r"custom_call @jax_ops_(\w+)", exported.mlir_module()))


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_every_op_is_serialized_as_its_kernel(spec):
    args = spec.draw(*transformed(spec)[0], spec.dtypes[-1])
    loaded = export.deserialize(serialized(jax.jit(fastest(spec, args)), *args.arrays))
    assert (spec.handler or spec.name) in handlers(loaded) or not spec.has_kernel(PLATFORM, args.arrays)


@pytest.mark.filterwarnings("ignore:this GPU runs the slower")
@pytest.mark.parametrize("platforms", [None, CPU_AND_CUDA], ids=["this platform", "both"])
def test_results_and_gradients_survive(platforms):
    loaded = export.deserialize(serialized(layer, WEIGHT, TOKENS, vjp_order=1, platforms=platforms))
    assert "varlen_attention_qkv" in handlers(loaded)
    assert "varlen_attention_qkv_backward" in handlers(loaded.vjp())
    assert_trees_close(with_gradient(loaded.call)(WEIGHT, TOKENS), with_gradient(layer)(WEIGHT, TOKENS))


@pytest.mark.skipif("cuda" not in extension.PLATFORMS, reason="built without CUDA")
def test_any_machine_exports_the_cuda_kernels():
    loaded = export.deserialize(serialized(layer, WEIGHT, TOKENS, vjp_order=1, platforms=["cuda"]))
    assert {"varlen_attention_qkv", "attention_schedule"} <= handlers(loaded)
    assert "varlen_attention_qkv_backward" in handlers(loaded.vjp())


def test_exemptions_may_be_written_by_hand():
    with pytest.raises(ValueError, match="jax_ops_varlen_attention_qkv"):
        export.export(layer)(WEIGHT, TOKENS)
    targets = set(re.findall(r"custom_call @(\w+)", layer.lower(WEIGHT, TOKENS).as_text()))
    checks = [export.DisabledSafetyCheck.custom_call(target) for target in targets]
    loaded = export.deserialize(export.export(layer, disabled_checks=checks)(WEIGHT, TOKENS).serialize())
    assert_trees_close(loaded.call(WEIGHT, TOKENS), layer(WEIGHT, TOKENS))


LOADER = """
import os, pathlib, sys, jax, jax_ops, numpy as np
os.chdir(sys.argv[1])
loaded, saved = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes())), np.load("inputs.npz")
tokens = jax_ops.Ragged(saved["values"], saved["offsets"], 6)
loss = lambda weight: jax.numpy.sin(loaded.call(weight, tokens).values).sum()
np.save("gradient.npy", jax.grad(loss)(saved["weight"]))
"""


def test_a_fresh_process_needs_only_the_import(tmp_path):
    (tmp_path / "program").write_bytes(serialized(layer, WEIGHT, TOKENS, vjp_order=1))
    np.savez(tmp_path / "inputs.npz", weight=WEIGHT, values=TOKENS.values, offsets=TOKENS.offsets)
    subprocess.run([sys.executable, "-c", LOADER, tmp_path], cwd=Path(__file__).parents[2], check=True)
    assert_trees_close(np.load(tmp_path / "gradient.npy"), with_gradient(layer)(WEIGHT, TOKENS)[0])


def attend(q, cuts):
    return jax_ops.varlen_attention(q, q, q, cuts, max_seq_len_q=6)


def on_heads(mesh):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(UNSHARDED, SPLIT, strict=True)]


UNSHARDED, SPLIT = (d.floats(12, 4, 8), TOKENS.offsets), (P(None, "x"), P())


@pytest.mark.parametrize("style", ["explicit", "shard_map", "replicated", "abstract mesh"])
def test_a_function_on_explicit_axes_stays_sharded(style):
    mesh = mesh_of(AxisType.Explicit)
    function = jax.shard_map(attend, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT[0]) if style == "shard_map" else attend
    gradient = lambda function: jax.jit(jax.grad(lambda *args: jnp.sin(function(*args)).sum()))
    args = jax.device_put(UNSHARDED, NamedSharding(mesh, P())) if style == "replicated" else on_heads(mesh)
    abstract = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.typeof(x).sharding) for x in args]
    examples = abstract if style == "abstract mesh" else args
    function = jax.jit(function, out_shardings=examples[0].sharding)
    loaded = export.deserialize(serialized(function, *examples, vjp_order=1, platforms=["cpu"]))
    with jax.set_mesh(mesh):
        compiled = gradient(loaded.call).lower(*args).compile()
        result = compiled(*args)
    assert "jax_ops_varlen_attention_backward" in compiled.as_text() and "all-gather" not in compiled.as_text()
    assert_trees_close(result, gradient(attend)(*UNSHARDED))


def test_shard_map_makes_auto_axes_exportable():
    mesh = mesh_of(AxisType.Auto)
    function = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT[0]))
    loaded = export.deserialize(serialized(function, *on_heads(mesh), vjp_order=1, platforms=["cpu"]))
    assert "varlen_attention_backward" in handlers(loaded.vjp())
    assert_trees_close(jax.jit(loaded.call)(*on_heads(mesh)), attend(*UNSHARDED))


def test_auto_axes_are_refused_with_the_remedy():
    with pytest.raises(NotImplementedError, match=r"varlen_attention: .*Auto.*Explicit"):
        serialized(jax.jit(attend), *on_heads(mesh_of(AxisType.Auto)), platforms=["cpu"])


def test_symbolic_sizes_are_refused_with_the_remedy():
    q = jax.ShapeDtypeStruct(export.symbolic_shape("tokens, 4, 8"), jnp.float32)
    with pytest.raises(TypeError, match=r"varlen_attention: q has the symbolic shape .* export each shape"):
        serialized(jax.jit(attend), q, TOKENS.offsets)
