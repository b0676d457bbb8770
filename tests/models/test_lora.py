"""`add_lora`: which layers it adapts, what is trained, and that merging changes no result."""

import functools
import json
import re

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from jax_ops import Ragged, models
from jax_ops.models.lora import merge_adapters
from tests.fixtures import family_cases as cases
from tests.models.test_families import weights_of


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    @functools.cache
    def folder(name, stored):
        return cases.write_checkpoint(tmp_path_factory.mktemp(name), name, stored)

    return lambda name, stored="base", **options: models.from_pretrained(folder(name, stored), **options)


def add_lora(model, targets=None):
    return models.add_lora(model, 2, 3, targets, rngs=nnx.Rngs(0))


def as_if_trained(tuned):
    rng = np.random.default_rng(0)
    noisy = lambda weight: jax.device_put(np.asarray(weight) + 0.1 * rng.standard_normal(weight.shape, np.float32))
    nnx.update(tuned, jax.tree.map(noisy, nnx.state(tuned, nnx.LoRAParam)))
    return tuned


def adapted_names(tuned, folder):
    tuned.save_adapter(folder)
    names = load_file(folder / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model.").removesuffix(".lora_A.weight") for name in names if "_A" in name}


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_every_family_saves_adapters_that_are_read_again(name, read, tmp_path):
    tuned = as_if_trained(add_lora(read(name, labels=["no", "yes"]), "all-linear"))
    tuned.save_adapter(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    again = models.from_pretrained(tmp_path)
    assert again.labels == ("no", "yes")
    assert jax.tree.structure(nnx.state(again)) == jax.tree.structure(nnx.state(tuned))
    np.testing.assert_equal(*(jax.device_get(weights_of(model)) for model in (again, tuned)))


LLAMA_LAYER = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]


@pytest.mark.parametrize(
    ("name", "targets", "modules"),
    [
        ("llama", None, {f"layers.{i}.{module}" for i in range(2) for module in LLAMA_LAYER}),
        ("llama", r"layers\.1\..*(v|up)_proj", {"layers.1.self_attn.v_proj", "layers.1.mlp.up_proj"}),
        ("gpt2", {"c_attn"}, {"h.0.attn.c_attn", "h.1.attn.c_attn"}),
        ("nomic_bert", ["0.self_attn.k_proj"], {"layers.0.self_attn.k_proj"}),
        ("bert", ["pooler.dense", "0.output.dense"], {"pooler.dense", "encoder.layer.0.output.dense"}),
    ],
)
def test_targets_are_the_names_of_transformers(name, targets, modules, read, tmp_path):
    assert adapted_names(add_lora(read(name), targets), tmp_path) == modules
    assert adapted_names(models.from_pretrained(tmp_path), tmp_path / "again") == modules


def test_new_adapters_change_nothing_and_leave_the_model_alone(read):
    model = read("llama", "causal")
    before, tuned = weights_of(model), add_lora(model)
    assert type(tuned) is type(model) and not nnx.state(model, nnx.LoRAParam)
    assert all(weights_of(tuned)[path] is weight for path, weight in before.items())
    assert jax.tree.structure(merge_adapters(tuned)) == jax.tree.structure(model)
    np.testing.assert_equal(jax.device_get(weights_of(merge_adapters(tuned))), jax.device_get(before))
    assert merge_adapters(model) is model


def test_a_new_head_is_trained_with_the_adapters_and_a_stored_one_is_saved(read, tmp_path):
    trained = lambda model: set(nnx.state(add_lora(model), nnx.LoRAParam))
    assert trained(read("bert", "masked", labels=2)) == {"layers", "pooler", "classifier"}
    assert trained(read("bert", labels=2)) == {"layers", "classifier"}
    assert trained(read("bert", "sequence")) == {"layers"}

    tuned = add_lora(read("bert", "sequence"))
    tuned.classifier.out.bias[...] += 1
    tuned.save_adapter(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["modules_to_save"] == ["classifier"]
    assert_array_equal(models.from_pretrained(tmp_path).classifier.out.bias[...], tuned.classifier.out.bias[...])


def test_frozen_weights_get_no_gradient_and_their_product_is_our_kernel(read):
    tuned, ids = add_lora(read("llama", "causal")), Ragged.from_list([[4, 5, 6], [7, 8]])

    def program(trained):
        graph, weights, rest = nnx.split(tuned, trained, ...)
        loss = lambda weights, rest: nnx.merge(graph, weights, rest)(ids).values.sum()
        return jax.jit(jax.grad(loss)).trace(weights, rest).lower(lowering_platforms=("cpu",)).as_text()

    qkv_gradient = re.compile(r"dot_general.*-> tensor<(64x16|16x64)xf32>")
    assert qkv_gradient.search(program(nnx.Param))
    assert not qkv_gradient.search(text := program(nnx.LoRAParam)) and "jax_ops_linear" in text


def test_one_jitted_step_keeps_the_bases_of_two_models_apart(tmp_path):
    step = jax.jit(lambda model: model)
    for base in tmp_path / "first", tmp_path / "second":
        step(add_lora(models.from_pretrained(cases.write_checkpoint(base, "gpt2")))).save_adapter(tmp_path / "adapter")
        config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == str(base)


def test_an_adapted_model_generates_as_its_merged_checkpoint_does(read, tmp_path):
    tuned, index = as_if_trained(add_lora(read("llama", "causal"))), cases.stored("llama")["index"]
    tuned.save_pretrained(tmp_path)
    prompts = index["prompts"][1:2]
    got, want = (model.generate(prompts, 8, eos_ids=()) for model in (tuned, models.from_pretrained(tmp_path)))
    assert got == want != [index["greedy"][1][:8]]


def test_adapters_stay_float32_on_a_16_bit_base(read):
    tuned = as_if_trained(add_lora(read("gpt2", dtype="bfloat16"), ["c_fc"]))
    assert {weight.dtype.name for weight in jax.tree.leaves(nnx.state(tuned, nnx.LoRAParam))} == {"float32"}
    part, merged = tuned.layers[0].up, merge_adapters(tuned).layers[0].up
    x = np.random.default_rng(0).standard_normal((5, 16)).astype("bfloat16")
    assert part(x).dtype == merged.weight.dtype == "bfloat16"
    assert_allclose(np.float32(part(x)), np.float32(merged(x)), atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"alpha": float("nan")}, "alpha must be a positive number"),
        ({"targets": ["query"]}, "names no linear layer; this model's names end in down_proj, gate_proj, k_proj"),
        ({"targets": "q_proj"}, "names no linear layer"),
        ({"targets": []}, "names no linear layer"),
        ({"targets": "(q"}, "no regular expression"),
        ({"targets": [1]}, "targets must be a list of names"),
        ({"targets": ["q_proj", "lm_head"]}, "targets has lm_head, but"),
        ({"targets": ["embed_tokens"]}, "targets has model.embed_tokens, but"),
    ],
)
def test_bad_arguments_are_named(options, message, read):
    with pytest.raises(ValueError, match=message):
        models.add_lora(read("llama", "causal"), **options, rngs=nnx.Rngs(0))


def test_misuse_is_named(read, tmp_path):
    model = read("llama")
    with pytest.warns(UserWarning, match="targets has 'v_prj'"):
        tuned = add_lora(model, ["q_proj", "v_prj"])
    with pytest.raises(ValueError, match="has adapters already"):
        add_lora(tuned)
    with pytest.raises(ValueError, match="no adapters to save"):
        model.save_adapter(tmp_path)
    model.layers[0].down = nnx.LoRA(24, 2, 16, base_module=model.layers[0].down, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layers\.0\.down\..* has no name in a checkpoint"):
        add_lora(model)
