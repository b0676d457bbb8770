"""Options and weight names that several families spell alike."""

from collections.abc import Callable, Mapping
from typing import Literal

from jax_ops.checkpoint.options import Options
from jax_ops.models.spec import GLOBAL, LOCAL, NormSpec, Spec

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
GATED_ACTIVATIONS = {
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
    "silu": "swiglu",
    "swish": "swiglu",
}
# transformers' own names for a gated block with its norms after the sums.
POST_NORM_GATED_LAYER = {
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "attention_norm": "post_attention_layernorm",
    "up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
    "down_norm": "post_mlp_layernorm",
}


def read_block(
    options: Options,
    *,
    activations: Mapping[str, str],
    norm: NormSpec,
    norm_place: Literal["before", "after", "around"],
    grouped: bool = False,
) -> Spec:
    """A block's sizes and activation.

    Args:
        grouped: The family has options for the number of key heads, and for the size of a head.
    """
    size, heads = options.size("hidden_size"), options.size("num_attention_heads")
    if size % heads and not grouped:
        raise ValueError(f"{heads} attention heads do not divide hidden size {size}")
    kv_heads = (grouped and options.optional_size("num_key_value_heads")) or heads
    if heads % kv_heads:
        raise ValueError(f"{kv_heads} key/value heads do not divide the {heads} attention heads")
    return Spec(
        hidden_size=size,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=options.size("head_dim", size // heads) if grouped else size // heads,
        intermediate_size=options.size("intermediate_size", 4 * size),
        activation=options.choice("hidden_act", activations),
        norm=norm,
        norm_place=norm_place,
    )


def read_layers(options: Options, everywhere: Spec, local: Spec, is_local: Callable[[int], bool]) -> tuple[Spec, ...]:
    """The block of each layer, by `layer_types`. Up to transformers 4 there is no such list, and `is_local` tells."""
    count = options.size("num_hidden_layers")
    if options.has("layer_types"):
        types = options.choices("layer_types", (GLOBAL, LOCAL), count)
    else:
        types = [LOCAL if is_local(i) else GLOBAL for i in range(count)]
    if LOCAL in types and local.window is None:
        raise ValueError(f"the option layer_types names {LOCAL}, but no sliding window is set")
    return tuple(local if kind == LOCAL else everywhere for kind in types)
