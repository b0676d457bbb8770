"""The forward ops of one form of attention, with and without the log-sum-exp."""

import functools
from collections.abc import Callable, Iterable

import jax

from jax_ops._core import Chainable, Fault, Implementation, Op, Problem
from jax_ops._core.arguments import as_static
from jax_ops._core.signature import FLOAT8
from jax_ops.ops.attention.backward import Backward
from jax_ops.ops.attention.form import COUNTER_BYTES, Form, Operand, empty_heads_obstacle
from jax_ops.ops.attention.variant import Variant, check_head_groups
from jax_ops.ops.linear.limits import hopper_unsupported

WithLse = tuple[jax.Array, jax.Array]


def _float8_obstacle(problem: Problem, platform: str) -> str | None:
    if problem["D"] % 16 or not 0 < problem["D"] <= 256:
        return f"the kernel needs heads of a multiple of 16, up to 256, got {problem['D']}"
    return hopper_unsupported(problem, "the kernel")


class Attention:
    """`faults` is as for `Op`."""

    def __init__(self, form: Form, faults: Callable[..., Iterable[Fault]]) -> None:
        forward_op = functools.partial(
            Op,
            label=form.name,
            independent=form.independent,
            check=lambda problem: check_head_groups(form.name, problem["H"], problem["G"]),
            faults=faults,
            workspace=lambda problem, platform: COUNTER_BYTES if platform == "cuda" else 0,
            prepare=lambda platform, *operands, **attrs: [form.work_list(platform, operands, attrs, by_key=False)],
            chainable=Chainable(awaited=list(form.projections)),
        )
        signature = f"{form.operand_terms} -> {form.out_term}"
        self._plain = forward_op(form.name, signature, lambda *operands, **attrs: form.reference(*operands, **attrs)[0])
        self._with_lse = forward_op(
            f"{form.name}_with_lse",
            f"{signature}, {form.log_sum_exp_term}",
            form.reference,
            unsupported=empty_heads_obstacle,
        )
        self._to_float8 = forward_op(
            f"{form.name}_to_float8",
            f"{form.operand_terms} -> F8[{form.query_axes} H D]",
            lambda *operands, **attrs: form.reference(*operands, **attrs)[0].astype(FLOAT8),
            unfused=lambda *operands, **attrs: self._plain(*operands, **attrs).astype(FLOAT8),
            unsupported=_float8_obstacle,
            label=None,
        )
        backward = Backward(form)
        self._plain.define_vjp(backward.without_lse, self._plain_saving_both)
        self._with_lse.define_vjp(backward.with_lse, self._saving_both)

    def __call__(
        self, *arrays: Operand, variant: Variant, return_lse: bool, implementation: Implementation, **own: int
    ) -> jax.Array | WithLse:
        """`arrays` are the form's projections and layout, and `own` the attributes of its twin."""
        op = self._with_lse if as_static(self._plain.label, "return_lse", return_lse) else self._plain
        operands = *arrays, *variant.tables, variant.dropout_seeds
        return op(*operands, implementation=implementation, **variant.attrs, **own)

    def to_float8(self, *arrays: Operand, variant: Variant, implementation: Implementation, **own: int) -> jax.Array:
        return self._to_float8(*arrays, *variant.tables, None, implementation=implementation, **variant.attrs, **own)

    def _saving_both(
        self, *operands: Operand, implementation: Implementation, **attrs: float
    ) -> tuple[WithLse, WithLse]:
        results = self._with_lse(*operands, implementation=implementation, **attrs)
        return results, results

    def _plain_saving_both(
        self, *operands: Operand, implementation: Implementation, **attrs: float
    ) -> tuple[jax.Array, WithLse]:
        results = self._with_lse(*operands, implementation=implementation, **attrs)
        return results[0], results
