"""`embed` against `SentenceTransformer.encode`."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jax_ops
from tests.fixtures.encoder_files import TEXTS
from tests.fixtures.task_files import EMBED_CALLS, FULL_TEXTS, changed, expected, loaded

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")

DENSE, DECODER = "tasks/bert-dense", "tasks/qwen3-embedder"


@pytest.mark.parametrize("name", EMBED_CALLS)
def test_each_call_equals_sentence_transformers(name):
    model = loaded(name)
    for keywords, want in zip(EMBED_CALLS[name], expected("embed", name), strict=True):
        assert_allclose(model.embed(FULL_TEXTS, **keywords), np.float32(want), atol=2e-5, rtol=0, strict=True)
        assert_allclose(list(model.stream("embed", FULL_TEXTS, **keywords)), want, atol=2e-5, rtol=0)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "last"])
def test_every_pooling_leaves_the_prompt_out(pooling):
    assert_allclose(loaded(DENSE).embed(TEXTS, pooling=pooling), expected("pool", DENSE)[pooling], atol=1e-5, rtol=0)


def test_the_description_fits_the_vectors():
    facts = {"embedding_size": 8, "normalize": False, "prompts": ["query", "passage"], "max_length": 48}
    assert loaded(DENSE).describe().items() >= facts.items()
    assert loaded(DENSE).embed([]).shape == (0, 8)
    assert loaded(DECODER).describe().items() >= {"tasks": ["embed"], "pooling": "last", "normalize": True}.items()
    assert loaded("decoders/gpt2").describe().items() >= {"tasks": ["embed", "generate"], "pooling": "mean"}.items()


def test_normalize_false_drops_only_the_last_normalize():
    whole, raw = (loaded(DENSE).embed(TEXTS, truncate_dim=10, normalize=how) for how in (None, False))
    lengths = np.linalg.norm(raw, axis=1, keepdims=True)
    assert abs(lengths - 1).min() > 0.01
    assert_allclose(raw / lengths, whole, atol=1e-6)


def test_a_prefix_is_a_prompt_and_both_overrule_a_name():
    model = loaded(DENSE)
    with pytest.warns(UserWarning, match="prompt_name does not count beside a prefix"):
        assert_array_equal(model.embed(TEXTS, "rye ", prompt_name="query"), model.embed(TEXTS, prompt="rye "))


def test_a_text_without_tokens_gives_zeros():
    assert not loaded("decoders/gpt2").embed("").any()


def test_a_bar_counts_the_texts_only_when_asked(capsys):
    loaded(DENSE).embed(TEXTS)
    assert capsys.readouterr().err == ""
    loaded(DENSE).embed(TEXTS, progress=True)
    assert f"{len(TEXTS)}/{len(TEXTS)}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "message, keywords",
    {
        "prompt_name must be one of query, document, passage, got 'title'": {"prompt_name": "title"},
        "give only one of them": {"prefix": "a", "prompt": ""},
        "prompt must be a string, got int": {"prompt": 1},
        "truncate_dim must be a whole number from 1 on, got 0": {"truncate_dim": 0},
    }.items(),
)
def test_a_wrong_keyword_is_named_before_any_text_is_read(message, keywords):
    with pytest.raises((TypeError, ValueError), match=message):
        loaded(DENSE).stream("embed", iter(TEXTS), **keywords)


@pytest.mark.parametrize(
    "message, files",
    {
        "2_Dense/model.safetensors; pickled": {"2_Dense/model.safetensors": None, "2_Dense/pytorch_model.bin": b"x"},
        "cannot read 2_Dense/model.safetensors": {"2_Dense/model.safetensors": b"x"},
        "has no 2_Dense/config.json": {"2_Dense/config.json": None},
        "activation my.ReLU is not supported": {"2_Dense/config.json": {"activation_function": "my.ReLU"}},
        "in_features is 5, but it gets 16": {"2_Dense/config.json": {"in_features": 5}},
        "linear.weight has shape (12, 16)": {"2_Dense/config.json": {"out_features": 5}},
        "linear.bias is not part of": {"2_Dense/config.json": {"bias": False}},
        "module_output_name = 'scores'": {"2_Dense/config.json": {"module_output_name": "scores"}},
        "pooling weightedmean is not supported": {"1_Pooling/config.json": {"pooling_mode": "weightedmean"}},
        "'truncate_dim' must be a whole number": {"config_sentence_transformers.json": {"truncate_dim": "8"}},
    }.items(),
)
def test_a_faulty_module_is_named(message, files, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax_ops.load(changed(DENSE, tmp_path, files), dtype="float32")


def test_settings_that_cannot_embed_do_not_keep_a_decoder_from_generating(tmp_path):
    model = jax_ops.load(changed("decoders/gpt2", tmp_path, {"tokenizer_config.json": {"truncation_side": "left"}}))
    with pytest.raises(ValueError, match=r"cannot embed: its tasks are generate \(.*truncation_side"):
        model.embed("a")


def test_a_chat_template_that_drops_the_text_is_an_error(tmp_path):
    model = jax_ops.load(changed("decoders/llama", tmp_path, {"chat_template.jinja": b"{{ bos_token }}"}))
    with pytest.raises(ValueError, match="the chat template leaves out the role user"):
        model.embed("a")
