"""Adapters that PEFT wrote, against what it computed; and the files that we write for it."""

import json
import shutil

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import jax_ops
from jax_ops import models
from jax_ops.checkpoint.reading import Checkpoint
from tests.checkpoint.mock_hub import REPO, MockHub
from tests.fixtures import family_cases
from tests.fixtures.adapter_cases import CASES, expected, write_adapter
from tests.fixtures.family_cases import ROWS
from tests.models.test_families import METHODS, apply, assert_close, run, weights_of

TENSORS = "adapter_model.safetensors"


def results(model, name):
    hidden, head = run(model, CASES[name].base), CASES[name].head
    got = hidden if head == "base" else apply(model, METHODS[head], hidden)
    return got if head == "sequence" else np.asarray(got.values)[ROWS]


@pytest.mark.parametrize("name", CASES)
def test_results_equal_peft_and_we_save_what_it_wrote(name, tmp_path):
    model = models.from_pretrained(write_adapter(tmp_path, name))
    assert_close(results(model, name), expected(name))

    model.save_adapter(tmp_path / "ours")
    np.testing.assert_equal(load_file(tmp_path / "ours" / TENSORS), load_file(tmp_path / "adapter" / TENSORS))
    model.save_pretrained(tmp_path / "merged")
    models.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "again")
    np.testing.assert_equal(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("merged", "again")))


@pytest.mark.parametrize("name", ["new-head", "whole-table"])
def test_the_merged_checkpoint_equals_peft(name, tmp_path):
    models.from_pretrained(write_adapter(tmp_path, name)).save_pretrained(tmp_path / "merged")
    assert_close(results(models.from_pretrained(tmp_path / "merged"), name), expected(name))


@pytest.mark.parametrize("name", CASES)
def test_peft_and_transformers_load_what_we_save(name, tmp_path):
    peft = pytest.importorskip("peft")
    from tests.fixtures import make_adapters

    model, head = models.from_pretrained(write_adapter(tmp_path, name)), CASES[name].head
    if model.config.model_type not in pytest.importorskip("transformers").CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model.config.model_type}")
    model.save_adapter(tmp_path / "ours")
    model.save_pretrained(tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(make_adapters.read_base(tmp_path / "base", head), tmp_path / "ours")
    for theirs in adapted.get_base_model(), make_adapters.read_base(tmp_path / "merged", head):
        assert_close(make_adapters.results(theirs, head), expected(name))


def test_an_adapter_for_the_fused_layers_of_older_code_is_read_and_saved_apart(tmp_path):
    modules, rng = {"attention.qkv_proj": 48, "mlp.up_gate_proj": 48}, np.random.default_rng(0)
    folder = write_adapter(tmp_path, "renamed", target_modules=list(modules))
    tensors, want = {}, dict(family_cases.tensors_of("gte"))
    for name, height in ((f"encoder.layer.{i}.{end}", height) for i in range(2) for end, height in modules.items()):
        a, b = rng.standard_normal((2, 16), np.float32), rng.standard_normal((height, 2), np.float32)
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        want[f"{name}.weight"] = want[f"{name}.weight"] + 3 / 2 * b @ a
    save_file(tensors, folder / TENSORS)
    models.from_pretrained(folder).save_adapter(tmp_path / "ours")
    models.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "merged")
    for name, got in load_file(tmp_path / "merged" / "model.safetensors").items():
        assert_allclose(got, want[name], atol=1e-5, err_msg=name)


def test_labels_name_a_trained_head_of_their_number_and_replace_any_other(tmp_path):
    folder = write_adapter(tmp_path, "new-head")
    stored, named, other = (models.from_pretrained(folder, labels=labels) for labels in (None, ["a", "b", "c"], 2))
    assert (stored.labels[-1], named.labels[-1], other.labels[-1]) == ("LABEL_2", "c", "LABEL_1")
    np.testing.assert_equal(*({k: np.asarray(w) for k, w in weights_of(model).items()} for model in (stored, named)))
    assert set(nnx.state(other, nnx.LoRAParam)) == {"layers", "pooler", "classifier"}
    assert_array_equal(other.layers[0].qkv.adapters[0].b[...], stored.layers[0].qkv.adapters[0].b[...])


def test_the_tokenizer_is_the_adapters_if_it_has_one(tmp_path):
    folder = write_adapter(tmp_path, "transposed")
    (tmp_path / "base" / "chat_template.jinja").write_text("of the base")
    assert jax_ops.load(folder).tokenize("w4 w5").tolist() == [4, 5]
    assert Checkpoint(folder).file("chat_template.jinja")

    shutil.copy(tmp_path / "base" / "tokenizer_config.json", folder)
    tokenizer = json.loads((tmp_path / "base" / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"w4": 5, "w5": 4}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    model = models.from_pretrained(folder)
    model.save_adapter(tmp_path / "ours")
    model.save_pretrained(tmp_path / "merged")
    for source in folder, tmp_path / "ours", tmp_path / "merged":
        assert jax_ops.load(source).tokenize("w4 w5").tolist() == [5, 4]
        assert not Checkpoint(source).file("chat_template.jinja")


def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "cache", monkeypatch)
    hub.publish(write_adapter(tmp_path, "transposed"))
    for hub.online in True, False:
        assert nnx.state(models.from_pretrained(REPO), nnx.LoRAParam)
    assert sorted(hub.downloads) == ["adapter_config.json", TENSORS]


def test_a_whole_model_counts_before_an_adapter_beside_it_with_a_warning(tmp_path):
    model = models.from_pretrained(write_adapter(tmp_path, "transposed"))
    with pytest.warns(UserWarning, match="holds a whole model"):
        model.save_adapter(tmp_path / "base")
    with pytest.warns(UserWarning, match="the adapter beside it is not read"):
        assert not nnx.state(models.from_pretrained(tmp_path / "base"), nnx.LoRAParam)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"use_dora": True}, "use_dora = True is not supported"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"a_later_option": [1]}, "a_later_option"),
        ({"r": "2"}, "option r must be a whole number"),
        ({"rank_pattern": {"(": 1}}, "rank_pattern has '\\(', which is no regular expression"),
        ({"r": 4}, r"does not fit its base .*lora_A.weight has shape \(2, 16\), but .* rank 4 imply \(4, 16\)"),
        ({"layers_to_transform": None}, r"does not fit its base .*h\.0\..*lora_A\.weight is missing"),
        ({"layers_to_transform": [7]}, r"does not fit its base .*h\.1\..*lora_A\.weight"),
        ({"base_model_name_or_path": None}, "has no base_model_name_or_path"),
        ({"base_model_name_or_path": "./gone"}, r"cannot read its base_model_name_or_path: \./gone: no such folder"),
    ],
)
def test_an_option_that_cannot_be_followed_is_one_line(options, message, tmp_path):
    with pytest.raises(ValueError, match=message) as error:
        models.from_pretrained(write_adapter(tmp_path, "interleaved", **options))
    assert str(error.value).startswith(str(tmp_path / "adapter")) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("base", "message"),
    [("qwen3", r"o_proj.lora_A.weight has shape \(2, 32\), but .* \(2, 64\)"), ("gpt2", "the weight .* is not part")],
)
def test_another_base_does_not_fit(base, message, tmp_path):
    other = family_cases.write_checkpoint(tmp_path / "other", base, "causal")
    with pytest.raises(ValueError, match=f"does not fit its base {other}: .*{message}"):
        models.from_pretrained(write_adapter(tmp_path, "whole-table", base_model_name_or_path=str(other)))


def test_a_pickled_adapter_is_not_opened(tmp_path):
    folder = write_adapter(tmp_path, "transposed")
    (folder / TENSORS).rename(folder / "adapter_model.bin")
    with pytest.raises(ValueError, match=r"adapter_model\.bin are never loaded"):
        models.from_pretrained(folder)
