"""BLOOM."""

from dataclasses import replace

from jax_ops.checkpoint.layout import HeadByHead
from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.common import ACTIVATIONS, read_block
from jax_ops.models.families.gpt2 import LAYOUT
from jax_ops.models.family import Family
from jax_ops.models.spec import Config, Dropout, HeadSpec, NormSpec

_MAX_LENGTH = 16384  # ALiBi sets no limit of its own; this is eight times what BLOOM was trained on


def _read(options: Options) -> Config:
    options.require({"apply_residual_connection_post_layernorm": False, "is_causal": True})
    norm = NormSpec("layer", options.fraction("layer_norm_epsilon", 1e-5), bias=True)
    block = read_block(options, activations=ACTIVATIONS, norm=norm, norm_place="before")
    rate = options.fraction("hidden_dropout", 0)
    dropout = Dropout(probabilities=options.fraction("attention_dropout", 0), attention_out=rate, down=rate)
    block = replace(block, causal=True, dropout=dropout)
    return Config(
        vocab_size=options.size("vocab_size", 250880),
        max_length=_MAX_LENGTH,
        block=block,
        layers=(block,) * options.size("num_hidden_layers", 2),
        heads=HeadSpec(pooling="last", classifier_bias=False),
        norms_embeddings=True,
        alibi=True,
    )


_LAYOUT = replace(
    LAYOUT,
    body={"tokens": "word_embeddings.weight", "embedding_norm": "word_embeddings_layernorm", "final_norm": "ln_f"},
    layer={
        "attention_norm": "input_layernorm",
        "qkv": HeadByHead("self_attention.query_key_value"),
        "attention_out": "self_attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    },
)

BLOOM = Family(
    model_type="bloom",
    architecture="Bloom",
    language_model="BloomForCausalLM",
    tokenizer="TokenizersBackend",
    defaults={"hidden_size": 64, "num_attention_heads": 8, "hidden_act": "gelu_new"},
    spellings={
        "hidden_size": "n_embed hidden_size",
        "num_hidden_layers": "num_hidden_layers n_layer",
        "num_attention_heads": "num_attention_heads n_head",
        "intermediate_size": "",
        "hidden_act": "",
    },
    read=_read,
    layouts=(_LAYOUT,),
)


class Bloom(Decoder, families=(BLOOM,)):
    """BLOOM: ALiBi, and a norm on the embeddings."""
