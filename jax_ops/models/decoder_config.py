"""The settings of a decoder, read from the config.json of GPT-2, Llama or BLOOM."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ops.checkpoint.files import Companions
from jax_ops.checkpoint.options import ACTIVATIONS, check_fixed, read_choice, read_option
from jax_ops.ops.norm import NormKind

# Options of transformers that change the computation, each with the one value that is implemented.
_FIXED = {
    "add_cross_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}
# The sizes that follow the weights when a model is saved: each with its key, and any other that transformers takes.
_RESIZABLE: dict[str, dict[str, tuple[str, ...]]] = {
    "gpt2": {
        "vocab_size": ("vocab_size",),
        "num_layers": ("n_layer", "num_hidden_layers"),
        "intermediate_size": ("n_inner",),
        "max_length": ("n_positions", "max_position_embeddings"),
    },
    "llama": {
        "vocab_size": ("vocab_size",),
        "num_layers": ("num_hidden_layers",),
        "intermediate_size": ("intermediate_size",),
    },
    "bloom": {"vocab_size": ("vocab_size",), "num_layers": ("n_layer", "num_hidden_layers")},
}
_BLOOM_MAX_LENGTH = 16384  # ALiBi sets no limit of its own; this is eight times what BLOOM was trained on


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    intermediate_size: int
    max_length: int
    epsilon: float
    activation: str
    tied: bool  # the token embeddings are the output matrix too
    initializer_range: float
    eos_ids: tuple[int, ...]
    start_ids: tuple[int, ...]  # what stands in for an empty prompt: one id, or none
    original: str = dataclasses.field(repr=False)  # as JSON, to be saved with whatever else it holds
    attention_bias: bool = True
    mlp_bias: bool = True
    norm: NormKind = dataclasses.field(default="layer", kw_only=True)
    rope_frequencies: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    companions: Companions = dataclasses.field(default=Companions(), repr=False)

    def as_stored(self) -> dict[str, object]:
        """What config.json is to hold: the options that were read, with the sizes of these fields."""
        stored = json.loads(self.original)
        as_read = _READERS[self.model_type](stored)
        for field, keys in _RESIZABLE[self.model_type].items():
            if (size := getattr(self, field)) != as_read[field]:
                stored |= {key: size for key in keys if key in stored or key == keys[0]}
        return stored | {"tie_word_embeddings": self.tied}

    @classmethod
    def parse(
        cls, config: Mapping[str, Any], model_type: str, generation: Mapping[str, Any] | None = None
    ) -> "DecoderConfig":
        """`generation` is what generation_config.json holds. Only its start and end tokens count."""
        if (found := config.get("model_type", model_type)) != model_type:
            raise ValueError(f"the model type is {found!r}, not {model_type!r}")
        check_fixed(config, _FIXED)
        fields = _READERS[model_type](config)
        eos, bos = (_token_ids(generation or {}, key) or _token_ids(config, key) for key in _TOKEN_KEYS)
        return cls(
            **fields,
            model_type=model_type,
            tied=read_option(config, "tie_word_embeddings", model_type != "llama"),
            initializer_range=read_option(config, "initializer_range", 0.02),
            eos_ids=eos,
            start_ids=(bos or eos)[:1],
            original=json.dumps({**config, "model_type": model_type}, sort_keys=True),
        )


def _token_ids(config: Mapping[str, Any], key: str) -> tuple[int, ...]:
    value = config.get(key)
    ids = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
    if any(type(token) is not int for token in ids):
        raise ValueError(f"the option {key} must be an id or a list of ids, got {value!r}")
    return ids


def _size(config: Mapping[str, Any], keys: str, default: int) -> int:
    """The option under the first of its names that the config has."""
    key = next((key for key in keys.split() if config.get(key) is not None), keys)
    if not (size := read_option(config, key, default)):
        raise ValueError(f"the option {key} must be at least 1, got 0")
    return size


def _equal_heads(hidden_size: int, heads: int) -> dict[str, int]:
    if hidden_size % heads:
        raise ValueError(f"{heads} attention heads do not divide hidden size {hidden_size}")
    return {"hidden_size": hidden_size, "num_heads": heads, "num_kv_heads": heads, "head_size": hidden_size // heads}


def _gpt2(config: Mapping[str, Any]) -> dict[str, Any]:
    size = _size(config, "hidden_size n_embd", 768)
    return _equal_heads(size, _size(config, "num_attention_heads n_head", 12)) | {
        "vocab_size": _size(config, "vocab_size", 50257),
        "num_layers": _size(config, "num_hidden_layers n_layer", 12),
        "intermediate_size": _size(config, "n_inner", 4 * size),
        "max_length": _size(config, "max_position_embeddings n_positions", 1024),
        "epsilon": read_option(config, "layer_norm_epsilon", 1e-5),
        "activation": ACTIVATIONS[read_choice(config, "activation_function", "gelu_new", ACTIVATIONS)],
    }


def _bloom(config: Mapping[str, Any]) -> dict[str, Any]:
    size = _size(config, "n_embed hidden_size", 64)
    return _equal_heads(size, _size(config, "num_attention_heads n_head", 8)) | {
        "vocab_size": _size(config, "vocab_size", 250880),
        "num_layers": _size(config, "num_hidden_layers n_layer", 2),
        "intermediate_size": 4 * size,
        "max_length": _BLOOM_MAX_LENGTH,
        "epsilon": read_option(config, "layer_norm_epsilon", 1e-5),
        "activation": "gelu_tanh",
    }


def _llama(config: Mapping[str, Any]) -> dict[str, Any]:
    size, heads = _size(config, "hidden_size", 4096), _size(config, "num_attention_heads", 32)
    kv_heads, head_size = _size(config, "num_key_value_heads", heads), _size(config, "head_dim", size // heads)
    if heads % kv_heads:
        raise ValueError(f"{kv_heads} key/value heads do not divide the {heads} attention heads")
    if head_size % 2:
        raise ValueError(f"RoPE needs an even head size, got {head_size}")
    read_choice(config, "hidden_act", "silu", ("silu", "swish"))
    return {
        "vocab_size": _size(config, "vocab_size", 32000),
        "hidden_size": size,
        "num_layers": _size(config, "num_hidden_layers", 32),
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_size": head_size,
        "intermediate_size": _size(config, "intermediate_size", 11008),
        "max_length": _size(config, "max_position_embeddings", 2048),
        "norm": "rms",
        "epsilon": read_option(config, "rms_norm_eps", 1e-6),
        "activation": "swiglu",
        "attention_bias": read_option(config, "attention_bias", False),
        "mlp_bias": read_option(config, "mlp_bias", False),
        "rope_frequencies": _rope_frequencies(config, head_size),
    }


def _rope_frequencies(config: Mapping[str, Any], head_size: int) -> tuple[float, ...]:
    """Radians a position, for each pair of a head's elements."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ValueError(f"the options rope_parameters and rope_scaling must be objects, got {given!r}")
    rope = {"rope_theta": config.get("rope_theta") or 10000, "rope_type": given.get("type"), **given}
    check_fixed(rope, _FIXED)

    def number(key: str) -> float:
        if type(value := rope.get(key)) not in (int, float) or not 0 < rope[key] < math.inf:
            raise ValueError(f"the RoPE option {key} must be a positive number, got {value!r}")
        return rope[key]

    frequencies = 1 / (number("rope_theta") ** (np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    kind = read_choice(rope, "rope_type", "default", ("default", "linear", "llama3"))
    if kind == "linear":
        frequencies /= number("factor")
    elif kind == "llama3":  # slows the pairs that turn seldom within the first context length, and blends between
        turns = frequencies * number("original_max_position_embeddings") / (2 * math.pi)
        bounds = [number("low_freq_factor"), number("high_freq_factor")]
        frequencies = frequencies * np.interp(turns, bounds, [1 / number("factor"), 1])
    return tuple(frequencies.tolist())


_TOKEN_KEYS = ("eos_token_id", "bos_token_id")
_READERS = {"gpt2": _gpt2, "llama": _llama, "bloom": _bloom}
