"""What the variants of attention promise beyond one call's values: merging, mapping and memory."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.attention.attention_oracle import TABLES
from tests.ops.attention.attention_problem import Problem
from tests.ops.attention.test_attention_variants import check_decoding
from tests.ops.cases import decode
from tests.ops.cases.attention import DROPOUT, EVERY_TABLE
from tests.ops.spec import FLOATS, Draw


def random_variant(d):
    below = lambda limit: int(limit ** d.rng.random()) - 1  # small as often as large
    choices = {
        "local_window_size": (below(300), below(300)),
        "softcap": d.rng.uniform(1, 20),
        "alibi": True,
        "radius": below(300),
        "sinks": True,
    }
    return {name: value for name, value in choices.items() if d.rng.random() < 0.5}


def random_heads(d):
    kv_heads, group, step = (int(d.rng.choice(options)) for options in ([1, 2], [2, 3], [1, 8, 8]))
    return kv_heads * group, kv_heads, step * int(d.rng.integers(8 // step, 136 // step))


@pytest.mark.parametrize("seed", range(18))
def test_random_variant(seed):
    d = Draw(FLOATS[seed % 3], f"random {seed}")
    queries, keys = ((d.ints(300, 4) >> d.ints(4, 4)).tolist() for _ in range(2))
    causal, lse, dropout, fused = (d.rng.random(4) < 0.4).tolist()
    how = random_variant(d) | {"causal": causal, "lse": lse} | (DROPOUT if dropout else {})
    Problem.draw(d, queries, None if fused else keys, *random_heads(d), **how).check_kernels()


@pytest.mark.parametrize("seed", range(9))
def test_random_decoding_variant(seed):
    d = Draw(FLOATS[seed % 3], f"random {seed}")
    check_decoding(decode.cached(d.ints(900, 4).tolist(), 900, *random_heads(d), **random_variant(d))(d))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_results_over_parts_of_the_keys_merge_by_their_lse(dtype):
    """The sinks go with one part. The other has no keys for the second sequence."""
    whole = Problem.draw(Draw(dtype, "merge"), [70, 5], [200, 9], 4, 2, 64, softcap=5.0, sinks=True, lse=True)

    def merged(floats):
        def part(rows, lengths, **sinks):
            own = {"q": floats["q"], "k": floats["k"][rows], "v": floats["v"][rows], **sinks}
            return dataclasses.replace(whole, lengths_k=lengths).attend(own)

        parts = part(slice(65), [65, 0]), part(slice(65, None), [135, 9], sinks=floats["sinks"])
        outs, lses = (jnp.stack(arrays) for arrays in zip(*parts, strict=True))
        lse = jax.nn.logsumexp(lses, axis=0)
        out = (jnp.exp(lses - lse)[..., None] * outs).sum(0).astype(dtype)
        return out.at[75:].set(0), lse  # the spare rows' shares are 0 / 0

    @jax.jit
    def differentiate(floats):
        (out, lse), pull_back = jax.vjp(merged, floats)
        return {"out": out, "lse": lse, **pull_back((whole.d_out, whole.d_lse))[0]}

    whole.assert_right(differentiate(whole.floats))


@pytest.mark.parametrize("table", TABLES)
def test_vmap_over_one_table(table):
    d = Draw("float32", table)
    problem = Problem.draw(d, [9, 0, 4], [12, 3, 2], 4, 2, 8, local_window_size=4, lse=True, **EVERY_TABLE)
    versions = np.stack([problem.floats[table] * factor for factor in (1, -0.5, 2)], axis=1)
    differentiate = lambda x: problem.differentiate(problem.floats | {table: x}, problem.d_out, problem.d_lse)
    results = jax.device_get(jax.jit(jax.vmap(differentiate, 1))(versions))
    for i in range(3):
        alone = dataclasses.replace(problem, floats=problem.floats | {table: versions[:, i]})
        alone.assert_right({name: x[i] for name, x in results.items()})


def test_on_the_cpu_the_rounded_result_does_not_reach_the_tables():
    """Both ends of a bias take many keys' weight, and a bias of one entry takes all but the sink's."""
    problem = Problem.draw(Draw("bfloat16", "rounded"), [200], [200], 4, 2, 64, radius=0, sinks=True)
    with jax.default_device(jax.devices("cpu")[0]):
        results, expected = problem.check_kernels(), problem.expected()
    for name in ("relative_bias", "sinks"):
        np.testing.assert_allclose(results[name], expected[name], rtol=0, atol=1e-3 * abs(expected[name]).max())


LONG_VARIANTS = {
    "window": {"local_window_size": (100, 30)},
    "softcap": {"softcap": 5.0},
    "bias": {"radius": 32_767},
    "sinks and lse": {"sinks": True, "lse": True},
    "everything": {"causal": True, "softcap": 5.0, "alibi": True, "radius": 128, "sinks": True, "lse": True, **DROPOUT},
}


@pytest.mark.parametrize("name", LONG_VARIANTS)
def test_memory_is_linear_at_32768_tokens(name):
    """One bit for each pair of one head would be 134 MB. Handlers allocate nothing on a GPU."""
    problem = Problem.draw(Draw("bfloat16", name), [32_768], [32_768], 2, 1, 8, **LONG_VARIANTS[name])

    def both(floats, *cotangents):
        return problem.attend(floats, None), problem.differentiate(floats, *cotangents, None)

    compiled = jax.jit(both).lower(problem.floats, problem.d_out, problem.d_lse).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50e6


@pytest.mark.parametrize("window", [(100, 30), pytest.param(None, marks=pytest.mark.gpu)], ids=["window", "full"])
def test_variants_are_right_at_32768_tokens(window):
    """Only the last queries have cotangents, so that the oracle can do without the others."""
    tokens, last = 32_768, 130
    how = {"local_window_size": window, "softcap": 8.0, "radius": 128, "sinks": True, "lse": True}
    problem = Problem.draw(Draw("bfloat16", "long"), [tokens], None, 2, 1, 64, **how)
    problem.d_out[: tokens - last] = problem.d_lse[: tokens - last] = 0
    results = jax.device_get(jax.jit(problem.differentiate)(problem.floats, problem.d_out, problem.d_lse))
    assert np.isfinite(results["out"]).all() and not results["q"][: tokens - last].any()

    rows = slice(tokens - last, None)
    floats = problem.floats | {"q": problem.floats["q"][rows]}
    end = Problem(floats, [last], [tokens], problem.keywords, problem.d_out[rows], problem.d_lse[rows])
    end.assert_right(results | {name: results[name][rows] for name in ("out", "lse", "q")})
