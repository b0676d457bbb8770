"""What an encoder's checkpoint says about its use: in the files of sentence-transformers, or the tokenizer's."""

import dataclasses
from typing import Any

from jax_ops.models.checkpoint import Checkpoint

POOLINGS = ("mean", "cls", "max")

_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_UNSUPPORTED = {
    "sentence_bert_config.json": ("processing_kwargs", "query_length", "document_length", "query_expansion"),
    "config_sentence_transformers.json": ("truncate_dim",),
}


@dataclasses.dataclass(frozen=True)
class Defaults:
    max_length: int
    lowercase: bool
    prefix: str
    pooling: str = "mean"
    pools_prefix: bool = True
    normalize: bool = False


def read_defaults(checkpoint: Checkpoint, longest: int) -> Defaults:
    """`longest` is the most tokens that the model has positions for."""
    for name, options in _UNSUPPORTED.items():
        for option in filter(checkpoint.json(name).get, options):
            raise checkpoint.error(f"{name}: the option {option} is not supported")
    encoder, tokenizer = checkpoint.json("sentence_bert_config.json"), checkpoint.json("tokenizer_config.json")
    if tokenizer.get("truncation_side") == "left":
        raise checkpoint.error("tokenizer_config.json: the option truncation_side = 'left' is not supported")
    limit = encoder.get("max_seq_length") or tokenizer.get("model_max_length") or longest
    if not isinstance(limit, int | float) or limit < 1:
        raise checkpoint.error(f"max_seq_length or model_max_length must be a number from 1 on, got {limit!r}")
    prompts = checkpoint.json("config_sentence_transformers.json")
    prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
    return Defaults(int(min(limit, longest)), bool(encoder.get("do_lower_case")), prefix, **_read_modules(checkpoint))


def _read_modules(checkpoint: Checkpoint) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for module in checkpoint.json("modules.json", list):
        kind, path = (str(module.get("type")), module.get("path")) if isinstance(module, dict) else (repr(module), "")
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None
        if name == "Pooling":
            found |= _read_pooling(checkpoint, f"{path}/config.json")
        elif name == "Normalize":
            found["normalize"] = True
        elif name != "Transformer" or path:
            raise checkpoint.error(f"modules.json: the module {kind} at {path!r} is not supported")
    return found


def _read_pooling(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    if not (settings := checkpoint.json(name)):
        raise checkpoint.error(f"has no {name}, which modules.json asks for")
    flags = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    modes = settings.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else modes
    if mode not in POOLINGS:
        raise checkpoint.error(f"{name}: the pooling {mode} is not supported, only {', '.join(POOLINGS)}")
    return {"pooling": mode, "pools_prefix": settings.get("include_prompt", True)}
