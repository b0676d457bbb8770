"""How the weights and heads of `Bert` are named in the checkpoints of each family."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jax_ops.checkpoint.reading import Checkpoint, Weights
from jax_ops.models import stored_weights
from jax_ops.models.bert_config import BertConfig
from jax_ops.models.stored_weights import WeightPath

# Buffers that are not weights, and the heads that only pre-training uses.
UNUSED = r"embeddings\.(position|token_type)_ids|(cls|lm_head|vocab_transform|vocab_layer_norm|vocab_projector)\..*"
CLASSIFIER = r"(pre_)?classifier\..*|qa_outputs\..*"

_ARCHITECTURES = {"bert": "Bert", "distilbert": "DistilBert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_BASE = {
    "embeddings.tokens": "embeddings.word_embeddings.weight",
    "embeddings.positions": "embeddings.position_embeddings.weight",
    "embeddings.types": "embeddings.token_type_embeddings.weight",
    "embeddings.norm": "embeddings.LayerNorm",
    "pooler": "pooler.dense",
}
_LAYER = {  # ours: (BERT's and RoBERTa's, DistilBERT's). Several names are stacked along the first axis.
    "qkv": (
        "attention.self.query attention.self.key attention.self.value",
        "attention.q_lin attention.k_lin attention.v_lin",
    ),
    "attention_out": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "up": ("intermediate.dense", "ffn.lin1"),
    "down": ("output.dense", "ffn.lin2"),
    "down_norm": ("output.LayerNorm", "output_layer_norm"),
}
_CLASSIFIERS = {
    "bert": {"classifier.out": "classifier"},
    "distilbert": {"classifier.hidden": "pre_classifier", "classifier.out": "classifier"},
    "roberta": {"classifier.hidden": "classifier.dense", "classifier.out": "classifier.out_proj"},
}
_MASKED_TOKEN_MATRICES = {
    "bert": "cls.predictions.decoder.weight",
    "distilbert": "vocab_projector.weight",
    "roberta": "lm_head.decoder.weight",
}
_TOKEN_HEADS = {"span_head": "qa_outputs", "tagger": "classifier"}


class Heads(NamedTuple):
    """What stands on top of the layers."""

    pooler: bool = False
    labels: tuple[str, ...] = ()
    labels_tokens: bool = False  # the labels are for each token, and not for the sequence
    spans: bool = False


def resolve_tying(checkpoint: Checkpoint, config: BertConfig, weights: Weights) -> None:
    """The token embeddings may be stored only as the output matrix of the head for masked tokens."""
    if checkpoint.config.get("tie_word_embeddings") is not False:
        weights.fall_back(_BASE["embeddings.tokens"], _MASKED_TOKEN_MATRICES[config.family])


def find_heads(checkpoint: Checkpoint, config: BertConfig, weights: Weights) -> Heads:
    """Told by the weights, because `architectures` can be wrong."""
    has = lambda module: f"{module}.weight" in weights or f"{module}.bias" in weights
    heads = Heads(pooler=has("pooler.dense"), spans=has("qa_outputs"))
    names = _CLASSIFIERS[config.family]
    has_hidden_layer = has(names.get("classifier.hidden", "pooler.dense"))
    # Only in BERT can the two kinds of classifier have the same weights, and then the name has to decide.
    named_tagger = "ForTokenClassification" in str(checkpoint.config.get("architectures"))
    named_classifier = "ForSequenceClassification" in str(checkpoint.config.get("architectures"))
    if has_hidden_layer:
        tagger = has("classifier") and config.family != "distilbert" and named_tagger
    else:
        tagger = has("classifier") and not named_classifier
    out = "classifier" if tagger else names["classifier.out"]
    if not has(out):
        return heads
    count = (*weights.shape(f"{out}.weight"), 0)[0]
    named = checkpoint.config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count)}
    if not isinstance(named, dict) or set(named) != set(map(str, range(count))):
        raise checkpoint.error(f"id2label in config.json must name the {count} labels of the weight {out}.weight")
    labels = tuple(str(named[str(i)]) for i in range(count))
    pooler = heads.pooler or (config.family == "bert" and not tagger)
    return heads._replace(pooler=pooler, labels=labels, labels_tokens=tagger)


def _stored_names(
    model: nnx.Module, config: BertConfig, prefix: str = ""
) -> Iterator[tuple[WeightPath, nnx.Param, list[str]]]:
    """Each weight with its path, and the names of its parts in a checkpoint."""
    modules = {ours: [prefix + theirs] for ours, theirs in _BASE.items()}
    modules |= {ours: [theirs] for ours, theirs in (_CLASSIFIERS[config.family] | _TOKEN_HEADS).items()}
    distilled = config.family == "distilbert"
    for i in range(config.num_layers):
        layer = f"{prefix}{'transformer' if distilled else 'encoder'}.layer.{i}."
        for ours, theirs in _LAYER.items():
            modules[f"layers.{i}.{ours}"] = [layer + name for name in theirs[distilled].split()]
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            module, leaf = ".".join(map(str, path[:-1])), path[-1]
            yield tuple(path), node, modules.get(f"{module}.{leaf}") or [f"{name}.{leaf}" for name in modules[module]]


def fill(model: nnx.Module, config: BertConfig, weights: Weights) -> None:
    """Reads every weight that is still only a shape."""
    for _, param, names in _stored_names(model, config):
        if isinstance(wanted := param.get_value(), jax.ShapeDtypeStruct):
            shape = (wanted.shape[0] // len(names), *wanted.shape[1:])
            parts = [weights.take(name, shape, wanted.dtype) for name in names]
            param.set_value(jax.device_put(np.concatenate(parts) if parts[1:] else parts[0]))


def stored_form(
    model: nnx.Module, outline: nnx.Module, config: BertConfig, heads: Heads
) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """The config and the tensors from which transformers builds the same model.

    `outline` is the module that `config` and `heads` describe, with shapes for weights.
    """
    arrays = stored_weights.described_weights(model, outline)
    if heads.labels:
        task = "ForTokenClassification" if heads.labels_tokens else "ForSequenceClassification"
    else:
        task = "ForQuestionAnswering" if heads.spans else "Model"
    tensors: dict[str, np.ndarray] = {}
    for path, _, names in _stored_names(outline, config, "" if task == "Model" else f"{config.family}."):
        tensors.update(zip(names, np.split(arrays[path], len(names)), strict=True))
    stored = stored_weights.with_dtype(config.as_stored(), tensors.values())
    stored["architectures"] = [_ARCHITECTURES[config.model_type] + task]
    if heads.labels:
        stored.pop("num_labels", None)
        stored["id2label"] = {str(i): label for i, label in enumerate(heads.labels)}
        stored["label2id"] = {label: i for i, label in enumerate(heads.labels)}
    return stored, tensors
