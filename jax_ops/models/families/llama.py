"""Llama, from which most decoders start."""

from dataclasses import replace

from jax_ops.checkpoint.layout import Layout
from jax_ops.checkpoint.options import Options
from jax_ops.models.decoder import Decoder
from jax_ops.models.families.common import GATED_ACTIVATIONS, read_block
from jax_ops.models.family import Family
from jax_ops.models.rope import read_rope
from jax_ops.models.spec import Biases, Config, Dropout, HeadSpec, NormSpec, Spec


def read_llama_block(options: Options) -> Spec:
    """Without its RoPE, which some descendants have two of."""
    options.require({"is_causal": True})
    norm = NormSpec("rms", options.fraction("rms_norm_eps", 1e-6), bias=False)
    block = read_block(options, activations=GATED_ACTIVATIONS, norm=norm, norm_place="before", grouped=True)
    attention, mlp = options.flag("attention_bias"), options.flag("mlp_bias")
    return replace(
        block,
        causal=True,
        biases=Biases(qkv=attention, attention_out=attention, up=mlp, down=mlp),
        dropout=Dropout(probabilities=options.fraction("attention_dropout", 0)),
    )


def llama_config(options: Options, block: Spec, layers: tuple[Spec, ...]) -> Config:
    tagger_bias = options.flag("token_classification_bias", True)
    return Config(
        vocab_size=options.size("vocab_size"),
        max_length=options.size("max_position_embeddings"),
        block=block,
        layers=layers,
        heads=HeadSpec(pooling="last", classifier_bias=False, tagger_bias=tagger_bias),
    )


def _read(options: Options) -> Config:
    block = read_llama_block(options)
    block = replace(block, rope=read_rope(options, block.head_size))
    return llama_config(options, block, (block,) * options.size("num_hidden_layers"))


LAYOUT = Layout(
    prefixes=("model.", "transformer."),
    answer_prefix="transformer.",
    body={"tokens": "embed_tokens.weight", "final_norm": "norm"},
    layers="layers",
    layer={
        "attention_norm": "input_layernorm",
        "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.gate_proj mlp.up_proj",
        "down": "mlp.down_proj",
    },
    heads={"output": "lm_head.weight", "classifier.out": "score", "tagger": "score", "span_head": "qa_outputs"},
    unused=r".*rotary_emb\.inv_freq",
)

LLAMA = Family(
    model_type="llama",
    architecture="Llama",
    language_model="LlamaForCausalLM",
    tokenizer="TokenizersBackend",
    defaults={
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "intermediate_size": 11008,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    },
    read=_read,
    layouts=(LAYOUT,),
)


class Llama(Decoder, families=(LLAMA,)):
    """Llama: RoPE, RMS norms, SwiGLU and grouped heads."""
