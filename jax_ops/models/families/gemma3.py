"""Gemma 3, for text."""

import math
from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.common import read_layers
from jax_ops.models.families.llama import LAYOUT, llama_config, read_llama_block
from jax_ops.models.family import Family
from jax_ops.models.rope import read_layer_rope
from jax_ops.models.spec import GLOBAL, LOCAL, Config


def _read(options: Options) -> Config:
    """`attn_logit_softcapping` is left over from Gemma 2, and has no effect in transformers either."""
    block, causal = read_llama_block(options), not options.flag("use_bidirectional_attention")
    block = replace(
        block,
        norm=replace(block.norm, offset=1.0),
        norm_place="around",
        norms_heads=True,
        causal=causal,
        rope=read_layer_rope(options, block.head_size, GLOBAL, "rope_theta", scaled=True),
        scale=options.positive("query_pre_attn_scalar", 256) ** -0.5,
    )
    keys = options.size("sliding_window", 4096)
    local_rope = read_layer_rope(options, block.head_size, LOCAL, "rope_local_base_freq", scaled=False)
    local = replace(block, rope=local_rope, window=keys - 1 if causal else keys // 2)
    period = options.size("sliding_window_pattern", 6)
    config = llama_config(options, block, read_layers(options, block, local, lambda layer: (layer + 1) % period != 0))
    cap = options.positive("final_logit_softcapping") if options.has("final_logit_softcapping") else None
    return replace(config, embedding_scale=math.sqrt(block.hidden_size), heads=replace(config.heads, logit_softcap=cap))


_LAYOUT = replace(
    LAYOUT,
    layer={
        **LAYOUT.layer,
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "down_norm": "post_feedforward_layernorm",
    },
)

GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3Text",
    language_model="Gemma3ForCausalLM",
    tokenizer="GemmaTokenizer",
    defaults={
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 9216,
        "hidden_act": "gelu_pytorch_tanh",
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
    },
    spellings={"hidden_act": "hidden_activation"},
    read=_read,
    layouts=(_LAYOUT,),
)


class Gemma3(Decoder, families=(GEMMA3,)):
    """Gemma 3: norms on both sides of each half, and a window in five layers of six. It may also see both ways."""
