"""Rearrangements of a padded batch."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import axis_size
from jax_ops._core.values import lengths_outside
from jax_ops.ops import costs
from jax_ops.ops.ragged.batch import look_up, take_rows


def _transpose(x: jax.Array, skip: jax.Array | None, *, length: int) -> jax.Array:
    if skip is None:
        missing_rows = max(0, length - len(x))
        padding = [(0, missing_rows)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x[:length], padding).swapaxes(0, 1)
    index = jnp.minimum(skip, len(x))[:, None] + jnp.arange(length, dtype=jnp.int32)
    return jax.vmap(lambda column, rows: take_rows(column, rows, True), in_axes=(1, 0))(x, index)


def _skip_faults(x: jax.Array, skip: jax.Array | None, *, length: int) -> Iterator[Fault]:
    if skip is not None:
        yield Fault.where(skip < 0, skip, "skip must not be negative, got {}")


_TRANSPOSE = Op(
    "transpose_axis01",
    "x: Data[M N ...], skip: Index[N]? -> Data[N length ...]",
    _transpose,
    independent=["N", "..."],
    faults=_skip_faults,
    prefer_reference=costs.plain_transpose,
)


def transpose_axis01(
    x: jax.Array, skip: jax.Array | None = None, *, length: int | None = None, implementation: Implementation = None
) -> jax.Array:
    """`out[j, i] = x[i + skip[j], j]`, or 0 past the end of `x`: a swap of the first two axes.

    In FasterTransformer: `invokeTransposeAxis01`.

    Args:
        x: `[M, N, ...]`.
        skip: Integers `[N]`, from 0 on. By default, zeros.
        length: Static. By default, `M`.

    Returns:
        `[N, length, ...]`.
    """
    length = axis_size(x, 0) if length is None else length
    return _TRANSPOSE(x, skip, length=length, implementation=implementation)


def _last_token(hidden: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.where(lengths[:, None] == 0, jnp.zeros((), hidden.dtype), jax.vmap(look_up)(hidden, lengths - 1))


def _length_faults(padded: jax.Array, lengths: jax.Array | None) -> Iterator[Fault]:
    if lengths is not None:
        yield lengths_outside("lengths", lengths, "S", padded.shape[1])


_LAST_TOKEN = Op(
    "last_token_hidden_state",
    "hidden: Data[B S E], lengths: Index[B] -> Data[B E]",
    _last_token,
    independent=["B", "E"],
    faults=_length_faults,
    prefer_reference=costs.on_gpu,
)


def last_token_hidden_state(
    hidden: jax.Array, lengths: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`out[b] = hidden[b, lengths[b] - 1]`.

    In FasterTransformer: `invokeLookupHiddenStateOfLastToken`.

    Args:
        hidden: `[B, S, E]`.
        lengths: Integers `[B]`, from 0 to `S`.

    Returns:
        `[B, E]`, with zeros for an empty sequence.
    """
    return _LAST_TOKEN(hidden, lengths, implementation=implementation)


def _tile(ids: jax.Array, lengths: jax.Array, prompt_lengths: jax.Array | None, *, beam_width: int) -> list[jax.Array]:
    arrays = (ids, lengths, jnp.zeros_like(lengths) if prompt_lengths is None else prompt_lengths)
    return [jnp.broadcast_to(x[:, None], (len(x), beam_width, *x.shape[1:])) for x in arrays]


_TILE = Op(
    "tile_gpt_inputs",
    "input_ids: Data[B S], input_lengths: Index[B], prompt_lengths: Index[B]?"
    " -> Data[B beam_width S], Index[B beam_width], Index[B beam_width]",
    _tile,
    independent=["B"],
    prefer_reference=costs.on_gpu,
)


def tile_gpt_inputs(
    input_ids: jax.Array,
    input_lengths: jax.Array,
    beam_width: int,
    prompt_lengths: jax.Array | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, ...]:
    """`out[b, w] = x[b]` for each input: a copy for every beam. Padding is copied unchanged.

    In FasterTransformer: `invokeTileGptInputs` and `invokeTileGptPromptInputs`.

    Args:
        input_ids: `[B, S]`.
        input_lengths: Integers `[B]`.
        beam_width: `W`. Static.
        prompt_lengths: Integers `[B]`.

    Returns:
        `(ids[B, W, S], lengths[B, W])`, and third `prompt_lengths[B, W]` if they are given.
    """
    tiled = _TILE(input_ids, input_lengths, prompt_lengths, beam_width=beam_width, implementation=implementation)
    return tiled[:2] if prompt_lengths is None else tiled


def _sum_rows(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    if lengths is not None:
        real = jnp.arange(x.shape[1]) < lengths[:, None]
        x = jnp.where(real[..., None], x, 0)
    return x.sum(1, dtype=jnp.float32)


_SUM_ROWS = Op(
    "sum_length_dimension",
    "x: Float[B S E], lengths: Index[B]? -> F32[B E]",
    _sum_rows,
    independent=["B", "E"],
    faults=_length_faults,
    prefer_reference=costs.few_strips,
)


def sum_length_dimension(
    x: jax.Array, lengths: jax.Array | None = None, *, implementation: Implementation = None
) -> jax.Array:
    """`out[b] = x[b, :lengths[b]].sum(0)`.

    In FasterTransformer: `invokeSumLengthDimension`.

    Args:
        x: `[B, S, E]`.
        lengths: Integers `[B]`, from 0 to `S`. By default, all `S` rows are summed.

    Returns:
        float32 `[B, E]`.
    """
    return _SUM_ROWS(x, lengths, implementation=implementation)


ref_transpose_axis01 = twin(transpose_axis01)
ref_last_token_hidden_state = twin(last_token_hidden_state)
ref_tile_gpt_inputs = twin(tile_gpt_inputs)
ref_sum_length_dimension = twin(sum_length_dimension)
