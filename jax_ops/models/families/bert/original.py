"""BERT, from which most encoders start."""

from collections.abc import Mapping
from dataclasses import replace

from jax_ops.checkpoint.layout import Layout
from jax_ops.checkpoint.options import Options
from jax_ops.models.families.common import ACTIVATIONS, read_block
from jax_ops.models.family import Family
from jax_ops.models.spec import Config, Dropout, HeadSpec, NormSpec


def read_bert(options: Options, activations: Mapping[str, str] = ACTIVATIONS, positions: str = "absolute") -> Config:
    options.require({"position_embedding_type": positions, "is_decoder": False})
    norm = NormSpec("layer", options.fraction("layer_norm_eps", 1e-12), bias=True)
    rate, probabilities = options.fraction("hidden_dropout_prob"), options.fraction("attention_probs_dropout_prob")
    block = read_block(options, activations=activations, norm=norm, norm_place="after")
    block = replace(block, dropout=Dropout(probabilities, attention_out=rate, down=rate))
    return Config(
        vocab_size=options.size("vocab_size"),
        max_length=options.size("max_position_embeddings"),
        block=block,
        layers=(block,) * options.size("num_hidden_layers", least=0),
        heads=HeadSpec(
            pooling="pooler",
            classifier_dropout=options.fraction("classifier_dropout", rate),
            transform_activation=options.choice("hidden_act", ACTIVATIONS),
            output_bias=True,
        ),
        learns_positions=positions == "absolute",
        num_token_types=options.size("type_vocab_size", least=0),
        embedding_dropout=rate,
    )


LAYOUT = Layout(
    prefixes=("bert.",),
    body={
        "embeddings.tokens": "embeddings.word_embeddings.weight",
        "embeddings.positions": "embeddings.position_embeddings.weight",
        "embeddings.types": "embeddings.token_type_embeddings.weight",
        "embeddings.norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
    },
    layers="encoder.layer",
    layer={
        "qkv": "attention.self.query attention.self.key attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "down_norm": "output.LayerNorm",
    },
    heads={
        "classifier.out": "classifier",
        "tagger": "classifier",
        "span_head": "qa_outputs",
        "transform.linear": "cls.predictions.transform.dense",
        "transform.norm": "cls.predictions.transform.LayerNorm",
        "output": "cls.predictions.decoder.weight",
        "output_bias": "cls.predictions.bias",
    },
    output_bias_twin="cls.predictions.decoder.bias",
    unused=r"embeddings\.(position|token_type)_ids|(cls|lm_head|vocab_(transform|layer_norm|projector))\..*",
)

BERT = Family(
    model_type="bert",
    architecture="Bert",
    language_model="BertForMaskedLM",
    tokenizer="BertTokenizer",
    defaults={
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
    },
    read=read_bert,
    layouts=(LAYOUT,),
)
