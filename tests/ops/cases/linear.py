import jax_ops
from tests.ops.spec import Args, Spec

SPECS = [
    Spec(
        jax_ops.bert_linear_residual,
        lambda x, weight, bias, out: x @ weight.T + bias + out,
        cases={"small": lambda d: Args(d.floats(2, 5, 64), d.floats(24, 64), d.floats(24), d.floats(2, 5, 24))},
        has_kernel=lambda platform, arrays: False,
    )
]
