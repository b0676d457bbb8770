"""DistilBERT: BERT without token types or a pooler, under other names."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.families.bert.original import BERT, LAYOUT, read_bert
from jax_ops.models.spec import Config, NormSpec


def _read(options: Options) -> Config:
    config = read_bert(options)
    dropout = replace(config.block.dropout, attention_out=0.0)
    block = replace(config.block, norm=NormSpec("layer", 1e-12, bias=True), dropout=dropout)
    rate = options.fraction("seq_classif_dropout", 0.2)
    heads = replace(config.heads, pooling="cls", classifier_activation="relu", classifier_dropout=rate)
    return replace(config, block=block, layers=(block,) * config.num_layers, heads=heads, num_token_types=0)


_LAYOUT = replace(
    LAYOUT,
    prefixes=("distilbert.",),
    layers="transformer.layer",
    layer={
        "qkv": "attention.q_lin attention.k_lin attention.v_lin",
        "attention_out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "down_norm": "output_layer_norm",
    },
    heads={
        **LAYOUT.heads,
        "classifier.hidden": "pre_classifier",
        "transform.linear": "vocab_transform",
        "transform.norm": "vocab_layer_norm",
        "output": "vocab_projector.weight",
        "output_bias": "vocab_projector.bias",
    },
    output_bias_twin=None,
)

DISTILBERT = replace(
    BERT,
    model_type="distilbert",
    architecture="DistilBert",
    language_model="DistilBertForMaskedLM",
    defaults={**BERT.defaults, "num_hidden_layers": 6},
    spellings={
        "hidden_size": "hidden_size dim",
        "num_hidden_layers": "num_hidden_layers n_layers",
        "num_attention_heads": "num_attention_heads n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    read=_read,
    layouts=(_LAYOUT,),
)
