"""RoBERTa: BERT with positions that start after the pad id. XLM-R and CamemBERT differ only in their tokenizers."""

from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.families.bert import original
from jax_ops.models.spec import Config


def read_roberta(options: Options, pad_id: int | None = None) -> Config:
    config = original.read_bert(options)
    first = 1 + (options.size("pad_token_id", 1, least=0) if pad_id is None else pad_id)
    heads = replace(
        config.heads, pooling="cls", classifier_activation="tanh", drops_pooled=True, transform_activation="gelu"
    )
    return replace(config, first_position=first, max_length=config.max_length - first, heads=heads)


LAYOUT = replace(
    original.LAYOUT,
    prefixes=("roberta.",),
    heads={
        **original.LAYOUT.heads,
        "classifier.hidden": "classifier.dense",
        "classifier.out": "classifier.out_proj",
        "transform.linear": "lm_head.dense",
        "transform.norm": "lm_head.layer_norm",
        "output": "lm_head.decoder.weight",
        "output_bias": "lm_head.bias",
    },
    output_bias_twin="lm_head.decoder.bias",
)

ROBERTA = replace(
    original.BERT,
    model_type="roberta",
    architecture="Roberta",
    language_model="RobertaForMaskedLM",
    tokenizer="RobertaTokenizer",
    read=read_roberta,
    layouts=(LAYOUT,),
)
XLM_ROBERTA = replace(
    ROBERTA,
    model_type="xlm-roberta",
    architecture="XLMRoberta",
    language_model="XLMRobertaForMaskedLM",
    tokenizer="XLMRobertaTokenizer",
)
CAMEMBERT = replace(
    ROBERTA,
    model_type="camembert",
    architecture="Camembert",
    language_model="CamembertForMaskedLM",
    tokenizer="CamembertTokenizer",
)
