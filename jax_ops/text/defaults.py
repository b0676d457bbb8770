"""What an encoder's checkpoint says about its use: in the files of sentence-transformers, or the tokenizer's."""

import dataclasses
from typing import NamedTuple

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.text.tokenize.classes import Json
from jax_ops.text.tokenize.settings import TokenizerSettings, read_module_config

POOLINGS = ("mean", "cls", "max")

_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_UNSUPPORTED_MODULE_OPTIONS = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_USAGE_FILE = "config_sentence_transformers.json"


@dataclasses.dataclass(frozen=True)
class Defaults:
    max_length: int
    lowercase: bool
    prefix: str  # the default prompt of an embedding model
    classifier_prefix: str  # that of a cross-encoder, which goes before the first text
    pooling: str
    pools_prefix: bool
    normalize: bool


class _Pooling(NamedTuple):
    mode: str = "mean"
    includes_prompt: bool = True


def read_defaults(checkpoint: Checkpoint, longest: int, tokenizer: TokenizerSettings) -> Defaults:
    """`longest` is the most tokens that the model has positions for."""
    module_file, module = read_module_config(checkpoint)
    for option in _UNSUPPORTED_MODULE_OPTIONS:
        if module.get(option):
            raise checkpoint.error(f"{module_file}: the option {option} is not supported")
    usage = checkpoint.json(_USAGE_FILE)
    if usage.get("truncate_dim"):
        raise checkpoint.error(f"{_USAGE_FILE}: the option truncate_dim is not supported")
    if tokenizer.truncates_left:
        raise checkpoint.error("the tokenizer's option truncation_side = 'left' is not supported")
    limit = (
        tokenizer.overrides.get("model_max_length")
        or module.get("max_seq_length")
        or tokenizer.values.get("model_max_length", tokenizer.values.get("max_len"))
        or longest
    )
    if not isinstance(limit, int | float) or limit < 1:
        raise checkpoint.error(f"max_seq_length or model_max_length must be a number from 1 on, got {limit!r}")
    prompt = _read_prompt(checkpoint, usage)
    is_cross_encoder = usage.get("model_type") == "CrossEncoder"  # a class of sentence-transformers
    pooling, normalize = _read_modules(checkpoint)
    return Defaults(
        max_length=int(min(limit, longest)),
        lowercase=bool(module.get("do_lower_case")),
        prefix="" if is_cross_encoder else prompt,
        classifier_prefix=prompt if is_cross_encoder and checkpoint.file("modules.json") else "",
        pooling=pooling.mode,
        pools_prefix=pooling.includes_prompt,
        normalize=normalize,
    )


def _read_prompt(checkpoint: Checkpoint, usage: Json) -> str:
    name, prompts = usage.get("default_prompt_name"), usage.get("prompts") or {}
    if name is None:
        return ""
    if isinstance(prompts, dict) and isinstance(name, str):
        known = dict.fromkeys(("query", "document")) | prompts  # these two always exist, if only empty
        if name in known and isinstance(prompt := known[name] or "", str):
            return prompt
    raise checkpoint.error(f"{_USAGE_FILE}: default_prompt_name is {name!r:.60}, but prompts has no such text")


def _read_modules(checkpoint: Checkpoint) -> tuple[_Pooling, bool]:
    """How the checkpoint pools, and whether it normalises."""
    pooling, normalize = _Pooling(), False
    for module in checkpoint.json("modules.json", list):
        kind, path = (str(module.get("type")), module.get("path")) if isinstance(module, dict) else (repr(module), "")
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None
        if name == "Pooling":
            pooling = _read_pooling(checkpoint, f"{path}/config.json")
        elif name == "Normalize":
            normalize = True
        elif name != "Transformer" or path:
            raise checkpoint.error(f"modules.json: the module {kind} at {path!r} is not supported")
    return pooling, normalize


def _read_pooling(checkpoint: Checkpoint, name: str) -> _Pooling:
    if not (settings := checkpoint.json(name)):
        raise checkpoint.error(f"has no {name}, which modules.json asks for")
    flags = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    modes = settings.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else modes
    if mode not in POOLINGS:
        raise checkpoint.error(f"{name}: the pooling {mode} is not supported, only {', '.join(POOLINGS)}")
    return _Pooling(mode, settings.get("include_prompt", True))
