"""What `dot_product_attention` promises beyond the contract."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._core import extension, slow_path
from tests.core.test_sharding import MOVES_DATA
from tests.core.test_transformations import assert_trees_close, mesh_of
from tests.ops.cases.attention_padded import LONG_RUNS, VARIANTS, padded, padded_oracle, runs
from tests.ops.spec import Draw, is_float
from tests.ops.test_contract import assert_close

d = Draw("float32", "dot_product_attention")
Q, K, V = d.floats(2, 7, 4, 16), d.floats(2, 9, 2, 16), d.floats(2, 9, 2, 16)
BACKWARD_KERNEL = "jax_ops_dot_product_attention_backward"


def with_gradients(function):
    """The results, and the gradients of the positional arguments."""

    def run(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return jax.jit(run)


def some_keys(*shape):
    return (d.rng.random(shape) < 0.6) | (np.arange(shape[-1]) == 0)


# In each, every real query sees a key. Where one does not, jax.nn gives the mean of the values.
SHARED_ARGUMENTS = {
    "plain, with a scale": ((Q, K, V), {"scale": 0.4}),
    "causal": ((Q, K, V), {"is_causal": True}),
    "window": ((Q, K, V), {"local_window_size": (1, 3)}),
    "causal window of one number": ((Q, K, V), {"local_window_size": 2, "is_causal": True}),
    "lengths": ((Q, K, V), {"query_seq_lengths": np.int32([7, 3]), "key_value_seq_lengths": np.int32([2, 9])}),
    "lengths past the end": ((Q, K, V), {"query_seq_lengths": np.int32([70, 0]), "is_causal": True}),
    "no batch axis": ((Q[0], K[0], V[0]), {"key_value_seq_lengths": np.int32([4]), "return_residual": True}),
    "bias": ((Q, K, V, d.floats(1, 4, 7, 9)), {"is_causal": True, "return_residual": True}),
    "mask": ((Q, K, V), {"mask": some_keys(2, 1, 1, 9)}),
    "bias and mask of fewer axes": ((Q[0], K[0], V[0], d.floats(9)), {"mask": some_keys(4, 7, 9)}),
}


@pytest.mark.filterwarnings("ignore:.*dense bias or mask")
@pytest.mark.parametrize("case", SHARED_ARGUMENTS)
def test_equals_jax_nn(case):
    arrays, keywords = SHARED_ARGUMENTS[case]
    lowered = with_gradients(functools.partial(jax_ops.dot_product_attention, **keywords)).lower(*arrays)
    assert (BACKWARD_KERNEL in lowered.as_text()) == (len(arrays) == 3 and "mask" not in keywords)
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(functools.partial(jax.nn.dot_product_attention, **keywords))(*arrays)
    results = lowered.compile()(*arrays)
    assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, expected)
    assert_trees_close(results, expected)


@pytest.mark.parametrize("size, dtype", [(128, "bfloat16"), (36, "bfloat16"), (32, "float32")])
def test_every_variant_on_long_segments_cut_by_lengths(size, dtype):
    """The sizes take Hopper to each of its three kinds of kernel. The contract holds the twin to finite differences."""
    layout = {"ids": LONG_RUNS, "lengths_q": [200, 300, 9, 257], "lengths_k": [300, 134, 0, 190]}
    case = padded((4, 300, 2, size), 1, local_window_size=(140, 5), softcap=3.0, **layout, **VARIANTS)
    draw = Draw(dtype, "every variant")
    args = case(draw)
    floats, cotangents = [x for x in args.arrays if is_float(x)], (draw.floats(4, 300, 2, size), draw.floats(4, 300, 2))

    def apply(function, floats, **how):
        floats = iter(floats)
        return args.apply(function, [next(floats) if is_float(x) else x for x in args.arrays], **how)

    @functools.partial(jax.jit, static_argnames="implementation")
    def differentiate(floats, implementation):
        attend = functools.partial(apply, jax_ops.dot_product_attention, implementation=implementation)
        (out, lse), pull_back = jax.vjp(attend, floats)
        return out, lse, *pull_back((cotangents[0].astype(out.dtype), cotangents[1].astype(lse.dtype)))[0]

    with np.errstate(all="ignore"):
        expected = apply(padded_oracle, [x.astype(np.float64) for x in floats])
    with jax.default_device(jax.devices("cpu")[0]):
        expected += differentiate([x.astype(np.float32) for x in floats], "reference")[2:]
    tolerance = 2e-5 if dtype == "float32" else 2 * float(jnp.finfo(dtype).eps)
    assert_close(differentiate(floats, "kernel"), expected, tolerance)


def test_a_residual_has_the_queries_type_and_an_lse_is_float32():
    q = Q.astype(jnp.bfloat16)
    second = lambda **how: jax.eval_shape(functools.partial(jax_ops.dot_product_attention, **how), q, q, q)[1]
    assert (second(return_residual=True).dtype, second(return_lse=True).dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    "ids", [np.int64([2**40, 2**40, 2**41, 0, 2**32, 2**32, 2**40]), np.uint32([9, 9, 8, 0, 7, 7, 9]) << 28]
)
def test_wide_ids_keep_their_runs(ids):
    attend = functools.partial(jax_ops.dot_product_attention, Q[0], Q[1], Q[1], implementation="kernel")
    np.testing.assert_array_equal(attend(segment_ids=ids), attend(segment_ids=[1, 1, 2, 0, 3, 3, 1]))


@pytest.mark.parametrize(
    "implementation, dtype", [("kernel", "float32"), ("kernel", "bfloat16"), ("reference", "float32")]
)
def test_nan_stays_in_its_segment(implementation, dtype):
    ids = runs([(1, 30), (2, 9), (3, 40), (4, 5), (5, 50), (6, 3), (7, 13)])
    clean = [Draw(dtype, name).floats(1, 150, 2, 64) for name in "qkv"]
    spoiled = [x.copy() for x in clean]
    spoiled[0][ids == 2], spoiled[1][ids == 4], spoiled[2][ids == 6] = np.nan, np.nan, np.inf
    attend = with_gradients(
        functools.partial(jax_ops.dot_product_attention, segment_ids=ids, implementation=implementation)
    )
    results, expected = (list(map(np.float32, jax.tree.leaves(attend(*arrays)))) for arrays in (spoiled, clean))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result[ids % 2 == 1], wanted[ids % 2 == 1])
    out, d_q, _, _ = results
    assert not np.isfinite(out[ids % 2 == 0]).any() and not np.isfinite(d_q[ids % 2 == 0]).any()


def test_broadcast_dropout_shares_one_mask():
    same = np.broadcast_to(Q[:1, :, :1], Q.shape)
    dropout = {"dropout_rate": 0.5, "dropout_key": jax.random.key(0), "implementation": "kernel"}

    def distinct_results(broadcast):
        out = jax_ops.dot_product_attention(same, same, same, broadcast_dropout=broadcast, **dropout)
        assert not np.allclose(out, padded_oracle(same, same, same), atol=0.1)
        return len({np.asarray(out[b, :, h]).tobytes() for b in range(2) for h in range(4)})

    assert (distinct_results(True), distinct_results(False)) == (1, 8)


def warnings_of(function, *arrays, platform):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,))
    return sum("dense bias or mask" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "gradient"])
def test_a_dense_mask_warns_once_on_a_gpu(transform):
    def attend(**how):
        return transform(lambda v: jax_ops.dot_product_attention(Q, K, v, mask=some_keys(7, 9), **how).sum())

    slow_path._warn_once.cache_clear()
    assert warnings_of(attend(), V, platform="cpu") == 0
    assert warnings_of(attend(implementation="reference"), V, platform="cuda") == 0
    assert warnings_of(attend(), V, platform="cuda") == 1
    assert warnings_of(attend(is_causal=True), V, platform="cuda") == 0


def every_variant(q, k, v, slopes, relative_bias, sinks, **how):
    tables = {"alibi_slopes": slopes, "relative_bias": relative_bias, "sinks": sinks}
    dropout = {"dropout_rate": 0.2, "dropout_key": jax.random.key(0)}
    return jax_ops.dot_product_attention(q, k, v, is_causal=True, softcap=5.0, **tables, **dropout, **how)


def test_memory_is_linear_on_32768_tokens():
    tokens, heads = jax.ShapeDtypeStruct((1, 32768, 2, 64), jnp.bfloat16), jax.ShapeDtypeStruct((2,), jnp.float32)
    ids = runs([(1, 30000), (2, 2700), (0, 68)])
    attend = with_gradients(functools.partial(every_variant, segment_ids=ids))
    compiled = attend.lower(tokens, tokens, tokens, heads, jax.ShapeDtypeStruct((2, 257), jnp.float32), heads).compile()
    assert BACKWARD_KERNEL in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 << 20  # one bit for each pair is twice that


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("sharded", ["batch", "heads", "both", "both, dense"])
@pytest.mark.filterwarnings("ignore:.*dense bias or mask")
def test_gradients_stay_sharded_and_tables_are_summed_once(sharded, axis_type):
    batch, heads = {"batch": ("x", None), "heads": (None, "x")}.get(sharded, ("x", "y"))
    mesh = mesh_of(*[axis_type] * (2 if batch and heads else 1))
    floats = [(d.floats(4, 6, count, 8), P(batch, None, heads)) for count in (8, 4, 4)]
    floats += [(d.floats(*shape), P(heads)) for shape in [(8,), (8, 3), (8,)]]
    ids = np.sort(d.ints(3, 4, 6)).astype(np.uint32)  # which are numbered anew, to fit int32
    layout = {"segment_ids": ids, "key_value_seq_lengths": np.int32([6, 5, 4, 6])}
    if "dense" in sharded:
        layout["mask"] = some_keys(4, 1, 6, 6)

    @jax.jit
    def run(floats, layout):
        return with_gradients(functools.partial(every_variant, **layout))(*floats)

    expected = run(*jax.device_put(([x for x, _ in floats], layout), jax.devices("cpu")[0]))
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in floats]
    layout = jax.device_put(layout, NamedSharding(mesh, P(batch)))
    with jax.set_mesh(mesh):
        compiled = run.lower(placed, layout).compile()
        out, gradients = compiled(placed, layout)
    assert not MOVES_DATA.search(compiled.as_text())
    assert (BACKWARD_KERNEL in compiled.as_text()) == ("dense" not in sharded)
    assert out.sharding.is_equivalent_to(placed[0].sharding, 4)
    assert_trees_close((out, gradients), expected)


@pytest.mark.skipif("cuda" not in extension.PLATFORMS, reason="built without CUDA")
def test_the_cuda_program_reads_the_operands_in_place():
    q = jax.ShapeDtypeStruct((2, 100, 4, 96), jnp.bfloat16)
    attend = jax.jit(lambda q, ids: jax_ops.dot_product_attention(q, q, q, segment_ids=ids))
    lowered = attend.trace(q, np.ones((2, 100), np.int32)).lower(lowering_platforms=("cuda",))
    assert re.findall(r"stablehlo\.(\w+(?: @\w+)?)", lowered.as_text()) == [
        "custom_call @jax_ops_padded_attention_schedule",
        "custom_call @jax_ops_dot_product_attention",
    ]
