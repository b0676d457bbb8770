"""GPT-2."""

from dataclasses import replace

from jax_ops.checkpoint.layout import Layout, Transposed
from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.common import ACTIVATIONS, read_block
from jax_ops.models.family import Family
from jax_ops.models.spec import Config, Dropout, HeadSpec, NormSpec


def _read(options: Options) -> Config:
    options.require({"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "is_causal": True})
    norm = NormSpec("layer", options.fraction("layer_norm_epsilon", 1e-5), bias=True)
    block = read_block(options, activations=ACTIVATIONS, norm=norm, norm_place="before")
    rate = options.fraction("resid_pdrop", 0.1)
    dropout = Dropout(probabilities=options.fraction("attn_pdrop", 0.1), attention_out=rate, down=rate)
    block = replace(block, causal=True, dropout=dropout)
    return Config(
        vocab_size=options.size("vocab_size", 50257),
        max_length=options.size("max_position_embeddings", 1024),
        block=block,
        layers=(block,) * options.size("num_hidden_layers", 12),
        heads=HeadSpec(pooling="last", classifier_bias=False),
        learns_positions=True,
        embedding_dropout=options.fraction("embd_pdrop", 0.1),
    )


LAYOUT = Layout(
    prefixes=("transformer.",),
    body={"tokens": "wte.weight", "positions": "wpe.weight", "final_norm": "ln_f"},
    layers="h",
    layer={
        "attention_norm": "ln_1",
        "qkv": Transposed("attn.c_attn"),
        "attention_out": Transposed("attn.c_proj"),
        "mlp_norm": "ln_2",
        "up": Transposed("mlp.c_fc"),
        "down": Transposed("mlp.c_proj"),
    },
    heads={"output": "lm_head.weight", "classifier.out": "score", "tagger": "classifier", "span_head": "qa_outputs"},
    unused=r"h\.\d+\.attn\.(masked_)?bias",
)

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2",
    language_model="GPT2LMHeadModel",
    tokenizer="GPT2Tokenizer",
    defaults={"hidden_size": 768, "num_attention_heads": 12, "hidden_act": "gelu_new"},
    spellings={
        "hidden_size": "hidden_size n_embd",
        "num_hidden_layers": "num_hidden_layers n_layer",
        "num_attention_heads": "num_attention_heads n_head",
        "max_position_embeddings": "max_position_embeddings n_positions",
        "intermediate_size": "n_inner",
        "hidden_act": "activation_function",
    },
    read=_read,
    layouts=(LAYOUT,),
)


class Gpt2(Decoder, families=(GPT2,)):
    """GPT-2: learned positions, layer norms and GELU."""
