import jax_ops
from tests.ops.cases.ragged_padding import MANY, packed, to_padded
from tests.ops.spec import Spec


def unpack_logits(logits, cuts, max_seq_len, fill):
    return tuple(to_padded(side, cuts, max_seq_len, fill) for side in logits.T)


SPECS = [
    Spec(
        jax_ops.bert_unpack_start_end_logits,
        unpack_logits,
        dtypes=("float32", "float16"),
        cases={"ragged": packed([3, 0, 6], (2,), 6, fill=-8.0), "many sequences": packed(MANY, (2,), 3, fill=0)},
        wrong_values={"length 6, longer than max_seq_len = 5": packed([6], (2,), 5)},
        wrong_types={r"logits must have shape \[T, 2\]": packed([6], (3,), 6)},
    ),
]
