"""What the backward kernels promise beyond their values, which the contract checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops.ops.linear import linear, linear_add_norm
from tests.ops.cases.attention import level_scores
from tests.ops.spec import Draw, offsets
from tests.ops.test_contract import assert_close


def pull_back(function, cotangent, *primals):
    return jax.vjp(function, *primals)[1](cotangent)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_feed_forward_gradients_are_as_exact_as_plain_jnp(dtype):
    """The twins of the linear layers keep float32 cotangents, so the yardstick here rounds where a model would."""
    d, rows, size, wide = Draw(dtype, "feed forward"), 1100, 192, 1056
    weights = [d.floats(wide, size, scale=0.1), d.floats(wide), d.floats(size, wide, scale=0.03), *d.floats(3, size)]
    args = [d.floats(rows, size), d.floats(rows, size), *weights]

    def fused(x, up, up_bias, down, down_bias, *norm):
        how = {"implementation": "kernel" if jax.default_backend() == "cpu" else None}
        return linear_add_norm(linear(x, up, up_bias, activation="gelu", **how), down, down_bias, x, *norm, 1e-5, **how)

    def plain(x, up, up_bias, down, down_bias, *norm):
        dot = functools.partial(jnp.inner, precision="highest")
        hidden = jax.nn.gelu(dot(x, up) + up_bias, approximate=False)
        return jax_ops.ref_bert_add_norm(dot(hidden, down) + down_bias, x, *norm)

    plain_gradients = jax.jit(functools.partial(pull_back, plain))
    compiled = jax.jit(functools.partial(pull_back, fused)).lower(*args).compile()
    assert "jax_ops_gelu_backward" in compiled.as_text() and "jax_ops_bert_add_norm_backward" in compiled.as_text()
    assert_close(compiled(*args), plain_gradients(*map(np.float32, args)), 2e-5, plain_gradients(*args))


def test_gradients_have_the_same_bits_on_every_call():
    d, lengths = Draw("bfloat16", "bits"), [300, 1, 90, 209]
    tables = [d.floats(rows, 256) for rows in (5, 40, 1)]
    ids = [d.ints(len(table), sum(lengths)) for table in tables]

    def layer(tables, weight, slopes):
        x = jax_ops.bert_embedding(*tables, weight, weight, *ids)
        how = {"max_seq_len": 300, "num_kv_heads": 1, "alibi_slopes": slopes}
        heads = jax_ops.varlen_attention_qkv(x.reshape(-1, 4, 64), offsets(lengths), **how)
        return jax_ops.bert_add_norm(jnp.tile(heads.reshape(-1, 128), 2), x, weight, weight)

    args = d.floats(sum(lengths), 256), tables, d.floats(256), np.float32([0.1, 0.01])
    gradients = jax.jit(functools.partial(pull_back, layer))
    assert len({b"".join(x.tobytes() for x in jax.tree.leaves(gradients(*args))) for _ in range(4)}) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dropout_has_one_mask_forward_and_backward(dtype):
    """With identity matrices as the values and the cotangent, the result and d_v each spell out the weights."""
    zeros, identity = np.zeros((64, 2, 64), dtype), np.eye(64, dtype=dtype)[:, None].repeat(2, 1)

    @jax.jit
    def weights(key):
        how = {"max_seq_len_q": 64, "dropout_rate": 0.5, "dropout_key": key, "implementation": "kernel"}
        out, vjp = jax.vjp(lambda v: jax_ops.varlen_attention(zeros, zeros, v, offsets([64]), **how), identity)
        return out.astype(jnp.float32), vjp(identity)[0].T.astype(jnp.float32)

    forward, backward = weights(jax.random.key(0))
    np.testing.assert_allclose(forward, backward, rtol=1e-5)
    np.testing.assert_allclose(np.unique(forward), [0, 2 / 64], rtol=1e-5)
    kept, with_other_key = np.asarray(forward) > 0, np.asarray(weights(jax.random.key(1))[0]) > 0
    for coins in (kept, kept == with_other_key, kept[:, 0] == kept[:, 1], kept[1:] == kept[:-1]):
        assert coins.mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_in_one_sequence_or_in_a_spare_cotangent_stays_there(dtype):
    d, lengths = Draw(dtype, "nan"), [20, 5, 70]
    qkv, cotangent = d.packed(lengths, 3, 64), d.packed(lengths, 1, 64)
    attend = lambda qkv: jax_ops.varlen_attention_qkv(qkv, offsets(lengths), max_seq_len=70, implementation="kernel")
    gradient = jax.jit(functools.partial(pull_back, attend))
    clean = np.float32(gradient(cotangent, qkv)[0])
    qkv[20:25] = np.nan
    spoiled = np.float32(gradient(cotangent, qkv)[0])
    assert np.isfinite(clean).all() and clean[:95].any() and not clean[95:].any()
    np.testing.assert_array_equal(np.delete(spoiled, range(20, 25), 0), np.delete(clean, range(20, 25), 0))


@pytest.mark.parametrize("level", [-1e5, 1e4])
def test_extreme_scores_have_finite_gradients(level):
    """The saved log-sum-exp is a float32, so at this size the weights come back within a few percent."""
    q, k, v, cuts = level_scores(level)(Draw("bfloat16", "extreme")).arrays
    gradients, expected = (attention_gradients(how, q, k, v, cuts) for how in ("kernel", "reference"))
    assert all(jnp.isfinite(gradient).all() for gradient in gradients)
    assert_close(gradients[2:], expected[2:], 0.03)


@functools.partial(jax.jit, static_argnums=0)
def attention_gradients(implementation, q, k, v, cuts):
    how = {"cu_seq_lens_q": cuts, "max_seq_len_q": len(q), "scale": 1, "implementation": implementation}
    return pull_back(functools.partial(jax_ops.varlen_attention, **how), v, q, k, v)


@pytest.mark.parametrize("cuts", [[0, 200, -70, 9, 0, 130, 0, 700], [90, 20, 2**31 - 1, -(2**31), 5, 5, 3, 1]])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_wrong_offsets_lead_nowhere_else(dtype, cuts):
    """The sanitizer watches this one; here, the operands must come through unchanged."""
    qkv = Draw(dtype, "wrong").floats(200, 3, 64)
    on_device = jnp.array(qkv)
    jax.block_until_ready(causal_gradient(on_device, np.int32(cuts)))
    np.testing.assert_array_equal(on_device, qkv)


@jax.jit
def causal_gradient(qkv, cuts):
    attend = lambda qkv: jax_ops.varlen_attention_qkv(qkv, cuts, max_seq_len=9, causal=True, implementation="kernel")
    return pull_back(attend, qkv[:, :1], qkv)


def test_a_bad_id_adds_to_no_row_of_its_table():
    d = Draw("float32", "bad id")
    tables, weight, good = [d.floats(4, 8) for _ in range(3)], d.floats(8), np.int32([0, 1, 2])
    embed = lambda ids, tokens: jax_ops.bert_embedding(tokens, *tables[1:], weight, weight, ids, good, good)
    gradient = jax.jit(lambda ids: pull_back(functools.partial(embed, ids), tables[1][:3], tables[0])[0])
    np.testing.assert_array_equal(gradient(np.int32([-1, 1, 4])), gradient(good) * (np.arange(4) == 1)[:, None])


@pytest.mark.gpu
def test_backward_pass_of_32768_tokens_needs_little_memory():
    tokens, heads = 32_768, 12
    qkv = jax.random.normal(jax.random.key(0), (tokens, 3 * heads, 64), jnp.bfloat16)
    attend = lambda qkv: jax_ops.varlen_attention_qkv(qkv, offsets([tokens]), max_seq_len=tokens)
    cotangent = jnp.ones((tokens, heads, 64), jnp.bfloat16)
    compiled = jax.jit(functools.partial(pull_back, attend)).lower(cotangent, qkv).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100e6  # handlers allocate nothing themselves
    (d_qkv,) = compiled(cotangent, qkv)
    assert jnp.isfinite(d_qkv).all()
    # Each query's weights sum to 1, so each column of d_v sums to the number of queries.
    np.testing.assert_allclose(d_qkv[:, 2 * heads :].sum(0, jnp.float32), tokens, rtol=0.01)
