"""Any family takes any new head, and a changed model is saved as it is."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from jax_ops import Ragged, models
from tests.fixtures import family_cases as cases
from tests.fixtures.family_cases import FAMILIES, GLOBAL, LOCAL, heads_of

NEW_HEADS = {
    "ForSequenceClassification": {"labels": ["no", "yes"]},
    "ForTokenClassification": {"labels": ["no", "yes"], "head": "tokens"},
    "ForQuestionAnswering": {"head": "answers"},
}


def weights_of(model):
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree_util.tree_leaves_with_path(model)}


def saved_config(model, folder):
    model.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_new_head_on_a_pre_trained_model_is_saved_and_read_again(name, tmp_path):
    source = cases.write_checkpoint(tmp_path / "source", name, "masked" if "masked" in heads_of(name) else "causal")
    body = {path: weight for path, weight in weights_of(models.from_pretrained(source)).items() if "layers" in path}
    for task, options in NEW_HEADS.items():
        model = models.from_pretrained(source, **options)
        assert saved_config(model, tmp_path / task)["architectures"][0].endswith(task)
        again = models.from_pretrained(tmp_path / task)
        np.testing.assert_equal(weights_of(again), weights_of(model) | body)
        assert again.labels == tuple(options.get("labels", ()))


def test_modernbert_keeps_its_trained_transform_under_a_new_head(tmp_path):
    model = models.from_pretrained(cases.write_checkpoint(tmp_path, "modernbert", "masked"), labels=2)
    stored = cases.tensors_of("modernbert", "masked")["head.dense.weight"]
    np.testing.assert_array_equal(model.transform.linear.weight[...], stored)


@pytest.mark.parametrize("name", ["modernbert-biases", "qwen3"])
def test_the_mean_and_the_last_token_leave_out_padding_on_either_side(name, tmp_path):
    model = models.from_pretrained(cases.write_checkpoint(tmp_path, name, "sequence"))
    rows = np.random.default_rng(0).standard_normal((5, 16), np.float32)
    padded = np.zeros((2, 4, 16), np.float32)
    padded[0, :2], padded[1, 1:] = rows[:2], rows[2:]
    classify = jax.jit(type(model).classify)
    assert_allclose(classify(model, padded), classify(model, Ragged.from_list([rows[:2], rows[2:]])), atol=1e-5)


def test_the_saved_config_follows_the_windows_of_the_layers_that_stay(tmp_path):
    model = models.from_pretrained(cases.write_checkpoint(tmp_path / "source", "modernbert"))
    model.layers = nnx.List([model.layers[i] for i in (0, 3, 1)])
    assert saved_config(model, tmp_path / "saved")["layer_types"] == [GLOBAL, GLOBAL, LOCAL]
    again = models.from_pretrained(tmp_path / "saved")
    assert [layer.spec for layer in again.layers] == [layer.spec for layer in model.layers]


def test_a_layer_that_computes_otherwise_than_the_config_says_is_not_saved(tmp_path):
    model = models.from_pretrained(cases.write_checkpoint(tmp_path / "source", "llama"))
    model.layers[1] = models.from_pretrained(cases.write_checkpoint(tmp_path / "other", "mistral-full")).layers[1]
    with pytest.raises(ValueError, match="no llama config describes its layer 1"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(
    "name, stored, options, message",
    [
        ("bert", "base", {"head": "words"}, "head must be None or one of 'tokens', 'answers', 'masked', got 'words'"),
        ("bert", "base", {"head": "tokens"}, "head='tokens' needs labels"),
        ("bert", "masked", {"head": "masked", "labels": 2}, "head='masked' takes no labels"),
        ("bert", "base", {"head": "masked"}, r"the weight cls\.predictions\.\S+ is missing"),
        ("qwen3", "base", {"head": "masked"}, r"the weight lm_head\.weight is missing"),
    ],
)
def test_a_head_that_cannot_be_had_is_named(name, stored, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(cases.write_checkpoint(tmp_path, name, stored), **options)


@pytest.mark.parametrize(
    "name, head, message",
    [("qwen3", "sequence", "no head for the logits"), ("gemma3_text-bidirectional", "base", "see both ways")],
)
def test_a_decoder_that_cannot_generate_says_why(name, head, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(cases.write_checkpoint(tmp_path, name, head)).generate([[5]])


@pytest.mark.parametrize("name", ["distilbert", "gpt2", "bloom", "modernbert", "gemma3_text"])
def test_a_usual_option_that_the_family_does_not_read_changes_nothing(name):
    """Gemma's published files have a `hidden_act` that is not the one in use."""
    strays = {"hidden_act": "silu"} | ({} if "intermediate_size" in cases.config_of(name) else {"intermediate_size": 7})
    kind = getattr(models, cases.CASES[name].module)
    plain, other = (
        nnx.eval_shape(lambda extra=extra: kind(cases.config_of(name) | extra, rngs=nnx.Rngs(0))).config
        for extra in ({}, strays)
    )
    assert other.layers == plain.layers


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("qwen3", {"layer_types": [GLOBAL, "chunked"]}, f"'chunked' is not supported, only {GLOBAL}, {LOCAL}"),
        ("qwen3", {"layer_types": [GLOBAL]}, "layer_types must be a list of 2 names"),
        ("qwen3", {"layer_types": [GLOBAL, LOCAL]}, "no sliding window is set"),
        ("qwen2", {"is_causal": False}, "is_causal = False is not supported"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "an object for each type of layer"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers = 2 is not supported"),
        ("gte", {"logn_attention_scale": True}, "logn_attention_scale = True is not supported"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "only 32"),
    ],
)
def test_an_option_that_is_not_implemented_is_one_line(name, options, message, tmp_path):
    with pytest.raises(ValueError, match=rf"^{tmp_path}: config\.json: .*{message}.*$"):
        models.from_pretrained(cases.write_checkpoint(tmp_path, name, config=cases.config_of(name) | options))
