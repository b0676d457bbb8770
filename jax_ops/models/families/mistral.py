"""Mistral: Llama with a window."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.common import read_layers
from jax_ops.models.families.llama import LAYOUT, LLAMA, llama_config, read_llama_block
from jax_ops.models.rope import read_rope
from jax_ops.models.spec import Config, Spec


def windowed_config(options: Options, block: Spec, keys: int | None, first_local: int = 0) -> Config:
    """From layer `first_local` on, a query sees at most `keys` keys, its own among them."""
    block = replace(block, rope=read_rope(options, block.head_size))
    local = block if keys is None else replace(block, window=keys - 1)
    layers = read_layers(options, block, local, lambda layer: keys is not None and layer >= first_local)
    return llama_config(options, block, layers)


def _read(options: Options) -> Config:
    return windowed_config(options, read_llama_block(options), options.optional_size("sliding_window"))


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
