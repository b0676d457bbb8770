import numpy as np

import jax_ops
from tests.ops.cases.gpt_masks import MANY
from tests.ops.spec import Args, Spec


def set_alibi(biases, stopped, lengths, slopes, positions):
    biases, lengths = biases.copy(), lengths.copy()
    for b in range(min(len(biases), len(lengths))):
        biases[b, :, 0, lengths.flat[b]] = positions.flat[b] * slopes
        lengths[b] *= not stopped.flat[b]
    return biases, lengths


def alibi(batch, heads, width, lengths, slope_type=None):
    def case(d):
        shape, slopes = np.shape(lengths), d.floats(heads).astype(slope_type or d.dtype)
        stopped = (np.arange(np.size(lengths)) % 3 != 1).reshape(shape)
        return Args(d.floats(batch, heads, 1, width), stopped, np.int32(lengths), slopes, d.ints(3000, *shape))

    return case


SPECS = [
    Spec(
        jax_ops.set_alibi_mask_value,
        set_alibi,
        cases={
            "a flag for each row": alibi(3, 4, 6, [5, 0, 2]),
            "more flags, as columns": alibi(2, 3, 7, [[6], [1], [99], [4]], np.float32),
            "fewer flags": alibi(3, 2, 4, [3]),
            "many sequences": alibi(len(MANY), 1, 3, MANY),
            "no sequences": alibi(0, 2, 3, [2]),
        },
        wrong_values={
            "seq_lens holds 6, outside the 6 slots of input_data": alibi(2, 2, 6, [1, 6]),
            "seq_lens holds -1": alibi(2, 2, 6, [-1, 2]),
        },
        wrong_types={r"stop_flags must have shape \[N\]": alibi(2, 2, 6, [[1, 1], [1, 1]])},
    ),
]
