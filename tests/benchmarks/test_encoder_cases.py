"""The encoder cases' checks catch a wrong result, and their peers compute the models that they are named for."""

import importlib
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.cases.models import encoder_checks
from benchmarks.cases.models.encoder_shapes import CONFIGS

TINY = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
TINY_CONFIGS = {
    "modernbert": CONFIGS["modernbert"] | TINY | {"local_attention": 8, "pad_token_id": 0},
    "qwen3": CONFIGS["qwen3"] | TINY | {"num_key_value_heads": 2, "head_dim": 16},
}
LENGTHS = [19, 1, 7]  # one is longer than the window


@pytest.mark.parametrize("check", [encoder_checks.check_cosines, encoder_checks.check_difference])
@pytest.mark.parametrize("wrong", [np.nan, 1.0])
def test_rounding_passes_and_one_wrong_token_does_not(check, wrong):
    expected = np.random.default_rng(0).standard_normal((999, 64), np.float32)
    actual = expected.astype(jnp.float8_e4m3fn).astype(np.float32)
    assert "error" not in check(actual, expected)
    actual[5] = wrong
    assert "error" in check(actual, expected)


def dense_flash(q, k, v, cu_q, cu_k, max_q, max_k, *, causal, window):
    """What FlashAttention-2, which has no CPU kernel, computes."""
    import torch

    results = []
    for start, end in itertools.pairwise(cu_q.tolist()):
        ahead = torch.arange(end - start) - torch.arange(end - start)[:, None]
        seen = (ahead.abs() <= (window or max_k)) & (ahead <= (0 if causal else max_k))
        heads = (x[start:end].transpose(0, 1) for x in (q, k, v))
        results.append(torch.nn.functional.scaled_dot_product_attention(*heads, seen, enable_gqa=True).transpose(0, 1))
    return torch.cat(results)


def modernbert_weights(layer):
    attention, mlp, first_gain = layer.attn, layer.mlp, getattr(layer.attn_norm, "weight", None)
    return (
        first_gain,
        attention.Wqkv.weight,
        None,
        attention.Wo.weight,
        layer.mlp_norm.weight,
        mlp.Wi.weight,
        mlp.Wo.weight,
    )


def qwen3_weights(layer):
    import torch

    attention, mlp = layer.self_attn, layer.mlp
    return (
        layer.input_layernorm.weight,
        torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
        (attention.q_norm.weight, attention.k_norm.weight),
        attention.o_proj.weight,
        layer.post_attention_layernorm.weight,
        torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        mlp.down_proj.weight,
    )


@pytest.mark.parametrize("family, weights_of", [("modernbert", modernbert_weights), ("qwen3", qwen3_weights)])
def test_a_gated_peer_computes_what_transformers_does(family, weights_of, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    peer = importlib.import_module("benchmarks.cases.models.encoder_gated_torch")
    monkeypatch.setattr("benchmarks.harness.torch_side.DEVICE", "cpu")
    monkeypatch.setattr(peer, "flash", dense_flash)
    monkeypatch.setattr(peer, "compiled", lambda function: torch.compile(function, backend="eager", fullgraph=True))

    torch.manual_seed(0)
    config = TINY_CONFIGS[family]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(float(weight.ndim == 1), 0.2)
    inputs, outputs = [], []
    model.layers[0].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    model.layers[-1].register_forward_hook(lambda _, __, hidden: outputs.append(hidden[0]))
    for length in LENGTHS:
        model(torch.randint(config["vocab_size"], (1, length)))

    layers = [peer.Weights(*weights_of(layer)) for layer in model.layers]
    actual = peer.packed_layers(config, layers, torch.cat(inputs), LENGTHS)()
    torch.testing.assert_close(actual, torch.cat(outputs), rtol=0, atol=1e-4)
    shapes = lambda layers: torch.utils._pytree.tree_map_only(torch.Tensor, lambda weight: weight.shape, layers)
    assert shapes(peer.random_layers(config)) == shapes(layers)
