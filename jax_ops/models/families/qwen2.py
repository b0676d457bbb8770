"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.llama import LLAMA, read_llama_block
from jax_ops.models.families.mistral import windowed_config
from jax_ops.models.spec import Biases, Config, Spec


def qwen_config(options: Options, block: Spec) -> Config:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    keys = options.optional_size("sliding_window") if options.flag("use_sliding_window") else None
    return windowed_config(options, block, keys, first_local=options.size("max_window_layers", 28, least=0))


def _read(options: Options) -> Config:
    biases = Biases(qkv=True, attention_out=False, up=False, down=False)
    return qwen_config(options, replace(read_llama_block(options), biases=biases))


QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2",
    language_model="Qwen2ForCausalLM",
    tokenizer="Qwen2Tokenizer",
    overrules_tokenizer=True,
    defaults={
        **LLAMA.defaults,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "intermediate_size": 22016,
        "sliding_window": 4096,
    },
    read=_read,
)


class Qwen2(Decoder, families=(QWEN2,)):
    """Qwen2 and Qwen2.5: Llama's block, with biases on the queries, keys and values."""
