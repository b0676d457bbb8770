"""The factory's hardest combinations, on add-norm: a backward kernel under jvp, vmap and meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops

RNG = np.random.default_rng(0)
X, RESIDUAL = RNG.standard_normal((2, 8, 4, 16), np.float32)
WEIGHT, BIAS = RNG.standard_normal((2, 16), np.float32)
ARGS = (X, RESIDUAL, WEIGHT, BIAS)
kernel = functools.partial(jax_ops.bert_add_norm, implementation="kernel")


def loss(op):
    return lambda *args: jnp.sin(op(*args)).sum()


def gradients(op):
    return jax.grad(loss(op), (0, 1, 2, 3))


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=1e-4), actual, expected)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(gradients, id="grad"),
        pytest.param(lambda op: jax.vmap(gradients(op), (0, 0, None, None)), id="vmap of grad"),
        pytest.param(
            lambda op: gradients(jax.vmap(jax.vmap(op, (0, 0, None, None)), (1, 1, None, None))), id="grad of vmap"
        ),
        pytest.param(lambda op: gradients(jax.checkpoint(op)), id="checkpoint"),
        pytest.param(lambda op: jax.hessian(loss(op), 2), id="forward over reverse"),
        pytest.param(lambda op: jax.jacrev(jax.grad(loss(op), 2), 2), id="reverse over reverse"),
        pytest.param(lambda op: jax.jacrev(jax.jacfwd(loss(op), 2), 2), id="reverse over forward"),
        pytest.param(
            lambda op: gradients(lambda x, *rest: jax.lax.scan(lambda h, _: (op(h, *rest), None), x, length=2)[0]),
            id="scan",
        ),
    ],
)
def test_composes_like_the_twin(transform):
    assert_trees_close(jax.jit(transform(kernel))(*ARGS), jax.jit(transform(jax_ops.ref_bert_add_norm))(*ARGS))


def test_eager_derivatives():
    assert_trees_close(gradients(kernel)(*ARGS), gradients(jax_ops.ref_bert_add_norm)(*ARGS))
    assert_trees_close(jax.jvp(kernel, ARGS, ARGS), jax.jvp(jax_ops.ref_bert_add_norm, ARGS, ARGS))


def test_vmap_over_rows_is_one_call():
    text = jax.jit(jax.vmap(kernel, (1, None, None, None))).lower(X, RESIDUAL[:, 0], WEIGHT, BIAS).as_text()
    assert text.count("custom_call @jax_ops_bert_add_norm") == 1
    assert "while" not in text


def mesh_of(*axis_types):
    shape = (4,) if len(axis_types) == 1 else (2, 2)
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], axis_types, devices=jax.devices("cpu"))


def placed(mesh, rows):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(ARGS, (rows, rows, P(), P()), strict=True)]


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map", "auto vmap", "explicit vmap", "two axes"])
def test_rows_stay_sharded(style, implementation):
    op = functools.partial(jax_ops.bert_add_norm, implementation=implementation)
    kind = AxisType.Explicit if "explicit" in style else AxisType.Auto
    mesh, rows = (mesh_of(kind, kind), P("x", "y")) if style == "two axes" else (mesh_of(kind), P("x"))
    if style == "shard_map":
        op = jax.shard_map(op, mesh=mesh, in_specs=(rows, rows, P(), P()), out_specs=rows)
    if "vmap" in style:
        op = jax.vmap(op, (0, 0, None, None))
    args = placed(mesh, rows)
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda *args: (op(*args), gradients(op)(*args))).lower(*args).compile()
        out, grads = compiled(*args)
    assert "all-gather" not in compiled.as_text()
    assert ("jax_ops_bert_add_norm_backward" in compiled.as_text()) == (implementation == "kernel")
    assert out.sharding.is_equivalent_to(args[0].sharding, 3)
    assert_trees_close((out, grads), (jax_ops.ref_bert_add_norm(*ARGS), gradients(jax_ops.ref_bert_add_norm)(*ARGS)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("x"), P(None, None, "x")], ids=["rows", "the normalised axis"])
def test_eager_call_on_sharded_arrays(kind, spec):
    assert_trees_close(kernel(*placed(mesh_of(kind), spec)), jax_ops.ref_bert_add_norm(*ARGS))


def test_partly_manual_mesh():
    mesh = mesh_of(AxisType.Auto, AxisType.Auto)
    op = jax.shard_map(kernel, mesh=mesh, in_specs=(P("x"), P("x"), P(), P()), out_specs=P("x"), axis_names={"x"})
    assert_trees_close(jax.jit(op)(*placed(mesh, P("x", None, "y"))), jax_ops.ref_bert_add_norm(*ARGS))
