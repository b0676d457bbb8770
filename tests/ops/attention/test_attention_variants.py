"""Each variant of attention, and each instance of its kernels, against the float64 oracle: results and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.ops import test_contract as contract
from tests.ops.attention.attention_problem import Problem
from tests.ops.cases import decode
from tests.ops.cases.attention import DROPOUT
from tests.ops.spec import Args, Draw

HALVES = ("float16", "bfloat16")

# More than two tiles of 128, one off a tile, fewer keys than queries and more, and either side empty.
QUERIES, KEYS = [257, 0, 65, 3, 127], [321, 4, 63, 0, 129]

EVERYTHING = {"local_window_size": (150, 70), "softcap": 4.0, "alibi": True, "radius": 90, "sinks": True, "lse": True}
VARIANTS = {
    "window": {"local_window_size": (70, 9)},
    "window of one key": {"local_window_size": 0, "sinks": True},
    "causal window": {"local_window_size": 64, "causal": True, "lse": True},
    "softcap": {"softcap": 1.5},
    "softcap that barely acts": {"softcap": 50.0, "lse": True},
    "bias": {"radius": 8},
    "bias of one entry": {"radius": 0, "lse": True},
    "bias wider than any sequence": {"radius": 400, "causal": True},
    "sinks": {"sinks": True},
    "lse": {"lse": True},
    "lse and dropout": {"lse": True, "sinks": True, **DROPOUT},
    "negative scale": {"scale": -0.1, "softcap": 3.0, "radius": 20, "alibi": True},
    "scale of zero": {"scale": 0.0, "radius": 20, "sinks": True},
    "everything": {**EVERYTHING, "causal": True, **DROPOUT},
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name, dtype):
    Problem.draw(Draw(dtype, name), QUERIES, KEYS, 4, 2, 32, **VARIANTS[name]).check_kernels()


@pytest.mark.parametrize("name", VARIANTS)
def test_twin_sees_the_variant(name):
    problem = Problem.draw(Draw("float32", name), [70, 0, 9, 3], [100, 4, 6, 0], 4, 2, 8, **VARIANTS[name])
    twin = jax.jit(functools.partial(problem.differentiate, implementation="reference"))
    with jax.default_device(jax.devices("cpu")[0]):  # it is the same code on every device
        problem.assert_right(twin(problem.floats, problem.d_out, problem.d_lse))


# The tensor-core kernels have an instance for each padded head size and type, and on Hopper one for plain scores
# and one for all others. Hopper takes only multiples of 8, and heads over 256 take the exact kernels.
KINDS = {"plain": {"local_window_size": (150, 70), "sinks": True, "lse": True}, "general": EVERYTHING | DROPOUT}
ALIGNED_SIZES = (24, 40, 96, 160, 256)
INSTANCES = [
    *((size, kind, dtype) for size in ALIGNED_SIZES for kind in KINDS for dtype in HALVES),
    *((size, *pair) for size in (20, 100, 250) for pair in zip(KINDS, HALVES, strict=True)),
    (264, "general", "bfloat16"),
    (100, "general", "float32"),
]


@pytest.mark.parametrize("size, kind, dtype", INSTANCES)
def test_head_size(size, kind, dtype):
    """The fused form, in which a head that is read too far runs into another, takes one of the types."""
    keys = None if dtype == "bfloat16" else KEYS
    Problem.draw(Draw(dtype, f"{size} {kind}"), QUERIES, keys, 4, 2, size, **KINDS[kind]).check_kernels()


def test_tables_of_the_operands_type():
    problem = Problem.draw(Draw("bfloat16", "tables"), QUERIES, KEYS, 4, 2, 64, **EVERYTHING)
    problem.floats = {name: x.astype("bfloat16") for name, x in problem.floats.items()}
    problem.check_kernels()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sinks", [False, True], ids=["no sinks", "sinks"])
def test_rows_whose_keys_are_all_hidden(sinks, dtype):
    """By the window, or by a bias of -inf: in head 0 everywhere, and in head 1 for all but the query's own key."""
    how = {"local_window_size": (80, 0), "radius": 1, "sinks": sinks, "lse": True}
    problem = Problem.draw(Draw(dtype, "hidden"), [200, 70], [130, 200], 3, 1, 64, **how)
    problem.floats["relative_bias"][0] = problem.floats["relative_bias"][1, 0] = -np.inf
    if sinks:
        problem.floats["sinks"][1] = -np.inf
    problem.d_lse[problem.expected()["lse"] == -np.inf] = np.nan  # as the derivative of a merge may be
    results = problem.check_kernels()
    for name in ("out", "q"):
        assert not results[name][:70].any() and not results[name][:, 0].any() and results[name][70:270, 2].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no sequences", "empty sequences"])
def test_only_spare_rows(lengths, dtype):
    Problem.draw(Draw(dtype, "spare"), lengths, lengths, 2, 1, 64, **EVERYTHING).check_kernels()


def at_level(d, level, *lengths):
    """Every score lies within a few units of `level`, and is exact in float32. Of three sinks, one lies there too."""
    problem = Problem.draw(d, *lengths, 3, 1, 32, scale=1.0, lse=True)
    q, k = problem.floats["q"], problem.floats["k"]
    q[:], k[:] = 0, 0
    q[..., 0], k[..., 0], q[..., 1], k[..., 1] = 256, level / 256, 1, d.ints(4, len(k), 1)
    level = 256 * float(k[0, 0, 0])
    problem.floats |= {"relative_bias": np.float32(d.ints(3, 3, 9)), "sinks": level + np.float32([6, -200, 200])}
    return problem


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("level", [-1e5, 1e4])
def test_extreme_scores_with_tables(level, dtype):
    """The saved lse is a float32, so at this size the weights come back within a few percent."""
    problem = at_level(Draw(dtype, "extreme"), level, [70], [140])
    problem.keywords["local_window_size"] = 50
    results = jax.device_get(jax.jit(problem.differentiate)(problem.floats, problem.d_out, problem.d_lse))
    problem.assert_right(results, allowed=0.03)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softcap_far_below_the_scores(dtype):
    """tanh must saturate, where a quotient of exponentials would overflow."""
    problem = at_level(Draw(dtype, "saturated"), 1e4, [70], [140])
    problem.floats["k"][::2] *= -1
    problem.floats["sinks"] = np.float32([5, 0, -5])
    problem.keywords["softcap"] = 2.0
    problem.check_kernels()


RISING = {"plain": {}, "softcap": {"softcap": 50.0}, "slopes": {"alibi": True, "causal": True}}


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("name", RISING)
def test_scores_that_rise_along_the_keys(name, size):
    """The GPU's softmax keeps its first maximum while it can. Each rise here would overflow a float16 weight."""
    problem = Problem.draw(Draw("float16", "rising"), [150, 40], [600, 300], 3, 3, size, scale=1 / 8, **RISING[name])
    problem.floats["q"] /= size / 16
    problem.floats["q"][:190, :, 0] = 8 * 13
    problem.floats["k"][:900, :, 0] = np.r_[np.arange(600) // 200, 2 - np.arange(300) // 100][:, None]
    problem.check_kernels(allowed=0.02)


def check_decoding(args):
    spec = next(spec for spec in decode.SPECS if spec.op is jax_ops.decode_attention)
    lowered = jax.jit(contract.bound(spec, args, "kernel")).lower(*args.arrays)
    assert contract.calls_handler(spec, lowered)
    compiled = lowered.compile()
    results = compiled(*args.arrays)
    allowed = spec.tolerance if results[0].dtype == np.float32 else float(jnp.finfo(results[0].dtype).eps)
    contract.assert_close(results, contract.oracle(spec, args, args.arrays), allowed)
    assert np.asarray(compiled(*args.arrays)[0]).tobytes() == np.asarray(results[0]).tobytes()


# One split and several, with a window that starts at key 0, at key 1, and deep in the cache.
CACHED = [1, 0, 17, 256, 257, 301, 302, 700]
DECODING = {
    "window": {"local_window_size": (300, 5)},
    "window of one key": {"local_window_size": 0},
    "softcap": {"softcap": 1.5},
    "bias": {"radius": 40},
    "sinks": {"sinks": True},
    "everything": {"local_window_size": 300, "softcap": 2.0, "alibi": True, "radius": 40, "sinks": True},
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", DECODING)
def test_decoding_variant(name, dtype):
    check_decoding(decode.cached(CACHED, 700, 18, 2, 64, **DECODING[name])(Draw(dtype, name)))


@pytest.mark.parametrize("size", [8, 20, 32, 40, 96, 128, 160, 256, 264])
def test_decoding_head_size(size):
    check_decoding(decode.cached(CACHED, 700, 6, 2, size, **DECODING["everything"])(Draw("bfloat16", "size")))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_decoding_reads_no_key_before_its_window(dtype):
    """A cache may have given those rows up."""
    args = decode.cached(CACHED, 700, 2, 1, 64, local_window_size=300)(Draw(dtype, "given up"))
    attend = jax.jit(lambda *arrays: args.apply(jax_ops.decode_attention, arrays, implementation="kernel"))
    q, k, v, lengths = args.arrays
    expected = np.float32(attend(q, k, v, lengths))
    before = np.arange(700) < lengths[:, None] - 301
    k[before] = v[before] = np.nan
    assert np.isfinite(expected).all() and before.any()
    np.testing.assert_array_equal(np.float32(attend(q, k, v, lengths)), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("level", [-1e5, 1e4])
def test_decoding_extreme_scores_with_tables(level, dtype):
    floats = at_level(Draw(dtype, "extreme"), level, [3], [3 * 600]).floats
    q, k, v = floats.pop("q")[:3], *(floats.pop(name)[:1800].reshape(3, 600, 1, 32) for name in "kv")
    floats["relative_bias"][1, 0] = -np.inf  # so that whole splits see no key
    check_decoding(Args(q, k, v, np.int32([600, 9, 0]), scale=1.0, **floats))
