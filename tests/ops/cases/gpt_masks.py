import jax.numpy as jnp
import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec

MANY = np.int32([1, 0, 2] * 22_000)


def attention_mask(lengths, max_seq_len, prompt_lengths=None, max_prompt_length=0, dtype=bool):
    mask = np.zeros((len(lengths), max_seq_len, max_prompt_length + max_seq_len))
    for b, length in enumerate(lengths):
        for row in range(length):
            mask[b, row, : row + 1 + (0 if prompt_lengths is None else prompt_lengths[b])] = 1
    return mask


def padding_count(count, lengths, max_length, prompt_lengths=None, max_prompt_length=0):
    return count + max_length - lengths + (0 if prompt_lengths is None else max_prompt_length - prompt_lengths)


def mask_padding(masked, lengths, max_length, initial_step=0, prompt_lengths=None):
    masked = masked.copy()
    for row, used in np.ndenumerate(lengths + (0 if prompt_lengths is None else prompt_lengths)):
        for step in range(initial_step + used, initial_step + max_length) if masked.size else ():
            masked[row][step % masked.shape[-1]] = True
    return masked


def given(*args, **kwargs):
    """Lists become int32 arrays."""
    return lambda d: Args(*(np.int32(x) if isinstance(x, list) else x for x in args), **kwargs)


def ring(memory, lengths, *args):
    return lambda d: given(d.ints(4, *np.shape(lengths), memory) == 0, lengths, *args)(d)


SPECS = [
    Spec(
        jax_ops.build_decoder_attention_mask,
        attention_mask,
        dtypes=("float32",),
        cases={
            "prompts": given([5, 0, 13], 13, [2, 1, 3], 3),
            "odd bytes": given([131, 7], 131),
            "pairs of bytes": given([6], 6, [0], 4),
            "wide bfloat16": given([3, 17], 17, [1500, 0], 1503, dtype=jnp.bfloat16),
            "float32": given([3, 7], 7, dtype=np.float32),
            "many sequences": given(MANY, 2),
            "no sequences": given([], 4),
        },
        wrong_values={
            "lengths holds 9, but must lie between 0 and max_seq_len = 4": given([9], 4),
            "prompt_lengths holds 2000000000": given([4, 4], 4, [2_000_000_000, -9], 4),
        },
        wrong_types={"max_prompt_length must not be negative, got -1": given([1], 4, None, -1)},
    ),
    Spec(
        jax_ops.update_padding_count,
        padding_count,
        dtypes=("float32",),
        cases={
            "prompts": given([[1, 0], [4, 2]], [[3, 0], [5, 1]], np.array(5, np.int32), [[0, 2], [1, 1]], 2),
            "many sequences": given(MANY, MANY[::-1].copy(), 7),
            "no sequences": given([], [], 3),
        },
        wrong_values={
            "input_lengths holds 6, but must lie between 0 and max_input_length": given([0], [6], 5),
            "prompt_lengths holds 1": given([0], [5], 5, [1]),
        },
        wrong_types={"input_lengths must have shape": given([0, 0], [1], 5)},
    ),
    Spec(
        jax_ops.mask_padding_tokens,
        mask_padding,
        dtypes=("float32",),
        cases={
            "wrapping": ring(9, [[3, 0], [6, 1]], 7, np.array(14, np.int32), [[0, 2], [1, 1]]),
            "more padding than memory": ring(5, [0, 12, 9], 12),
            "long": ring(1000, [3, 700], 700, 555),
            "many sequences": ring(3, MANY, 2),
            "no memory": ring(0, [1], 2),
        },
        wrong_values={
            "input_lengths holds -4": ring(5, [-4, 2], 3),
            "prompt_lengths holds 2, .* max_input_length - input_lengths": ring(5, [2], 3, 0, [2]),
        },
        wrong_types={"masked_tokens must be bool, got int32": given([[0]], [1], 2)},
    ),
]
