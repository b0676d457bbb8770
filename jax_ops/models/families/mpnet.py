"""MPNet: RoBERTa without token types, and with a bias for each distance between two tokens."""

import math
from dataclasses import replace

from jax_ops.checkpoint.options import Options
from jax_ops.models.encoder import Encoder
from jax_ops.models.families.bert.roberta import LAYOUT, ROBERTA, read_roberta
from jax_ops.models.spec import Config

_FARTHEST = 91  # the last bucket begins here


def _bucket(distance: int) -> int:
    """Each side has 16: one for each distance below 8, and then two for each doubling."""
    reach = abs(distance)
    bucket = reach if reach < 8 else 8 + math.floor(2 * math.log2(reach / 8))
    return bucket + 16 * (distance > 0)


def _read(options: Options) -> Config:
    options.require({"relative_attention_num_buckets": 32})
    buckets = tuple(map(_bucket, range(-_FARTHEST, _FARTHEST + 1)))
    return replace(read_roberta(options, pad_id=1), num_token_types=0, relative_buckets=buckets)


_LAYOUT = replace(
    LAYOUT,
    prefixes=("mpnet.",),
    body={**LAYOUT.body, "bucket_bias": "encoder.relative_attention_bias.weight"},
    layer={
        **LAYOUT.layer,
        "qkv": "attention.attn.q attention.attn.k attention.attn.v",
        "attention_out": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    },
)

MPNET = replace(
    ROBERTA,
    model_type="mpnet",
    architecture="MPNet",
    language_model="MPNetForMaskedLM",
    tokenizer="MPNetTokenizer",
    defaults={**ROBERTA.defaults, "vocab_size": 30527},
    read=_read,
    layouts=(_LAYOUT,),
)


class MPNet(Encoder, families=(MPNET,)):
    """MPNet: learned positions, and a relative bias that all layers share."""
