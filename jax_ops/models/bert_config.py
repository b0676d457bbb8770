"""The settings of an encoder, read from a config.json of any of the four families."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from jax_ops.checkpoint.files import Companions
from jax_ops.checkpoint.options import ACTIVATIONS, check_fixed, read_choice, read_option

MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")

# Options of transformers that change the computation, each with the one value that is implemented.
_FIXED = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False, "pruned_heads": {}}

# field: (its key in BERT and RoBERTa, its key in DistilBERT, the default of transformers)
_KEYS: dict[str, tuple[str, str, Any]] = {
    "vocab_size": ("vocab_size", "vocab_size", 30522),
    "hidden_size": ("hidden_size", "dim", 768),
    "num_layers": ("num_hidden_layers", "n_layers", 12),
    "num_heads": ("num_attention_heads", "n_heads", 12),
    "intermediate_size": ("intermediate_size", "hidden_dim", 3072),
    "num_positions": ("max_position_embeddings", "max_position_embeddings", 512),
    "num_token_types": ("type_vocab_size", "", 2),
    "epsilon": ("layer_norm_eps", "", 1e-12),
    "hidden_dropout": ("hidden_dropout_prob", "dropout", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout", 0.1),
    "initializer_range": ("initializer_range", "initializer_range", 0.02),
}


@dataclasses.dataclass(frozen=True)
class BertConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    intermediate_size: int
    num_positions: int
    num_token_types: int  # 0 where there is no such table
    epsilon: float
    activation: str
    hidden_dropout: float
    attention_dropout: float
    initializer_range: float
    classifier_dropout: float
    first_position: int
    original: str = dataclasses.field(repr=False)  # as JSON, to be saved with whatever else it holds
    companions: Companions = dataclasses.field(default=Companions(), repr=False)

    @property
    def max_length(self) -> int:
        return self.num_positions - self.first_position

    @property
    def family(self) -> str:
        """XLM-R is RoBERTa with another tokenizer."""
        return self.model_type.removeprefix("xlm-")

    def as_stored(self) -> dict[str, object]:
        """What config.json is to hold: the options that were read, with the sizes and rates of these fields."""
        stored = json.loads(self.original)
        for field, (key, distilled_key, _) in _KEYS.items():
            if key := distilled_key if self.model_type == "distilbert" else key:
                stored[key] = getattr(self, field)
        return stored

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "BertConfig":
        model_type = config.get("model_type", "bert")
        if model_type not in MODEL_TYPES:
            raise ValueError(f"Bert does not support the model type {model_type!r}, only {', '.join(MODEL_TYPES)}")
        check_fixed(config, _FIXED)
        distilled = model_type == "distilbert"
        defaults = {"num_layers": 6, "num_token_types": 0} if distilled else {}
        fields = {
            field: read_option(config, distilled_key if distilled else key, defaults.get(field, default))
            for field, (key, distilled_key, default) in _KEYS.items()
        }
        if not fields["num_heads"] or fields["hidden_size"] % fields["num_heads"]:
            raise ValueError(f"{fields['num_heads']} attention heads do not divide hidden size {fields['hidden_size']}")
        head_dropout = ("seq_classif_dropout", 0.2) if distilled else ("classifier_dropout", fields["hidden_dropout"])
        activation = read_choice(config, "activation" if distilled else "hidden_act", "gelu", ACTIVATIONS)
        return cls(
            **fields,
            model_type=model_type,
            activation=ACTIVATIONS[activation],
            classifier_dropout=read_option(config, *head_dropout),
            first_position=read_option(config, "pad_token_id", 1) + 1 if model_type.endswith("roberta") else 0,
            original=json.dumps({**config, "model_type": model_type}, sort_keys=True),
        )
