"""Mistral: Llama with a window."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.common import read_layers
from jax_ops.models.families.llama import LAYOUT, LLAMA, llama_config, read_llama_block
from jax_ops.models.rope import read_rope
from jax_ops.models.spec import Config


def _read(options: Options) -> Config:
    block = read_llama_block(options)
    block = replace(block, rope=read_rope(options, block.head_size))
    keys = options.optional_size("sliding_window")  # a query's own among them
    local = block if keys is None else replace(block, window=keys - 1)
    return llama_config(options, block, read_layers(options, block, local, lambda layer: keys is not None))


MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="Mistral",
    language_model="MistralForCausalLM",
    overrules_tokenizer=True,
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "sliding_window": 4096,
    },
    read=_read,
    layouts=(replace(LAYOUT, answer_prefix=None),),
)


class Mistral(Decoder, families=(MISTRAL,)):
    """Mistral: Llama's block, with a window in every layer if the config sets one."""
