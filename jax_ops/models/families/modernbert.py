"""ModernBERT."""

from dataclasses import replace

from jax_ops.checkpoint.layout import Layout
from jax_ops.checkpoint.options import Options
from jax_ops.models.encoder import Encoder
from jax_ops.models.families.common import ACTIVATIONS, GATED_ACTIVATIONS, read_block, read_layers
from jax_ops.models.family import Family
from jax_ops.models.rope import read_layer_rope
from jax_ops.models.spec import GLOBAL, LOCAL, Biases, Config, Dropout, HeadSpec, NormSpec


def _read(options: Options) -> Config:
    norm = NormSpec("layer", options.fraction("norm_eps", 1e-5), bias=options.flag("norm_bias"))
    block = read_block(options, activations=GATED_ACTIVATIONS, norm=norm, norm_place="before")
    attention, mlp = options.flag("attention_bias"), options.flag("mlp_bias")
    rate = options.fraction("attention_dropout", 0)
    block = replace(
        block,
        rope=read_layer_rope(options, block.head_size, GLOBAL, "global_rope_theta", scaled=True),
        biases=Biases(qkv=attention, attention_out=attention, up=mlp, down=mlp),
        dropout=Dropout(probabilities=rate, attention_out=rate, inner=options.fraction("mlp_dropout", 0)),
    )
    local_rope = read_layer_rope(options, block.head_size, LOCAL, "local_rope_theta", scaled=True)
    local = replace(block, rope=local_rope, window=options.size("local_attention", 128) // 2)
    period = options.size("global_attn_every_n_layers", 3)
    first, *others = read_layers(options, block, local, lambda layer: layer % period != 0)
    return Config(
        vocab_size=options.size("vocab_size", 50368),
        max_length=options.size("max_position_embeddings"),
        block=block,
        layers=(replace(first, has_normed_input=True), *others),
        heads=HeadSpec(
            pooling=options.choice("classifier_pooling", {"cls": "cls", "mean": "mean"}, "cls"),
            classifier_dropout=options.fraction("classifier_dropout", 0),
            transform_activation=options.choice("classifier_activation", ACTIVATIONS, "gelu"),
            transform_bias=options.flag("classifier_bias"),
            always_transforms=True,
            output_bias=options.flag("decoder_bias", True),
        ),
        embedding_dropout=options.fraction("embedding_dropout", 0),
    )


_LAYOUT = Layout(
    prefixes=("model.",),
    body={
        "embeddings.tokens": "embeddings.tok_embeddings.weight",
        "embeddings.norm": "embeddings.norm",
        "final_norm": "final_norm",
    },
    layers="layers",
    layer={
        "attention_norm": "attn_norm",
        "qkv": "attn.Wqkv",
        "attention_out": "attn.Wo",
        "mlp_norm": "mlp_norm",
        "up": "mlp.Wi",
        "down": "mlp.Wo",
    },
    heads={
        "transform.linear": "head.dense",
        "transform.norm": "head.norm",
        "classifier.out": "classifier",
        "tagger": "classifier",
        "span_head": "classifier",
        "output": "decoder.weight",
        "output_bias": "decoder.bias",
    },
    unused=r"(head|decoder)\..*",
)

MODERNBERT = Family(
    model_type="modernbert",
    architecture="ModernBert",
    language_model="ModernBertForMaskedLM",
    tokenizer="TokenizersBackend",
    overrules_tokenizer=True,
    defaults={
        "max_position_embeddings": 8192,
        "hidden_size": 768,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "intermediate_size": 1152,
        "hidden_act": "gelu",
        "global_rope_theta": 160_000,
        "local_rope_theta": 10_000,
    },
    spellings={"hidden_act": "hidden_activation"},
    read=_read,
    layouts=(_LAYOUT,),
)


class ModernBert(Encoder, families=(MODERNBERT,)):
    """ModernBERT: RoPE, GeGLU, layer norms before each half, and a window in two layers of three."""
