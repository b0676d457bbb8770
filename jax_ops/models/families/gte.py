"""GTE: BERT with RoPE and GeGLU."""

from dataclasses import replace

from jax_ops.checkpoint.layout import GatesLast
from jax_ops.checkpoint.options import Options
from jax_ops.models.encoder import Encoder
from jax_ops.models.families.bert.original import BERT, LAYOUT, read_bert
from jax_ops.models.families.common import GATED_ACTIVATIONS, POST_NORM_GATED_LAYER
from jax_ops.models.family import Json
from jax_ops.models.rope import read_rope
from jax_ops.models.spec import Biases, Config


def _modernize(config: Json) -> Json:
    """Older files ask for code of their own. Its "ntk" RoPE has a larger base, and is then slowed evenly."""
    options = GTE.options(config)
    options.require({"layer_norm_type": "layer_norm", "logn_attention_scale": False})
    modern = {key: value for key, value in config.items() if key != "auto_map"}
    scaling = Options(options.section("rope_scaling"))
    if "ntk" in (scaling.values.get("type"), scaling.values.get("rope_type")):
        scaling.require({"mixed_b": None})
        factor, head_size = (
            scaling.positive("factor"),
            options.size("hidden_size") / options.size("num_attention_heads"),
        )
        modern["rope_theta"] = factor * options.positive("rope_theta")
        modern["rope_scaling"] = {"rope_type": "linear", "factor": factor ** (2 / head_size)}
    return modern


def _read(options: Options) -> Config:
    config = read_bert(options, GATED_ACTIVATIONS, positions="rope")
    block = replace(
        config.block,
        rope=read_rope(options, config.block.head_size),
        biases=Biases(up=False),
        dropout=replace(config.block.dropout, inner=config.block.dropout.down),
    )
    heads = replace(config.heads, transform_activation="gelu")
    return replace(config, block=block, layers=(block,) * config.num_layers, heads=heads)


# transformers writes the older names, unless it is told to keep its own.
_OWN_LAYOUT = replace(
    LAYOUT,
    prefixes=("gte.", "new."),
    layers="layers",
    layer=POST_NORM_GATED_LAYER,
    heads={
        **LAYOUT.heads,
        "transform.linear": "lm_head.dense",
        "transform.norm": "lm_head.layer_norm",
        "output": "lm_head.decoder.weight",
        "output_bias": "lm_head.decoder.bias",
    },
    output_bias_twin=None,
)
_LAYOUT = replace(
    _OWN_LAYOUT,
    layers="encoder.layer",
    layer={
        "qkv": "attention.qkv_proj",
        "attention_out": "attention.o_proj",
        "attention_norm": "attn_ln",
        "up": GatesLast("mlp.up_gate_proj"),
        "down": "mlp.down_proj",
        "down_norm": "mlp_ln",
    },
    heads={**_OWN_LAYOUT.heads, "transform.norm": "lm_head.norm"},
)

GTE = replace(
    BERT,
    model_type="gte",
    former_model_type="new",
    architecture="Gte",
    language_model="GteForMaskedLM",
    tokenizer="XLMRobertaTokenizer",
    defaults={
        **BERT.defaults,
        "vocab_size": 250048,
        "max_position_embeddings": 8192,
        "type_vocab_size": 1,
        "attention_probs_dropout_prob": 0,
        "rope_theta": 160_000,
    },
    modernize=_modernize,
    read=_read,
    layouts=(_LAYOUT, _OWN_LAYOUT),
)


class Gte(Encoder, families=(GTE,)):
    """GTE from version 1.5 on: RoPE, GeGLU, and a norm after each residual sum."""
