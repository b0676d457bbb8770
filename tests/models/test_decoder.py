import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_ops import Ragged
from jax_ops.models import Bloom, Gpt2, Llama
from tests.fixtures.decoder_files import FAMILIES, FOLDER, arrays, column, copy, module

CLASSES = {"gpt2": Gpt2, "llama": Llama, "bloom": Bloom}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def packed(family):
    """Three sequences, then spare rows that hold ids outside the vocabulary."""
    ids = Ragged.from_list(column(family, "ids")[:3], capacity=40)
    return Ragged(jnp.where(ids.segment_ids < 3, ids.values, 9999), ids.offsets, ids.max_len)


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_and_logits_equal_transformers(family):
    run = jax.jit(lambda model, ids: (hidden := model(ids), model.logits(hidden)))
    (hidden, logits), expected = run(module(family), packed(family)), arrays(family)
    total = len(expected["hidden"])
    assert_close(hidden.values[:total], expected["hidden"])
    assert_close(logits.values[: len(expected["logits"])], expected["logits"])
    assert not np.any(hidden.values[total:]) and not np.any(logits.values[total:])


@pytest.mark.parametrize("family", FAMILIES)
def test_soft_prompts_equal_transformers_packed_and_padded_on_either_side(family):
    sequences, expected = column(family, "ids")[:3], arrays(family)
    padded = np.full((3, 24), -7)
    for row, start in enumerate([0, 23, 1]):
        padded[row, start : start + len(sequences[row])] = sequences[row]

    @jax.jit
    def run(model, ids, padded, soft):
        return model(ids, soft_prompt=soft), model(padded, attention_mask=padded >= 0, soft_prompt=soft)

    hidden, padded_hidden = run(module(family), packed(family), padded, expected["soft_prompt"])
    assert_close(np.concatenate(hidden.to_list()), expected["soft_hidden"])
    real = np.pad(padded >= 0, [(0, 0), (2, 0)], constant_values=True)
    assert_close(np.asarray(padded_hidden)[real], expected["soft_hidden"])
    assert not np.asarray(padded_hidden)[~real].any()


def test_gradient_of_a_soft_prompt_equals_finite_differences():
    model, ids, soft = module("llama"), packed("llama"), arrays("llama")["soft_prompt"][0]
    loss = jax.jit(jax.value_and_grad(lambda soft: model.logits(model(ids, soft_prompt=soft)).values[:, 5].sum()))
    direction = np.random.default_rng(0).standard_normal(soft.shape, np.float32)
    slope = (loss(soft + 1e-3 * direction)[0] - loss(soft - 1e-3 * direction)[0]) / 2e-3
    assert np.vdot(loss(soft)[1], direction) == pytest.approx(float(slope), rel=0.01)


def test_a_soft_prompt_of_real_embeddings_generates_like_their_tokens():
    model, prompts = module("gpt2"), [ids for ids in column("gpt2", "ids") if len(ids) > 2]
    soft = np.asarray(model.tokens[...])[np.array([ids[:2] for ids in prompts])]
    expected = [new for ids, new in zip(column("gpt2", "ids"), column("gpt2", "greedy"), strict=True) if len(ids) > 2]
    assert model.generate([ids[2:] for ids in prompts], 12, soft_prompt=soft) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_saves_what_transformers_wrote(family, tmp_path):
    module(family).save_pretrained(tmp_path)
    np.testing.assert_equal(*(load_file(folder / "model.safetensors") for folder in (tmp_path, FOLDER / family)))
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((tmp_path / name).read_bytes()) == json.loads((FOLDER / family / name).read_bytes())


@pytest.mark.parametrize("family", FAMILIES)
def test_new_model_has_the_shapes_of_a_trained_one(family):
    config = json.loads((FOLDER / family / "config.json").read_text())
    new = nnx.eval_shape(lambda: CLASSES[family](config, rngs=nnx.Rngs(0), dtype="bfloat16"))
    assert [x.shape for x in jax.tree.leaves(new)] == [x.shape for x in jax.tree.leaves(module(family))]


def rewritten(family, folder, change):
    save_file(change(load_file(copy(family, folder) / "model.safetensors")), folder / "model.safetensors")
    return CLASSES[family].from_pretrained(folder)


def test_reads_old_gpt2_files_with_no_prefix_a_mask_and_a_tied_copy(tmp_path):
    def change(tensors):
        extras = {"h.0.attn.bias": np.ones((1, 1, 4, 4), "f4"), "lm_head.weight": tensors["transformer.wte.weight"]}
        return {name.removeprefix("transformer."): array for name, array in tensors.items()} | extras

    leaves = lambda model: [np.asarray(x) for x in jax.tree.leaves(model)]
    np.testing.assert_equal(leaves(rewritten("gpt2", tmp_path, change)), leaves(module("gpt2")))


def test_an_output_matrix_of_its_own_overrules_tying(tmp_path):
    model = rewritten("gpt2", tmp_path, lambda tensors: tensors | {"lm_head.weight": np.ones((258, 32), "f4")})
    assert_close(model.logits(jnp.ones((1, 32))), np.full((1, 258), 32))


@pytest.mark.parametrize(
    "family, config, message",
    [
        ("gpt2", {"model_type": "llama"}, "the model type is 'llama', not 'gpt2'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx = True is not supported"),
        ("gpt2", {"activation_function": "mish"}, "activation_function = 'mish' is not supported"),
        ("gpt2", {"n_layer": 3}, r"the weight h\.2\..* is missing"),
        ("gpt2", {"n_layer": 1}, r"the weight h\.1\..* is not part"),
        ("gpt2", {"n_head": 5}, "5 attention heads do not divide hidden size 32"),
        (
            "llama",
            {"rope_scaling": {"type": "dynamic"}},
            "'dynamic' is not supported, only default, linear, llama3, yarn",
        ),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor must be a positive number, got None"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight has shape \(64, 24\)"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads must be at least 1"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
    ],
)
def test_load_error_names_its_cause(family, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        CLASSES[family].from_pretrained(copy(family, tmp_path, **config))


def test_rope_in_the_older_config_format():
    def frequencies(**rope):
        config = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1, **rope}
        return nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))).config.block.rope.frequencies

    assert frequencies(rope_theta=100, rope_scaling=None) == pytest.approx([1, 0.1])
    assert frequencies(rope_scaling={"type": "linear", "factor": 2}) == pytest.approx([0.5, 0.005])


@pytest.mark.parametrize(
    "ids, options, message",
    [
        ([[1, 258]], {}, "input_ids holds 258, outside the 258 rows"),
        ([[1.0]], {}, "input_ids must be integers"),
        ([1, 2], {}, r"or an array \[B, S\], got \(2,\)"),
        ([[1] * 301], {}, "301 tokens are longer than the limit, 300"),
        ([[1] * 299], {"soft_prompt": np.ones((2, 32))}, "301 tokens are longer than the limit, 300"),
        ([[1]], {"soft_prompt": np.ones((2, 1, 32))}, r"with B = 1, E = 32, got \(2, 1, 32\)"),
        ([[1]], {"attention_mask": [[1, 1]]}, "attention_mask must be shaped like input_ids"),
    ],
)
def test_bad_call_names_its_cause(ids, options, message):
    with pytest.raises((TypeError, ValueError), match=f"Gpt2: .*{message}"):
        module("gpt2")(ids, **options)


def test_vmap_over_packed_batches_equals_a_loop():
    model, ids = module("bloom"), packed("bloom")
    other = Ragged(ids.values % 7, ids.offsets.at[1].set(4).at[2].set(11), ids.max_len)
    hidden = jax.jit(jax.vmap(model))(jax.tree.map(lambda *leaves: jnp.stack(leaves), ids, other)).values
    assert_close(hidden[0, : ids.offsets[-1]], arrays("bloom")["hidden"])
    assert_close(hidden[1], jax.jit(model.__call__)(other).values)


def test_float32_weights_get_finite_float32_gradients_under_bfloat16():
    model = Llama.from_pretrained(FOLDER / "llama", dtype="bfloat16", param_dtype="float32")
    loss = lambda model, ids: jnp.square(model.logits(model(ids)).values.astype(jnp.float32)).mean()
    for gradient in map(np.asarray, jax.tree.leaves(jax.jit(jax.grad(loss))(model, packed("llama")))):
        assert gradient.dtype == np.float32 and np.isfinite(gradient).all() and gradient.any()
