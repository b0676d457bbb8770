"""Turns a module of any family into a config and tensors, and makes sure that the one describes the others."""

import dataclasses
import json
from typing import TYPE_CHECKING

import jax
import numpy as np
from flax import nnx

from jax_ops.checkpoint.layout import Layout, WeightPath
from jax_ops.checkpoint.weights import Array
from jax_ops.models.family import Family
from jax_ops.models.heads import Heads, label_names
from jax_ops.models.loading import Blueprint, head_counts, params
from jax_ops.models.spec import GLOBAL, LOCAL, Config

if TYPE_CHECKING:
    from jax_ops.models.transformer import Transformer

_LABEL_OPTIONS = ("id2label", "label2id", "num_labels", "problem_type")


def stored_form(model: "Transformer", family: Family) -> tuple[dict[str, object], dict[str, Array]]:
    """The config and the tensors from which transformers builds the same model.

    A user may have dropped layers, grown a table or changed the head, so all of that is measured.
    """
    heads, layout = _measured_heads(model), family.layouts[0]
    options = _measured_options(model, family)
    if heads._replace(pooler=False) != model._heads._replace(pooler=False):  # they told of the head that went
        options = {key: value for key, value in options.items() if key not in _LABEL_OPTIONS}
    heads = written_heads(model, family)
    options |= _head_options(model, family, heads)
    if heads.labels:
        options.pop("num_labels", None)
    try:
        config = family.parse(options)
    except ValueError as error:
        raise ValueError(f"cannot save the model: {error}") from None

    arrays = _described_weights(model, model._outline(Blueprint(config, heads)))
    _check_layers(model, config)
    tensors: dict[str, Array] = {}
    for path, array in arrays.items():
        tensors |= layout.tensors(path, array, written_prefix(layout, heads), head_counts(config))
    if layout.output_bias_twin and heads.logits and not config.tied:
        tensors[layout.output_bias_twin] = arrays["output_bias",]

    # transformers rounds every weight to the config's type, so weights of several types are named as float32.
    dtypes = {array.dtype.name for array in arrays.values()}
    options.pop("torch_dtype", None)  # the former name of dtype
    return options | {"dtype": dtypes.pop() if len(dtypes) == 1 else "float32"}, tensors


def written_heads(model: "Transformer", family: Family) -> Heads:
    """Tied embeddings give a decoder logits even where the checkpoint has no head, and it is saved as it came."""
    heads = _measured_heads(model)
    had_no_head = json.loads(model.config.original).get("architectures") == [f"{family.architecture}Model"]
    if had_no_head and model.config.tied and model.output is None:
        return heads._replace(logits=heads.logits and model.transform is not None)
    return heads


def written_prefix(layout: Layout, heads: Heads) -> str:
    if heads.spans and layout.answer_prefix:
        return layout.answer_prefix
    return layout.prefixes[0] if heads.labels or heads.spans or heads.logits else ""


def _measured_options(model: "Transformer", family: Family) -> dict[str, object]:
    config, layout = model.config, family.layouts[0]
    sizes = {  # option: (as it was read, as it is now)
        "vocab_size": (config.vocab_size, _size(model, layout.table("tokens"), 0)),
        "num_hidden_layers": (config.num_layers, len(model.layers)),
    }
    if config.learns_positions:
        rows = config.first_position + config.max_length
        sizes["max_position_embeddings"] = (rows, _size(model, layout.table("positions"), 0))
    if config.num_token_types:
        sizes["type_vocab_size"] = (config.num_token_types, _size(model, layout.table("types"), 0))
    if len(model.layers):
        sizes["intermediate_size"] = (config.intermediate_size, _size(model, ("layers", 0, "down", "weight"), 1))
    changes: dict[str, object] = {key: now for key, (then, now) in sizes.items() if now != then}

    options = family.options(json.loads(config.original))
    if options.has("layer_types") or len({spec.window for spec in config.layers}) > 1:
        is_local = [follow(model, ("layers", i, "spec", "window")) is not None for i in range(len(model.layers))]
        changes["layer_types"] = [LOCAL if local else GLOBAL for local in is_local]
    return options.changed(changes)


def _measured_heads(model: "Transformer") -> Heads:
    """A head of another size than the labels' gets the labels of a new head."""
    labels: tuple[str, ...] = ()
    if model.classifier is not None or model.tagger is not None:
        last_layer = ("classifier", "out") if model.tagger is None else ("tagger",)
        count = _size(model, (*last_layer, "weight"), 0)
        labels = model.labels if count == len(model.labels) else label_names(count)
    needs_pooler = model.classifier is not None and model.config.heads.pooling == "pooler"
    return Heads(
        pooler=model.pooler is not None or needs_pooler,
        labels=labels,
        labels_tokens=model.tagger is not None,
        spans=model.span_head is not None,
        logits=model._heads.logits,
    )


def _head_options(model: "Transformer", family: Family, heads: Heads) -> dict[str, object]:
    if heads.labels:
        task = "ForTokenClassification" if heads.labels_tokens else "ForSequenceClassification"
        return {
            "architectures": [family.architecture + task],
            "id2label": {str(i): label for i, label in enumerate(heads.labels)},
            "label2id": {label: i for i, label in enumerate(heads.labels)},
        }
    if heads.logits:
        return {"architectures": [family.language_model], "tie_word_embeddings": model.output is None}
    return {"architectures": [family.architecture + ("ForQuestionAnswering" if heads.spans else "Model")]}


def _check_layers(model: "Transformer", config: Config) -> None:
    """Weights alone do not show a layer's window or RoPE."""
    for i, (layer, spec) in enumerate(zip(model.layers, config.layers, strict=True)):
        if dataclasses.replace(layer.spec, intermediate_size=spec.intermediate_size) != spec:
            raise ValueError(f"cannot save the model: no {config.model_type} config describes its layer {i}")


def _described_weights(model: nnx.Module, outline: nnx.Module) -> dict[WeightPath, Array]:
    """The weights of `model`, which must be just those of `outline`, the module that its config would build.

    They are looked up by path, because a walk of the model meets a layer that is used twice only once.
    """
    shapes = {path: param.get_value().shape for path, param in params(outline)}
    for path, _ in params(model):
        if path not in shapes:
            raise _refusal(path, "has no place in a checkpoint of its family")
    arrays = {path: np.asarray(_weight(model, path)) for path in shapes}
    for path, array in arrays.items():
        if array.shape != shapes[path]:
            raise _refusal(path, f"has the shape {array.shape}, but the rest of the model implies {shapes[path]}")
    return arrays


def _size(model: nnx.Module, path: WeightPath, axis: int) -> int:
    shape = _weight(model, path).shape
    if len(shape) <= axis:
        raise _refusal(path, f"has the shape {shape}")
    return shape[axis]


def _weight(model: nnx.Module, path: WeightPath) -> jax.Array | Array:
    node = follow(model, path)
    value = node.get_value() if isinstance(node, nnx.Variable) else node
    if not isinstance(value, jax.Array | np.ndarray):
        raise _refusal(path, "is missing")
    return value


def follow(model: nnx.Module, path: WeightPath) -> object:
    """What lies at `path`, or None."""
    node: object = model
    for step in path:
        is_list = isinstance(step, int) and isinstance(node, nnx.List | list | tuple)
        node = node[step] if is_list else getattr(node, str(step), None)  # type: ignore[index]
    return node


def _refusal(path: WeightPath, fault: str) -> ValueError:
    return ValueError(f"cannot save the model: the weight {'.'.join(map(str, path))} {fault}")
