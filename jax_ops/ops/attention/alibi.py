"""ALiBi: attention biases that are linear in the position."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import Array, as_size


def alibi_slopes(num_heads: int) -> jax.Array:
    """BLOOM's slopes: `out[h] = 2 ** (-8 * (h + 1) / num_heads)` for a power of two. Plain jnp, with no kernel or twin.

    In transformers: the slopes inside BLOOM's `build_alibi_tensor`.

    Args:
        num_heads: Static. Any other number takes the slopes of the power of two below it, and then every other slope
            of the one above.

    Returns:
        float32 `[num_heads]`.
    """
    num_heads = as_size("alibi_slopes", "num_heads", num_heads)
    power_of_two = 2 ** max(0, num_heads.bit_length() - 1)
    heads = np.arange(num_heads)
    steps = np.where(heads < power_of_two, heads + 1, heads - power_of_two + 0.5)
    return jnp.asarray(2 ** (-8 / power_of_two * steps), jnp.float32)


def _set_value(
    biases: jax.Array, stopped: jax.Array, lengths: jax.Array, slopes: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    count, width = min(len(biases), len(lengths)), biases.shape[-1]
    to_batch = (0, len(biases) - count)
    slots = jnp.where(lengths < 0, width, lengths)  # a write at `width` is dropped
    slots = jnp.pad(slots[:count], to_batch, constant_values=width)
    positions = jnp.pad(positions[:count], to_batch)
    values = positions[:, None].astype(jnp.float32) * slopes

    def write(row: jax.Array, slot: jax.Array, value: jax.Array) -> jax.Array:
        return row.at[:, 0, slot].set(value.astype(row.dtype), mode="drop", unique_indices=True)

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
    """Writes one decoding step's bias, and keeps all else. For each `b < min(B, N)`, stopped or not:

        input_data[b, h, 0, seq_lens[b]] = tgt_pos[b] * alibi_slopes[h]
        sequence_lengths[b] = 0 if stop_flags[b] else seq_lens[b]

    It costs only the values written when `input_data` is donated or carried by a loop.

    In PaddleNLP: `set_alibi_mask_value`.

    Args:
        input_data: `[B, H, 1, S]`.
        stop_flags: bool `[N]` or `[N, 1]`.
        seq_lens: Integers `[N]` or `[N, 1]`: the slots to write.
        alibi_slopes: `[H]`. The product is taken in float32.
        tgt_pos: Integers `[N]` or `[N, 1]`: the positions of the new tokens.

    Returns:
        `(input_data, sequence_lengths)`. The lengths have the shape of `seq_lens`, and are not advanced.
    """
    flags, lengths, positions = map(_without_unit_axis, (stop_flags, seq_lens, tgt_pos))
    op = _SET_VALUE_BY_ROWS if np.shape(input_data)[:1] == np.shape(lengths) else _SET_VALUE
    biases, lengths = op(input_data, flags, lengths, alibi_slopes, positions, implementation=implementation)
    return biases, lengths.reshape(np.shape(seq_lens))


def _without_unit_axis(column: jax.Array) -> Array:
    return np.squeeze(column, 1) if np.shape(column)[1:] == (1,) else column


ref_set_alibi_mask_value = twin(set_alibi_mask_value)
