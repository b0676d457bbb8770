"""`jax_ops.load`."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_ops._core import gpus
from jax_ops.checkpoint.reading import Checkpoint, Source, as_dtype
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.requests import as_count, warn_caller
from jax_ops.models.lora import merge_adapters
from jax_ops.models.quantizing import check_format
from jax_ops.models.registry import from_pretrained
from jax_ops.models.transformer import Transformer
from jax_ops.text.assembly import LoadedModel
from jax_ops.text.devices import find_device
from jax_ops.text.in_memory import checkpoint_of, copy_for_inference
from jax_ops.text.model import TextModel


def load(
    source: Source | Transformer,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    *,
    max_batch_tokens: int | None = None,
    device: jax.Device | str | None = None,
    quantize: Literal["float8"] | None = None,
) -> TextModel:
    """Reads a checkpoint with its tokenizer, as a model that takes texts.

    Args:
        source: A hub id or a folder, of a model or of a PEFT LoRA adapter. Or a module that was read from one: its
            weights are copied, so its training may go on.
        revision: A branch, tag or commit on the hub.
        dtype: A float type or its name. By default a module's own; or else bfloat16 on a GPU from Ampere on, and
            otherwise float32.
        max_batch_tokens: The tokens that a device works on at a time, which bound the memory in use.
        device: The only one to use, or its name, such as "cpu" or "cuda:1". By default, all local ones.
        quantize: "float8" halves the layers' weights, and on Hopper speeds them up. See docs/quantization.md.

    Returns:
        The model. Its `tasks` tell which of its methods it can serve.
    """
    if not isinstance(source, str | os.PathLike | Transformer):
        raise TypeError(f"source must be a hub id, a folder or a module of jax_ops.models, got {type(source).__name__}")
    if quantize is not None:
        check_format(quantize)
    device = find_device(device)
    if dtype is None:
        dtype = source.dtype if isinstance(source, Transformer) else _default_dtype(device)
    dtype = as_dtype(dtype)
    budget = None if max_batch_tokens is None else as_count("max_batch_tokens", max_batch_tokens)

    def finish(module: Transformer) -> Transformer:
        return module.quantize(quantize) if quantize else merge_adapters(module)

    with (
        out_of_memory_advice("the weights do not fit, so choose a 16-bit dtype or a smaller model"),
        jax.set_mesh(None),  # in place of any that the caller has set
        jax.default_device(device) if device else contextlib.nullcontext(),
    ):
        if isinstance(source, Transformer):
            return _from_module(source, revision, dtype, budget, device, finish)
        checkpoint = Checkpoint(source, revision)
        return LoadedModel(checkpoint, lambda: finish(from_pretrained(checkpoint, dtype=dtype)), budget, device)


def _from_module(
    module: Transformer,
    revision: str | None,
    dtype: np.dtype,
    budget: int | None,
    device: jax.Device | None,
    finish: Callable[[Transformer], Transformer],
) -> TextModel:
    name, companions = f"the {type(module).__name__} module", module.config.companions
    if revision is not None:
        raise ValueError(f"{name} is in memory, and has no revision {revision!r}")
    if not companions.files:
        raise ValueError(f"{name} has no tokenizer: read it with from_pretrained, from a checkpoint that has one")
    if companions.lacking:
        warn_caller(f"{name} was read without {', '.join(companions.lacking)}, so its results may not be the model's")
    copy = functools.partial(copy_for_inference, module, dtype, device or jax.local_devices()[0])
    with checkpoint_of(module, name, json.loads(module.config.original)) as checkpoint:
        return LoadedModel(checkpoint, lambda: finish(copy()), budget, device, shares_programs=True)


def _default_dtype(device: jax.Device | None) -> str:
    devices = [device] if device else jax.local_devices()
    is_slow_in_bfloat16 = devices[0].platform == "cpu" or gpus.common(devices).capability < gpus.AMPERE
    return "float32" if is_slow_in_bfloat16 else "bfloat16"
