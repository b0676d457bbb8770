"""The models and workloads of the encoder cases, which all sides share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.harness import ENCODERS, TEXTS, Encoder, Workload, sized
from benchmarks.harness.sizes import BERT_VOCABULARY, SHORT_AND_LONG, SMALL_CALLS

Config = dict[str, Any]  # as in a config.json of transformers


def bert_config(encoder: Encoder) -> Config:
    return {
        "model_type": "bert",
        "vocab_size": BERT_VOCABULARY,
        "num_hidden_layers": encoder.depth,
        "hidden_size": encoder.hidden,
        "num_attention_heads": encoder.heads,
        "intermediate_size": 4 * encoder.hidden,
    }


BERTS = {  # those that have peers
    **ENCODERS,
    "bert-large": sized(Encoder(24, 1024, 16), Encoder(3, 128, 2)),
    "width256": sized(Encoder(12, 256, 4), Encoder(2, 64, 1)),
}
MODERNBERT = {
    "model_type": "modernbert",
    "vocab_size": 128,  # the layers never read the table
    "num_hidden_layers": sized(22, 4),
    "hidden_size": sized(768, 64),
    "num_attention_heads": sized(12, 2),
    "intermediate_size": sized(1152, 96),
    "norm_eps": 1e-5,
    "local_attention": sized(128, 8),
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160_000,
    "local_rope_theta": 10_000,
}
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 128,
    "tie_word_embeddings": True,
    "num_hidden_layers": sized(28, 2),
    "hidden_size": sized(1024, 64),
    "num_attention_heads": sized(16, 4),
    "num_key_value_heads": sized(8, 2),
    "head_dim": sized(128, 32),
    "intermediate_size": sized(3072, 192),
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
}
CONFIGS: dict[str, Config] = {
    **{model: bert_config(encoder) for model, encoder in BERTS.items()},
    "width312": bert_config(sized(Encoder(4, 312, 12), Encoder(1, 52, 2))) | {"intermediate_size": sized(1200, 200)},
    "width512": bert_config(sized(Encoder(8, 512, 8), Encoder(1, 128, 2))),
    "modernbert": MODERNBERT,
    "qwen3": QWEN3,
}
IN_FLOAT8 = ("bert-base", "bert-large", "minilm", "modernbert", "qwen3")


class Case(NamedTuple):
    model: str
    texts: str
    float8: bool = False

    @property
    def name(self) -> str:
        model = f"{self.model}-float8" if self.float8 else self.model
        return f"encoder/{model}/{self.texts}"

    @property
    def workload(self) -> Workload:
        return (TEXTS | SHORT_AND_LONG | SMALL_CALLS)[self.texts]


def cases() -> Iterator[Case]:
    yield from (Case(model, texts) for model in ENCODERS for texts in TEXTS | SMALL_CALLS)
    yield from (Case(model, texts) for model in CONFIGS for texts in SHORT_AND_LONG)
    yield from (Case(model, texts, float8=True) for model in IN_FLOAT8 for texts in SHORT_AND_LONG)
