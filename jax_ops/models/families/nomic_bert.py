"""NomicBERT: BERT with RoPE and SwiGLU, and without biases."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.encoder import Encoder
from jax_ops.models.families.bert.original import BERT, LAYOUT, read_bert
from jax_ops.models.families.common import GATED_ACTIVATIONS, POST_NORM_GATED_LAYER
from jax_ops.models.family import Json
from jax_ops.models.rope import read_rope
from jax_ops.models.spec import Biases, Config

_FORMER_NAMES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_FORMER_SWITCHES = (
    "causal",
    "prenorm",
    "parallel_block",
    "use_rms_norm",
    "rotary_emb_interleaved",
    "moe_every_n_layers",
)
_FORMER_BIASES = ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")


def _modernize(config: Json) -> Json:
    """Older files ask for code of their own, which has more options."""
    implemented = {"activation_function": "swiglu", "rotary_emb_fraction": 1, "rotary_emb_scale_base": None}
    Options(config).require(implemented | dict.fromkeys(_FORMER_SWITCHES + _FORMER_BIASES, False))
    former = {name: config[old] for name, old in _FORMER_NAMES.items() if config.get(old) is not None}
    if config.get("rotary_scaling_factor"):  # beyond this length, RoPE would follow each batch's longest text
        former["max_position_embeddings"] = config.get("max_trained_positions", 2048)
    return former | {key: value for key, value in config.items() if key != "auto_map"}


def _read(options: Options) -> Config:
    config = read_bert(options, GATED_ACTIVATIONS, positions="rope")
    head_size = options.size("head_dim", config.block.head_size)
    biases = Biases(qkv=False, attention_out=False, up=False, down=False)
    block = replace(config.block, head_size=head_size, rope=read_rope(options, head_size), biases=biases)
    return replace(config, block=block, layers=(block,) * config.num_layers)


# transformers writes the older names, unless it is told to keep its own.
_OWN_LAYOUT = replace(
    LAYOUT,
    prefixes=("nomic_bert.", "bert."),
    layers="layers",
    layer=POST_NORM_GATED_LAYER,
    heads={**LAYOUT.heads, "transform.norm": "cls.predictions.transform.layer_norm"},
)
_LAYOUT = replace(
    _OWN_LAYOUT,
    body={**LAYOUT.body, "embeddings.norm": "emb_ln"},
    layers="encoder.layers",
    layer={
        "qkv": "attn.Wqkv",
        "attention_out": "attn.out_proj",
        "attention_norm": "norm1",
        "up": "mlp.fc12 mlp.fc11",
        "down": "mlp.fc2",
        "down_norm": "norm2",
    },
)

NOMIC_BERT = replace(
    BERT,
    model_type="nomic_bert",
    architecture="NomicBert",
    language_model="NomicBertForMaskedLM",
    defaults={
        **BERT.defaults,
        "vocab_size": 30528,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        "rope_theta": 1000,
    },
    modernize=_modernize,
    read=_read,
    layouts=(_LAYOUT, _OWN_LAYOUT),
)


class NomicBert(Encoder, families=(NOMIC_BERT,)):
    """NomicBERT: RoPE, SwiGLU, and a norm after each residual sum."""
