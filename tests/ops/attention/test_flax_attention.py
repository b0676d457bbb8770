"""`flax_attention` in Flax's own layers gives what they give without it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_ops
from jax_ops import Segments, flax_attention
from tests.core.test_transformations import assert_trees_close
from tests.ops.cases.attention_padded import padded_oracle, runs
from tests.ops.spec import Draw

pytestmark = pytest.mark.filterwarnings("ignore:.*dense bias or mask")

d = Draw("float32", "flax")
X = d.floats(2, 9, 16)
IDS = runs([(1, 4), (2, 1), (3, 4)], [(1, 2), (2, 7)])
SAME_DOCUMENT = np.float32(IDS[:, None, :, None] == IDS[:, None, None, :])  # in floats, as Flax makes its masks


def stacked(x):
    return np.stack([x, x[::-1], x])


@pytest.fixture(autouse=True)
def full_float32():
    with jax.default_matmul_precision("highest"):
        yield


def nnx_layer(**settings):
    """The layer as a function of its input and of the keywords of a call."""
    layer = nnx.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0), **settings)

    def call(x, key=None, **how):
        return layer(x, rngs=None if key is None else nnx.Rngs(dropout=key), **how)

    return call


def linen_layer(**settings):
    weights = linen.MultiHeadDotProductAttention(4).init(jax.random.key(0), X)
    layer = linen.MultiHeadDotProductAttention(4, **settings)
    return lambda x, key=None, **how: layer.apply(weights, x, dropout_rng=key, **how)


each_layer = pytest.mark.parametrize("make_layer", [nnx_layer, linen_layer], ids=["nnx", "linen"])


def with_gradient(layer):
    def loss(x, mask):
        out = layer(x, mask=mask)
        return jnp.sin(out).sum(), out

    return jax.jit(jax.grad(loss, has_aux=True))


# {name: the input, our mask, and Flax's}
MASKS = {
    "none": (X, None, None),
    "causal segments": (X, Segments(IDS, causal=True), np.tril(SAME_DOCUMENT)),
    "segments on two batch axes": (stacked(X), Segments(stacked(IDS)), stacked(SAME_DOCUMENT)),
    "segments on no batch axis": (X[0], Segments(IDS[0]), SAME_DOCUMENT[0]),
    "dense on two batch axes": (stacked(X), SAME_DOCUMENT, np.stack([SAME_DOCUMENT] * 3)),
}


@each_layer
@pytest.mark.parametrize("case", MASKS)
def test_one_line_changed_gives_the_same_numbers(make_layer, case):
    x, our_mask, their_mask = MASKS[case]
    lowered = with_gradient(make_layer(attention_fn=flax_attention)).lower(x, our_mask)
    assert ("jax_ops_dot_product_attention_backward" in lowered.as_text()) == ("dense" not in case)
    assert_trees_close(lowered.compile()(x, our_mask), with_gradient(make_layer())(x, their_mask))


def test_grouped_heads_and_the_layers_own_causality():
    ours, theirs = nnx_layer(num_kv_heads=2, attention_fn=flax_attention), nnx_layer(num_kv_heads=2)
    assert_trees_close(ours(X, mask=Segments(IDS), is_causal=True), theirs(X, mask=SAME_DOCUMENT, is_causal=True))


def test_decoding_takes_the_mask_that_the_layer_makes():
    layer = nnx.MultiHeadAttention(4, 16, decode=True, rngs=nnx.Rngs(0), attention_fn=flax_attention)
    layer.init_cache(X.shape)
    steps = jnp.concatenate([layer(X[:, i : i + 1]) for i in range(3)], axis=1)
    assert_trees_close(steps, nnx_layer()(X[:, :3], mask=np.tri(3)))
    with pytest.raises(AttributeError, match=r"Segments .* decode=True"):
        layer(X[:, :1], mask=Segments(IDS))


@pytest.mark.parametrize(
    "name, value", {"local_window_size": 2, "alibi_slopes": d.floats(4), "relative_bias": d.floats(4, 3)}.items()
)
def test_decoding_refuses_variants_that_need_the_position(name, value):
    attention_fn = functools.partial(flax_attention, **{name: value})
    layer = nnx.MultiHeadAttention(4, 16, decode=True, rngs=nnx.Rngs(0), attention_fn=attention_fn)
    layer.init_cache(X.shape)
    with pytest.raises(NotImplementedError, match=f"{name} .* decode=True"):
        layer(X[:, :1])


@each_layer
def test_dropout_follows_the_layer(make_layer):
    twins, key = np.stack([X[0], X[0]]), jax.random.key(1)

    def run(key=key, deterministic=False, **settings):
        layer = make_layer(attention_fn=flax_attention, dropout_rate=0.5, **settings)
        return np.asarray(layer(twins, key, deterministic=deterministic))

    differ = lambda a, b: not np.allclose(a, b, atol=1e-3)
    plain, shared = make_layer()(twins), run()
    assert_trees_close(run(deterministic=True), plain)
    assert differ(shared, plain) and differ(shared, run(jax.random.key(2))) and not differ(shared, run())
    assert not differ(*shared) and differ(*run(broadcast_dropout=False))


def test_variants_and_a_bias_pass_through():
    q, bias, variant = d.floats(2, 9, 2, 8), d.floats(2, 9, 9), {"scale": 0.7, "softcap": 1.0, "local_window_size": 2}
    variant |= {"alibi_slopes": d.floats(2), "relative_bias": d.floats(2, 3), "sinks": d.floats(2)}
    assert_trees_close(flax_attention(q, q, q, bias, **variant), padded_oracle(q, q, q, bias, **variant))
    # linen passes only the arguments that it finds in the signature.
    windowed = linen_layer(attention_fn=functools.partial(flax_attention, local_window_size=(2, 0)))
    assert_trees_close(windowed(X, mask=Segments(IDS)), linen_layer()(X, mask=np.triu(np.tril(SAME_DOCUMENT), -2)))


@pytest.mark.parametrize("dtype, expected", [(None, jnp.float32), (jnp.float16, jnp.float16)])
def test_types_are_promoted_as_in_flax(dtype, expected):
    q = d.floats(2, 9, 2, 8)
    attend = functools.partial(flax_attention, dtype=dtype)
    assert jax.eval_shape(attend, q.astype(jnp.bfloat16), q, q).dtype == expected


@each_layer
def test_weights_cannot_be_sown(make_layer):
    with pytest.raises(NotImplementedError, match="sow_weights"):
        make_layer(attention_fn=flax_attention)(X, sow_weights=True)


def test_other_products_are_refused():
    einsums = dict.fromkeys(["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"], lambda: jnp.einsum)
    with pytest.raises(NotImplementedError, match="qk_attn_weights_einsum_cls"):
        linen_layer(attention_fn=flax_attention, **einsums)(X)


@pytest.mark.parametrize(
    "x, mask, message",
    [
        (X, Segments(IDS[0]), r"Segments.ids must have the queries' batch axes \(2,\)"),
        (X, Segments(IDS[:, :5]), "segment_ids must have shape"),
        (stacked(X), np.ones((5, 1, 9, 9)), "mask must broadcast"),
    ],
)
def test_a_wrong_mask_is_named(x, mask, message):
    with pytest.raises(ValueError, match=message):
        nnx_layer(attention_fn=flax_attention)(x, mask=mask)


def test_segments_survive_export():
    layer, mask = linen_layer(attention_fn=flax_attention), Segments(IDS, causal=True)
    function = jax.jit(lambda x, mask: layer(x, mask=mask))
    exported = jax.export.export(function, disabled_checks=jax_ops.export_exemptions())(X, mask)
    assert_trees_close(jax.export.deserialize(exported.serialize()).call(X, mask), function(X, mask))
