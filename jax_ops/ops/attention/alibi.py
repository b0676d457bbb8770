"""ALiBi: attention biases that are linear in the position."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import as_size


def alibi_slopes(num_heads: int) -> jax.Array:
    """BLOOM's slopes for any number of heads: float32 `[num_heads]`. Plain jnp, with no kernel or twin.

    For a power of two `n`, they are `2 ** (-8 * (h + 1) / n)`. Heads past the last power of two take every other
    slope of the next one.

    In transformers: the slopes inside BLOOM's `build_alibi_tensor`.
    """
    num_heads = as_size("alibi_slopes", "num_heads", num_heads)
    power, heads = 2 ** max(0, num_heads.bit_length() - 1), np.arange(num_heads)
    return jnp.asarray(2 ** (-8 / power * np.where(heads < power, heads + 1, heads - power + 0.5)), jnp.float32)


def _set_value(biases: Any, stopped: Any, lengths: Any, slopes: Any, positions: Any) -> tuple[jax.Array, jax.Array]:
    count, width = min(len(biases), len(lengths)), biases.shape[-1]
    slots = jnp.pad(jnp.where(lengths < 0, width, lengths)[:count], (0, len(biases) - count), constant_values=width)
    values = jnp.pad(positions[:count], (0, len(biases) - count))[:, None].astype(jnp.float32) * slopes
    write = lambda row, slot, value: row.at[:, 0, slot].set(value.astype(row.dtype), mode="drop", unique_indices=True)
    if biases.size:
        biases = jax.vmap(write)(biases, slots, values)
    return biases, jnp.where(stopped & (jnp.arange(len(lengths)) < count), 0, lengths)


def _slot_faults(biases: jax.Array, stopped: jax.Array, lengths: jax.Array, *rest: jax.Array) -> Iterator[Fault]:
    slots, width = lengths[: len(biases)], biases.shape[-1]
    yield Fault.where(
        (slots < 0) | (slots >= width), slots, f"seq_lens holds {{}}, outside the {width} slots of input_data"
    )


def _declare(independent: list[str]) -> Op:
    return Op(
        "set_alibi_mask_value",
        "input_data: Float[B H 1 S], stop_flags: Bool[N], seq_lens: Index[N], alibi_slopes: Weight[H],"
        " tgt_pos: Index[N] -> Float[B H 1 S], Index[N]",
        _set_value,
        independent=independent,
        aliases={"input_data": 0},
        faults=_slot_faults,
    )


# The batch can be cut into shards only where the flags and the biases have the same rows.
_SET_VALUE, _SET_VALUE_BY_ROWS = _declare([]), _declare(["B N"])


def set_alibi_mask_value(
    input_data: jax.Array,
    stop_flags: jax.Array,
    seq_lens: jax.Array,
    alibi_slopes: jax.Array,
    tgt_pos: jax.Array,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Writes one decoding step's bias into `input_data[B, H, 1, S]`, and returns `(input_data, sequence_lengths)`.

    `stop_flags` (bool), `seq_lens` and `tgt_pos` are `[N]` or `[N, 1]`. For each `b < min(B, N)`, stopped or not,
    `input_data[b, h, 0, seq_lens[b]]` becomes `tgt_pos[b] * alibi_slopes[h]`, multiplied in float32, and the length
    becomes 0 where `stop_flags[b]`. All else is kept: lengths are not advanced, and have the shape of `seq_lens`. It
    costs only the values written when `input_data` is donated or carried by a loop.

    In PaddleNLP: `set_alibi_mask_value`.
    """
    flags, lengths, positions = map(_without_unit_axis, (stop_flags, seq_lens, tgt_pos))
    op = _SET_VALUE_BY_ROWS if np.shape(input_data)[:1] == np.shape(lengths) else _SET_VALUE
    biases, lengths = op(input_data, flags, lengths, alibi_slopes, positions, implementation=implementation)
    return biases, lengths.reshape(np.shape(seq_lens))


def _without_unit_axis(column: Any) -> Any:
    return np.squeeze(column, 1) if np.shape(column)[1:] == (1,) else column


ref_set_alibi_mask_value = twin(set_alibi_mask_value)
