"""How the weights of a decoder are named and laid out in the checkpoints of each family."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jax_ops.checkpoint.reading import Weights
from jax_ops.models import stored_weights
from jax_ops.models.bert_layers import Initializer
from jax_ops.models.decoder_config import DecoderConfig
from jax_ops.models.decoder_layers import Network
from jax_ops.models.stored_weights import WeightPath

UNUSED = r"h\.\d+\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq"  # buffers that are not weights
OUTPUT = "lm_head.weight"


class Layout(NamedTuple):
    architecture: str
    prefix: str
    base: dict[str, str]
    layers: str
    layer: dict[str, str]  # several names are stacked along the first axis


LAYOUTS = {
    "gpt2": Layout(
        "GPT2LMHeadModel",
        "transformer.",
        {"tokens": "wte.weight", "positions": "wpe.weight", "final_norm": "ln_f"},
        "h",
        {
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "attention_out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        },
    ),
    "llama": Layout(
        "LlamaForCausalLM",
        "model.",
        {"tokens": "embed_tokens.weight", "final_norm": "norm"},
        "layers",
        {
            "attention_norm": "input_layernorm",
            "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention_out": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "up": "mlp.gate_proj mlp.up_proj",
            "down": "mlp.down_proj",
        },
    ),
    "bloom": Layout(
        "BloomForCausalLM",
        "transformer.",
        {"tokens": "word_embeddings.weight", "embedding_norm": "word_embeddings_layernorm", "final_norm": "ln_f"},
        "h",
        {
            "attention_norm": "input_layernorm",
            "qkv": "self_attention.query_key_value",
            "attention_out": "self_attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
        },
    ),
}


class _Stored(NamedTuple):
    """One of our weights as a checkpoint has it."""

    path: WeightPath
    param: nnx.Param
    heights: dict[str, int]  # the parts that it is stacked from
    transposed: bool  # GPT-2's matrices are [in, out]
    interleaved: bool  # BLOOM keeps each head's query, key and value together


def _stored(model: nnx.Module, config: DecoderConfig) -> Iterator[_Stored]:
    layout = LAYOUTS[config.model_type]
    for path, param in nnx.iter_graph(model):
        if not isinstance(param, nnx.Param):
            continue
        shape, in_layer = param.get_value().shape, path[0] == "layers"
        if in_layer:
            names = [f"{layout.layers}.{path[1]}.{name}.{path[3]}" for name in layout.layer[str(path[2])].split()]
        else:
            names = [".".join(map(str, [layout.base.get(str(path[0]), OUTPUT), *path[1:]]))]
        shares = [config.num_heads, config.num_kv_heads, config.num_kv_heads] if len(names) == 3 else [1] * len(names)
        yield _Stored(
            tuple(path),
            param,
            {name: shape[0] * share // sum(shares) for name, share in zip(names, shares, strict=True)},
            transposed=in_layer and config.model_type == "gpt2",
            interleaved="qkv" in path and config.model_type == "bloom",
        )


def _swap_row_groups(array: np.ndarray, outer: int, inner: int) -> np.ndarray:
    return array.reshape(outer, inner, -1).swapaxes(0, 1).reshape(array.shape)


def resolve_tying(config: DecoderConfig, weights: Weights) -> bool:
    """Whether the embeddings are the output matrix too, in which case they may be stored under either name.

    As in transformers, a stored output matrix that differs from the embeddings overrules the config.
    """
    tokens = LAYOUTS[config.model_type].base["tokens"]
    if config.tied:
        weights.fall_back(tokens, OUTPUT)
    if not config.tied or OUTPUT not in weights:
        return config.tied
    names, shape = (tokens, OUTPUT), (config.vocab_size, config.hidden_size)
    embeddings, output = (weights.take(name, shape, np.float32) for name in names)
    return np.array_equal(embeddings, output)


def fill(model: nnx.Module, config: DecoderConfig, weights: Weights) -> None:
    for _, param, heights, transposed, interleaved in _stored(model, config):
        wanted, order = param.get_value(), -1 if transposed else 1
        parts = [weights.take(name, (rows, *wanted.shape[1:])[::order], wanted.dtype) for name, rows in heights.items()]
        array = np.concatenate(parts) if parts[1:] else parts[0].T if transposed else parts[0]
        param.set_value(jax.device_put(_swap_row_groups(array, config.num_heads, 3) if interleaved else array))


def stored_form(model: Network) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """The config and the tensors from which transformers builds the same model."""
    stored = _measured_config(model).as_stored()
    try:
        config = DecoderConfig.parse(stored, model.config.model_type)
    except ValueError as error:
        raise ValueError(f"cannot save the model: {error}") from None
    outline = Network(config, model.dtype, Initializer(None, model.dtype, 0))
    arrays = stored_weights.described_weights(model, outline)
    layout, tensors = LAYOUTS[config.model_type], {}
    for path, _, heights, transposed, interleaved in _stored(outline, config):
        array = _swap_row_groups(arrays[path], 3, config.num_heads) if interleaved else arrays[path]
        for name, part in zip(heights, np.split(array, np.cumsum(list(heights.values()))[:-1]), strict=True):
            tensors[name if name == OUTPUT else layout.prefix + name] = part.T if transposed else part
    stored["architectures"] = [layout.architecture]
    return stored_weights.with_dtype(stored, tensors.values()), tensors


def _measured_config(model: Network) -> DecoderConfig:
    """The config with the sizes that the weights have now: a user may have dropped layers or grown a table."""
    config = dataclasses.replace(
        model.config,
        vocab_size=stored_weights.size(model, ("tokens",), 0),
        num_layers=len(model.layers),
        tied=model.output is None,
    )
    if model.positions is not None:
        config = dataclasses.replace(config, max_length=stored_weights.size(model, ("positions",), 0))
    if len(model.layers):
        width = stored_weights.size(model, ("layers", 0, "down", "weight"), 1)
        config = dataclasses.replace(config, intermediate_size=width)
    return config
