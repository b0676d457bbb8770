"""ELECTRA: BERT whose embeddings may be narrower than its layers."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.families.bert.original import BERT, LAYOUT, read_bert
from jax_ops.models.spec import Config


def _read(options: Options) -> Config:
    config, width = read_bert(options), options.size("embedding_size", 128)
    heads = replace(
        config.heads, pooling="cls", classifier_activation="gelu", drops_pooled=True, transform_activation="gelu"
    )
    return replace(config, embedding_size=None if width == config.hidden_size else width, heads=heads)


_LAYOUT = replace(
    LAYOUT,
    prefixes=("electra.",),
    body={**LAYOUT.body, "projection": "embeddings_project"},
    heads={
        **LAYOUT.heads,
        "classifier.hidden": "classifier.dense",
        "classifier.out": "classifier.out_proj",
        "transform.linear": "generator_predictions.dense",
        "transform.norm": "generator_predictions.LayerNorm",
        "output": "generator_lm_head.weight",
        "output_bias": "generator_lm_head.bias",
    },
    output_bias_twin=None,
    # Google's base models hold a projection that their own config leaves out.
    unused=r"embeddings\.(position|token_type)_ids|(embeddings_project|(generator|discriminator)_\w+)\..*",
)

ELECTRA = replace(
    BERT,
    model_type="electra",
    architecture="Electra",
    language_model="ElectraForMaskedLM",
    defaults={**BERT.defaults, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024},
    read=_read,
    layouts=(_LAYOUT,),
)
