"""What a decoder may attend to: masks, and counts of padding."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import as_size
from jax_ops._core.values import lengths_outside
from jax_ops.ops import costs


def _attention_mask(
    lengths: jax.Array, prompt_lengths: jax.Array | None, one: jax.Array, *, max_seq_len: int, max_prompt_length: int
) -> jax.Array:
    row, column = jnp.arange(max_seq_len)[:, None], jnp.arange(max_prompt_length + max_seq_len)
    prompts = 0 if prompt_lengths is None else prompt_lengths[:, None, None]
    allowed = (row < lengths[:, None, None]) & (column - row <= prompts)
    return allowed.astype(one.dtype)


def _mask_faults(
    lengths: jax.Array, prompt_lengths: jax.Array | None, one: jax.Array, *, max_seq_len: int, max_prompt_length: int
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
    """The causal mask, which is **True or 1 where attention is allowed**:

        out[b, row, column] = row < lengths[b] and column <= row + prompt_lengths[b]

    In FasterTransformer: `invokeBuildDecoderAttentionMask`.

    Args:
        lengths: Integers `[B]`.
        max_seq_len: Static. No length is greater.
        prompt_lengths: Integers `[B]`: how many keys come before the first query. By default, none.
        max_prompt_length: Static. No prompt length is greater.
        dtype: That of the result.

    Returns:
        `[B, max_seq_len, max_prompt_length + max_seq_len]`.
    """
    max_prompt_length = as_size("build_decoder_attention_mask", "max_prompt_length", max_prompt_length)
    one = np.ones((), jnp.dtype(dtype))
    sizes = {"max_seq_len": max_seq_len, "max_prompt_length": max_prompt_length}
    return _ATTENTION_MASK(lengths, prompt_lengths, one, **sizes, implementation=implementation)


def _outside(name: str, lengths: jax.Array, limit_name: str, limit: jax.Array) -> Fault:
    """For a limit that may be traced, and so cannot be quoted."""
    return Fault.where(
        (lengths < 0) | (lengths > limit), lengths, f"{name} holds {{}}, but must lie between 0 and {limit_name}"
    )


def _padding_count(
    count: jax.Array, lengths: jax.Array, max_length: jax.Array, prompt_lengths: jax.Array | None, max_prompt: jax.Array
) -> jax.Array:
    return count + (max_length - lengths) + (0 if prompt_lengths is None else max_prompt - prompt_lengths)


def _count_faults(
    count: jax.Array, lengths: jax.Array, max_length: jax.Array, prompt_lengths: jax.Array | None, max_prompt: jax.Array
) -> Iterator[Fault]:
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
    """`total_padding_count + (max_input_length - input_lengths) + (max_prompt_length - prompt_lengths)`.

    In FasterTransformer: `invokeUpdatePaddingCount`.

    Args:
        total_padding_count: Integers of any shape, such as `[B, W]`.
        input_lengths: Integers of that shape.
        max_input_length: The length that the inputs are padded to. It may be traced.
        prompt_lengths: Integers of that shape. Without them, the last term is left out.
        max_prompt_length: The length that the prompts are padded to. It may be traced.

    Returns:
        The new count, as int32.
    """
    operands = (total_padding_count, input_lengths, max_input_length, prompt_lengths, max_prompt_length)
    return _PADDING_COUNT(*operands, implementation=implementation)


def _mask_padding(
    masked: jax.Array,
    lengths: jax.Array,
    max_length: jax.Array,
    initial_step: jax.Array,
    prompt_lengths: jax.Array | None,
) -> jax.Array:
    memory = masked.shape[-1]
    used = lengths.clip(0, max_length)
    if prompt_lengths is not None:
        used += prompt_lengths.clip(0, max_length - used)
    first = initial_step % memory + used % memory
    steps_past_first = (jnp.arange(memory) - first[..., None]) % memory
    padding = max_length - used
    return masked | (steps_past_first < padding[..., None])


def _padding_faults(
    masked: jax.Array,
    lengths: jax.Array,
    max_length: jax.Array,
    initial_step: jax.Array,
    prompt_lengths: jax.Array | None,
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
    """Sets `masked_tokens[..., step % M]` to **True** at each step of padding, and keeps all else. Those steps are:

        input_lengths + prompt_lengths <= step - initial_step < max_input_length

    It costs only the flags written when `masked_tokens` is donated or carried by a loop.

    In FasterTransformer: `invokeMaskPaddingTokens`.

    Args:
        masked_tokens: bool `[..., M]`, a ring buffer of steps.
        input_lengths: Integers `[...]`.
        max_input_length: The padded length, which includes the prompt. It may be traced.
        initial_step: The step at which the sequences start. It may be traced.
        prompt_lengths: Integers `[...]`. By default, zeros.

    Returns:
        The new `masked_tokens`.
    """
    operands = (masked_tokens, input_lengths, max_input_length, initial_step, prompt_lengths)
    return _MASK_PADDING(*operands, implementation=implementation)


ref_build_decoder_attention_mask = twin(build_decoder_attention_mask)
ref_update_padding_count = twin(update_padding_count)
ref_mask_padding_tokens = twin(mask_padding_tokens)
