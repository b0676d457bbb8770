"""What a decoder may attend to: masks, and counts of padding."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import as_size
from jax_ops._core.values import lengths_outside
from jax_ops.ops import costs


def _attention_mask(lengths: Any, prompt_lengths: Any, one: Any, *, max_seq_len: int, max_prompt_length: int) -> Any:
    row, column = jnp.arange(max_seq_len)[:, None], jnp.arange(max_prompt_length + max_seq_len)
    prompts = 0 if prompt_lengths is None else prompt_lengths[:, None, None]
    return ((row < lengths[:, None, None]) & (column - row <= prompts)).astype(one.dtype)


def _mask_faults(
    lengths: Any, prompt_lengths: Any, one: Any, *, max_seq_len: int, max_prompt_length: int
) -> Iterator[Fault]:
    yield lengths_outside("lengths", lengths, "max_seq_len", max_seq_len)
    if prompt_lengths is not None:
        yield lengths_outside("prompt_lengths", prompt_lengths, "max_prompt_length", max_prompt_length)


_ATTENTION_MASK = Op(
    "build_decoder_attention_mask",
    "lengths: Index[B], prompt_lengths: Index[B]?, one: Data[] -> Data[B max_seq_len max_prompt_length+max_seq_len]",
    _attention_mask,
    independent=["B"],
    faults=_mask_faults,
)


def build_decoder_attention_mask(
    lengths: jax.Array,
    max_seq_len: int,
    prompt_lengths: jax.Array | None = None,
    max_prompt_length: int = 0,
    *,
    dtype: DTypeLike = bool,
    implementation: Implementation = None,
) -> jax.Array:
    """The causal mask `[B, max_seq_len, max_prompt_length + max_seq_len]`: **True or 1 where attention is allowed**.

    That is where `row < lengths[b]` and `column <= row + prompt_lengths[b]`.

    In FasterTransformer: `invokeBuildDecoderAttentionMask`.
    """
    max_prompt_length = as_size("build_decoder_attention_mask", "max_prompt_length", max_prompt_length)
    sizes = {"max_seq_len": max_seq_len, "max_prompt_length": max_prompt_length}
    return _ATTENTION_MASK(
        lengths, prompt_lengths, np.ones((), jnp.dtype(dtype)), **sizes, implementation=implementation
    )


def _outside(name: str, lengths: jax.Array, limit_name: str, limit: jax.Array) -> Fault:
    """For a limit that may be traced, and so cannot be quoted."""
    return Fault.where(
        (lengths < 0) | (lengths > limit), lengths, f"{name} holds {{}}, but must lie between 0 and {limit_name}"
    )


def _padding_count(count: Any, lengths: Any, max_length: Any, prompt_lengths: Any, max_prompt: Any) -> jax.Array:
    return count + (max_length - lengths) + (0 if prompt_lengths is None else max_prompt - prompt_lengths)


def _count_faults(count: Any, lengths: Any, max_length: Any, prompt_lengths: Any, max_prompt: Any) -> Iterator[Fault]:
    yield _outside("input_lengths", lengths, "max_input_length", max_length)
    if prompt_lengths is not None:
        yield _outside("prompt_lengths", prompt_lengths, "max_prompt_length", max_prompt)


_PADDING_COUNT = Op(
    "update_padding_count",
    "total_padding_count: Index[...], input_lengths: Index[...], max_input_length: Index[],"
    " prompt_lengths: Index[...]?, max_prompt_length: Index[] -> Index[...]",
    _padding_count,
    independent=["..."],
    aliases={"total_padding_count": 0},
    faults=_count_faults,
    prefer_reference=costs.on_gpu,
)


def update_padding_count(
    total_padding_count: jax.Array,
    input_lengths: jax.Array,
    max_input_length: int | jax.Array,
    prompt_lengths: jax.Array | None = None,
    max_prompt_length: int | jax.Array = 0,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """The count plus `max_input_length - input_lengths`, plus `max_prompt_length - prompt_lengths` if those are given.

    All arrays share one shape.

    In FasterTransformer: `invokeUpdatePaddingCount`.
    """
    operands = (total_padding_count, input_lengths, max_input_length, prompt_lengths, max_prompt_length)
    return _PADDING_COUNT(*operands, implementation=implementation)


def _mask_padding(masked: Any, lengths: Any, max_length: Any, initial_step: Any, prompt_lengths: Any) -> jax.Array:
    memory = masked.shape[-1]
    used = lengths.clip(0, max_length)
    if prompt_lengths is not None:
        used += prompt_lengths.clip(0, max_length - used)
    first = initial_step % memory + used % memory
    return masked | ((jnp.arange(memory) - first[..., None]) % memory < (max_length - used)[..., None])


def _padding_faults(
    masked: Any, lengths: Any, max_length: Any, initial_step: Any, prompt_lengths: Any
) -> Iterator[Fault]:
    yield _outside("input_lengths", lengths, "max_input_length", max_length)
    if prompt_lengths is not None:
        yield _outside("prompt_lengths", prompt_lengths, "max_input_length - input_lengths", max_length - lengths)


_MASK_PADDING = Op(
    "mask_padding_tokens",
    "masked_tokens: Bool[... M], input_lengths: Index[...], max_input_length: Index[], initial_step: Index[],"
    " prompt_lengths: Index[...]? -> Bool[... M]",
    _mask_padding,
    independent=["..."],
    aliases={"masked_tokens": 0},
    faults=_padding_faults,
)


def mask_padding_tokens(
    masked_tokens: jax.Array,
    input_lengths: jax.Array,
    max_input_length: int | jax.Array,
    initial_step: int | jax.Array = 0,
    prompt_lengths: jax.Array | None = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """The bool ring buffer `masked_tokens[..., M]` with **True** set at the steps of padding, and all else kept.

    Those are `step % M` for each `step` from `initial_step + input_lengths + prompt_lengths` up to, but not including,
    `initial_step + max_input_length`. Here `max_input_length` includes the prompt. It costs only the flags written
    when `masked_tokens` is donated or carried by a loop.

    In FasterTransformer: `invokeMaskPaddingTokens`.
    """
    operands = (masked_tokens, input_lengths, max_input_length, initial_step, prompt_lengths)
    return _MASK_PADDING(*operands, implementation=implementation)


ref_build_decoder_attention_mask = twin(build_decoder_attention_mask)
ref_update_padding_count = twin(update_padding_count)
ref_mask_padding_tokens = twin(mask_padding_tokens)
