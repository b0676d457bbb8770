"""Turns a module's adapters into the config and tensors of PEFT."""

import json
import statistics
from typing import TYPE_CHECKING

import numpy as np
from flax import nnx

from jax_ops.checkpoint.adapter import LABELS, PREFIX, Selection
from jax_ops.checkpoint.layout import Layout, Transposed
from jax_ops.checkpoint.weights import Array
from jax_ops.models.family import Family
from jax_ops.models.heads import Heads
from jax_ops.models.loading import head_counts
from jax_ops.models.lora import (
    TASK_HEADS,
    AdaptedLinear,
    Adapter,
    Site,
    adapted_parts,
    base_params,
    sites,
)
from jax_ops.models.saving import follow, written_heads, written_prefix

if TYPE_CHECKING:
    from jax_ops.models.transformer import Transformer


def stored_adapter(model: "Transformer", family: Family) -> tuple[dict[str, object], dict[str, Array], dict[str, str]]:
    """The config, the tensors and their metadata, from which PEFT builds the same model on the same base."""
    if not adapted_parts(model):
        raise ValueError(f"{type(model).__name__}: this model has no adapters to save; models.add_lora adds them")
    layout, heads, origin = family.layouts[-1], written_heads(model, family), model.config.origin
    prefix = written_prefix(layout, heads)
    whole, tensors = _whole_modules(model, layout, prefix)
    linears = [site for site in sites(model, layout, prefix) if not whole.surrounds(site.name)]

    ranks, alphas, is_transposed = {}, {}, False
    for site in linears:
        if (adapter := _adapter_at(site)) is not None:
            stored = layout.arrangement((*site.path, "weight"))
            order = stored.to_theirs(np.array(site.rows) - adapter.start, head_counts(model.config)).astype(int)
            b = np.asarray(adapter.b[...])[order]
            tensors |= {f"{site.name}.lora_A.weight": np.asarray(adapter.a[...]), f"{site.name}.lora_B.weight": b}
            ranks[site.name], alphas[site.name] = b.shape[1], adapter.alpha
            is_transposed |= isinstance(stored, Transposed)

    # The short names, unless they would also stand for a module that has no adapter.
    ends = Selection(tuple({name.rpartition(".")[2] for name in ranks}))
    others = [site.name for site in linears if site.name not in ranks]
    if model.pooler is None and "pooler" in layout.body:  # transformers may make one
        others.append(layout.body["pooler"])
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    config: dict[str, object] = {
        "peft_type": "LORA",
        "base_model_name_or_path": origin.address,
        "revision": origin.revision,
        "target_modules": sorted(ranks if any(name in ends for name in others) else ends.names),
        "modules_to_save": list(whole.names) or None,
        "r": rank,
        "rank_pattern": {f"^{name}": own for name, own in ranks.items() if own != rank},
        "lora_alpha": alpha,
        "alpha_pattern": {f"^{name}": own for name, own in alphas.items() if own != alpha},
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
        **_task_options(model, family, heads),
    }
    metadata = {LABELS: json.dumps(heads.labels)} if heads.labels else {}
    return config, {PREFIX + name: tensor for name, tensor in tensors.items()}, metadata


def _whole_modules(model: "Transformer", layout: Layout, prefix: str) -> tuple[Selection, dict[str, Array]]:
    """The task's head and whatever else is trained beside the adapters, with their tensors."""
    weights, modules = base_params(model), set()
    for path, param in weights.items():
        if path[0] in TASK_HEADS or isinstance(param, nnx.LoRAParam):
            names = layout.names(path, prefix)
            modules |= {(name.partition(".") if layout.is_head(path) else name.rpartition("."))[0] for name in names}
    whole, tensors = Selection(tuple(sorted(modules))), dict[str, Array]()
    for path, param in weights.items():
        if any(map(whole.surrounds, layout.names(path, prefix))):
            owner = follow(model, path[:-1])
            value = owner.merged().weight if isinstance(owner, AdaptedLinear) and path[-1] == "weight" else param
            tensors |= layout.tensors(path, np.asarray(value[...]), prefix, head_counts(model.config))
    return whole, tensors


def _adapter_at(site: Site) -> Adapter | None:
    adapters = site.linear.adapters if isinstance(site.linear, AdaptedLinear) else []
    return next((adapter for adapter in adapters if site.rows.start in adapter.rows), None)


def _task_options(model: "Transformer", family: Family, heads: Heads) -> dict[str, object]:
    if heads.labels:
        return {"task_type": "TOKEN_CLS" if heads.labels_tokens else "SEQ_CLS"}
    if heads.spans:
        return {"task_type": "QUESTION_ANS"}
    if not heads.logits:
        return {"task_type": "FEATURE_EXTRACTION"}
    if model._generates:
        return {"task_type": "CAUSAL_LM"}
    return {"auto_mapping": {"base_model_class": family.language_model, "parent_library": "transformers"}}
