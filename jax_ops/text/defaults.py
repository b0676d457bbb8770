"""What a checkpoint says about its use: in the files of sentence-transformers, or the tokenizer's."""

import dataclasses
from typing import NamedTuple

from jax_ops.checkpoint.files import MODULES
from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.models.spec import Config
from jax_ops.text.steps import Normalize, Step, read_dense
from jax_ops.text.tokenize.classes import Json
from jax_ops.text.tokenize.settings import TokenizerSettings, read_module_config

POOLINGS = ("mean", "cls", "max", "last")

_STORED_POOLINGS = {"mean": "mean", "cls": "cls", "max": "max", "lasttoken": "last"}
_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_UNSUPPORTED_MODULE_OPTIONS = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_USAGE_FILE = "config_sentence_transformers.json"


@dataclasses.dataclass(frozen=True)
class Defaults:
    max_length: int
    lowercase: bool
    chats: bool  # texts to embed go through the chat template, if there is one
    prompts: dict[str, str]
    prefix: str  # the default prompt of an embedding model
    classifier_chats: bool
    classifier_prefix: str  # the default prompt of a cross-encoder, which goes before the first text
    pooling: str
    pools_prefix: bool
    steps: tuple[Step, ...]  # after the pooling, and without a last `Normalize`
    normalize: bool  # whether there is such a last one
    embedding_size: int  # after the steps
    truncate_dim: int  # what is kept of that


class _Pooling(NamedTuple):
    mode: str
    includes_prompt: bool = True


class _Modules(NamedTuple):
    pooling: _Pooling | None
    steps: list[Step]
    size: int


def read_defaults(checkpoint: Checkpoint, config: Config, tokenizer: TokenizerSettings, generates: bool) -> Defaults:
    longest = config.max_length
    module_file, module = read_module_config(checkpoint)
    for option in _UNSUPPORTED_MODULE_OPTIONS:
        if module.get(option):
            raise checkpoint.error(f"{module_file}: the option {option} is not supported")
    usage = checkpoint.json(_USAGE_FILE)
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
    prompts, prompt = _read_prompts(checkpoint, usage)
    is_cross_encoder = usage.get("model_type") == "CrossEncoder"  # a class of sentence-transformers
    has_modules = checkpoint.file(MODULES) is not None
    names_chats = "message" in (module.get("modality_config") or ())
    pooling, steps, size = _read_modules(checkpoint, config.hidden_size)
    if pooling is None:  # sentence-transformers goes by the name of the class, so GPT-2 gets the mean
        is_causal_lm = generates and "ForCausalLM" in str(checkpoint.config.get("architectures"))
        pooling = _Pooling("last" if is_causal_lm else "mean")
    normalize = bool(steps) and isinstance(steps[-1], Normalize)
    kept = usage.get("truncate_dim") or size
    if not isinstance(kept, int) or kept < 1:
        raise checkpoint.error(f"{_USAGE_FILE}: 'truncate_dim' must be a whole number from 1 on, got {kept!r:.60}")
    return Defaults(
        max_length=int(min(limit, longest)),
        lowercase=bool(module.get("do_lower_case")),
        chats=names_chats or not has_modules,
        prompts=prompts,
        prefix="" if is_cross_encoder else prompt,
        classifier_chats=is_cross_encoder and names_chats,
        classifier_prefix=prompt if is_cross_encoder and has_modules else "",
        pooling=pooling.mode,
        pools_prefix=pooling.includes_prompt,
        steps=tuple(steps[:-1] if normalize else steps),
        normalize=normalize,
        embedding_size=size,
        truncate_dim=min(kept, size),
    )


def _read_prompts(checkpoint: Checkpoint, usage: Json) -> tuple[dict[str, str], str]:
    """The prompts by name, and the default one."""
    name, stored = usage.get("default_prompt_name"), usage.get("prompts")
    known = dict.fromkeys(("query", "document")) | (stored if isinstance(stored, dict) else {})  # two always exist
    prompts = {key: prompt or "" for key, prompt in known.items() if isinstance(prompt, str | None)}
    if name is None:
        return prompts, ""
    if isinstance(name, str) and name in prompts:
        return prompts, prompts[name]
    raise checkpoint.error(f"{_USAGE_FILE}: default_prompt_name is {name!r:.60}, but prompts has no such text")


def _read_modules(checkpoint: Checkpoint, size: int) -> _Modules:
    pooling: _Pooling | None = None
    steps: list[Step] = []
    for module in checkpoint.json(MODULES, list):
        kind, path = (str(module.get("type")), module.get("path")) if isinstance(module, dict) else (repr(module), "")
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None
        if name == "Pooling":
            pooling = _read_pooling(checkpoint, f"{path}/config.json")
        elif name == "Normalize":
            steps.append(Normalize())
        elif name == "Dense" and pooling:
            steps.append(dense := read_dense(checkpoint, str(path), size))
            size = len(dense.weight)
        elif name != "Transformer" or path:
            place = " before a Pooling" if name == "Dense" else ""
            raise checkpoint.error(f"{MODULES}: the module {kind} at {path!r} is not supported{place}")
    return _Modules(pooling, steps, size)


def _read_pooling(checkpoint: Checkpoint, name: str) -> _Pooling:
    if not (settings := checkpoint.json(name)):
        raise checkpoint.error(f"has no {name}, which modules.json asks for")
    flags = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    modes = settings.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else modes
    if not isinstance(mode, str) or mode not in _STORED_POOLINGS:
        raise checkpoint.error(f"{name}: the pooling {mode} is not supported, only {', '.join(_STORED_POOLINGS)}")
    return _Pooling(_STORED_POOLINGS[mode], settings.get("include_prompt", True))
