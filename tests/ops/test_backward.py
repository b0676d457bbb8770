"""What the backward kernels promise beyond their values, which the contract checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._core import gpus
from jax_ops.ops.linear import post_norm
from jax_ops.ops.linear.add_norm import linear_add_norm
from jax_ops.ops.linear.forward import linear
from tests.ops.cases.attention import level_scores
from tests.ops.cases.norm import dropout
from tests.ops.gradient_oracle import attention_and_gradients
from tests.ops.spec import Draw, offsets
from tests.ops.test_contract import assert_close, assert_fair_yardstick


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
    expected, yardstick = plain_gradients(*map(np.float32, args)), plain_gradients(*args)
    assert_fair_yardstick(yardstick, expected, dtype)
    assert_close(compiled(*args), expected, 2e-5, yardstick)


@pytest.mark.parametrize(
    "dtype, rows, activation, rate",
    [
        ("float32", 70, "gelu", 0.2),
        ("float32", 70, "swiglu", 0),
        pytest.param("bfloat16", 8200, "gelu", 0.2, marks=pytest.mark.gpu),
        pytest.param("float16", 8200, "gelu", 0, marks=pytest.mark.gpu),
    ],
)
def test_the_joined_stretches_of_a_post_norm_block_have_the_gradients_of_plain_jnp(dtype, rows, activation, rate):
    d, size, wide = Draw(dtype, "post norm"), 256, 320
    shapes = [(size, size), (size, size), (wide * (2 if activation == "swiglu" else 1), size), (size, wide)]
    layers = [(d.floats(n, k, scale=k**-0.5), d.floats(n)) for n, k in shapes]
    args = d.floats(rows, size, scale=0.1), d.floats(rows, size), *layers, tuple(d.floats(2, size))
    seeds = d.rng.integers(2**32, size=(2, rows), dtype=np.uint32)
    masks = dropout(np.ones((2, rows, size)), seeds, rate).astype(np.float32)

    def joined(x, first, second, up, down, norm):
        how, own_seeds = {"epsilon": 1e-5, "rate": float(rate)}, seeds if rate else [None, None]
        mixed, x = post_norm.LINEAR_AND_INPUT(x, *first)
        x = post_norm.LINEAR_DROPOUT_ADD_NORM(mixed, *second, x, *norm, own_seeds[0], **how)
        return post_norm.FEED_FORWARD_ADD_NORM(x, *up, *down, *norm, own_seeds[1], activation=activation, **how)

    def plain(x, first, second, up, down, norm):
        apply = lambda x, weight, bias: jnp.inner(x, weight, precision="highest") + bias
        merge = lambda y, mask, x: jax_ops.ref_bert_add_norm((y * mask).astype(x.dtype), x, *norm)
        x = merge(apply(apply(x, *first), *second), masks[0], x)
        sums = apply(x, *up)
        inner = jax.nn.gelu(sums, False) if activation == "gelu" else jax.nn.silu(sums[:, :wide]) * sums[:, wide:]
        return merge(apply(inner, *down), masks[1], x)

    gradients = lambda function: jax.jit(lambda *args: jax.tree.leaves(pull_back(function, *args)))
    compiled = gradients(joined).lower(*args).compile()
    handlers = ["dropout_add_norm_backward" if rate else "bert_add_norm_backward"]
    if rows > 1000 and gpus.common().capability == 90:
        handlers += ["linear_backward_add", "linear_backward_gelu"]
    assert all(f"jax_ops_{name}" in compiled.as_text() for name in handlers)
    expected, yardstick = gradients(plain)(*jax.tree.map(np.float32, args)), gradients(plain)(*args)
    assert_fair_yardstick(yardstick, expected, dtype)
    assert_close(compiled(*args), expected, 2e-5, yardstick)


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
    """With identity matrices as the values and the cotangent, the result and d_v each spell out the weights.

    All scores are zero. Head 0 has the identity as its keys and head 1 as its queries, so that d_q of the one and d_k
    of the other spell out the scores' gradient.
    """
    identity = np.eye(64, dtype=dtype)[:, None].repeat(2, 1)
    q, k = identity.copy(), identity.copy()
    q[:, 0] = k[:, 1] = 0

    @jax.jit
    def weights(key):
        how = {"max_seq_len_q": 64, "scale": 1, "dropout_rate": 0.5, "dropout_key": key, "implementation": "kernel"}
        out, vjp = jax.vjp(lambda *qkv: jax_ops.varlen_attention(*qkv, offsets([64]), **how), q, k, identity)
        d_q, d_k, _ = vjp(jnp.ones_like(out))
        d_scores = jnp.stack([d_q[:, 0], d_k[:, 1].T], axis=1)
        return out.astype(jnp.float32), vjp(identity)[2].T.astype(jnp.float32), d_scores

    forward, backward, d_scores = jax.device_get(weights(jax.random.key(0)))
    assert_close([d_scores], [forward - forward.mean(-1, keepdims=True)], 5e-5)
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
def test_extreme_scores_have_the_right_gradients(level):
    """The saved log-sum-exp is a float32, so at this size the weights come back within a few percent."""
    q, k, v, cuts = level_scores(level)(Draw("bfloat16", "extreme")).arrays
    d_q, d_k, d_v = (np.asarray(x).astype(np.float64) for x in attention_gradients(q, k, v, cuts))
    _, wanted_q, wanted_k, wanted_v = attention_and_gradients(q, k, v, v, scale=1)
    # Column 0 holds the level, so it is judged apart. In d_q it is a sum that cancels, times the keys' level.
    assert_close(
        [d_q[..., 1:], d_k[..., 0], d_k[..., 1:], d_v],
        [wanted_q[..., 1:], wanted_k[..., 0], wanted_k[..., 1:], wanted_v],
        0.03,
    )
    assert abs(d_q[..., 0]).max() < 0.03 * abs(float(k[0, 0, 0])) * abs(wanted_q).max()


@jax.jit
def attention_gradients(q, k, v, cuts):
    how = {"cu_seq_lens_q": cuts, "max_seq_len_q": len(q), "scale": 1, "implementation": "kernel"}
    return pull_back(functools.partial(jax_ops.varlen_attention, **how), v, q, k, v)


@pytest.mark.parametrize("cuts", [[0, 200, -70, 9, 0, 130, 0, 700], [90, 20, 2**31 - 1, -(2**31), 5, 5, 3, 1]])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_wrong_offsets_lead_nowhere_else(dtype, cuts):
    """Offsets past either end must act as that end, or rows from outside the buffer would enter the gradient.

    Out of order, their sequences overlap and the gradient is unspecified. That call is for the sanitizer to watch.
    """
    qkv = Draw(dtype, "wrong").floats(200, 3, 64)
    on_device, in_order = jnp.array(qkv), np.sort(np.int32(cuts))
    jax.block_until_ready(causal_gradient(on_device, np.int32(cuts)))
    np.testing.assert_array_equal(on_device, qkv)
    gradient, expected = (np.float32(causal_gradient(on_device, x)[0]) for x in (in_order, in_order.clip(0, 200)))
    assert np.isfinite(expected).all() and expected.any((1, 2)).all()
    np.testing.assert_array_equal(gradient, expected)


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


@pytest.mark.parametrize("tokens, heads", [(1100, 2), pytest.param(32_768, 12, marks=pytest.mark.gpu)])
def test_long_backward_pass_is_right_and_needs_little_memory(tokens, heads):
    """The queries repeat, which keeps the oracle cheap: to a key, equal queries are one, with their cotangents' sum."""
    d, period = Draw("bfloat16", "long"), 131
    kinds = np.arange(tokens) % period
    q = d.floats(period, heads, 64)[kinds]
    k, v, cotangent = (d.rng.standard_normal(q.shape, np.float32).astype(q.dtype) for _ in range(3))
    qkv = jnp.asarray(np.concatenate([q, k, v], axis=1))

    attend = lambda qkv: jax_ops.varlen_attention_qkv(qkv, offsets([tokens]), max_seq_len=tokens)
    compiled = jax.jit(functools.partial(pull_back, attend)).lower(cotangent, qkv).compile()
    assert "jax_ops_varlen_attention_qkv_backward" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 100e6  # handlers allocate nothing themselves
    d_qkv = np.asarray(compiled(cotangent, qkv)[0])
    assert np.isfinite(d_qkv).all()

    rows = [0, 63, 64, tokens - 1, *d.ints(tokens, 60)]
    for head in ([0], [heads - 1]):
        d_q, d_k, d_v = (x[:, head] for x in np.split(d_qkv, 3, axis=1))
        oracle = functools.partial(attention_and_gradients, k=k[:, head], v=v[:, head], scale=1 / 8)
        sums = np.zeros((period, 1, 64))
        np.add.at(sums, kinds, cotangent[:, head].astype(np.float64))
        wanted_q = oracle(q[rows][:, head], cotangent=cotangent[rows][:, head])[1]
        wanted_k, wanted_v = oracle(q[:period, head], cotangent=sums)[2:]
        assert_close([d_q[rows], d_k, d_v], [wanted_q, wanted_k, wanted_v], 2 * float(jnp.finfo(q.dtype).eps))

    # Each query's weights sum to 1, so with cotangents of 1 each column of d_v sums to the number of queries.
    d_v = np.asarray(compiled(np.ones_like(cotangent), qkv)[0])[:, 2 * heads :]
    np.testing.assert_allclose(d_v.astype(np.float32).sum(0), tokens, rtol=0.01)
