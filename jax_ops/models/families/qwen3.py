"""Qwen3: Qwen2 with a norm on each query and key, in place of their biases."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.llama import LAYOUT, read_llama_block
from jax_ops.models.families.qwen2 import QWEN2, qwen_config
from jax_ops.models.spec import Config


def _read(options: Options) -> Config:
    return qwen_config(options, replace(read_llama_block(options), norms_heads=True))


_LAYOUT = replace(LAYOUT, layer={**LAYOUT.layer, "query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"})

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3",
    language_model="Qwen3ForCausalLM",
    overrules_tokenizer=False,
    defaults={**QWEN2.defaults, "head_dim": 128},
    read=_read,
    layouts=(_LAYOUT,),
)


class Qwen3(Decoder, families=(QWEN3,)):
    """Qwen3: Llama's block, with an RMS norm on each query and key head."""
