"""The reverse-mode rule of attention, given the result and log-sum-exp that its forward pass saved."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import Op, Problem
from jax_ops.ops.attention.form import COUNTER_BYTES, Form, Operand, empty_heads_obstacle
from jax_ops.ops.attention.variant import Tables

# The kernels return the tables' gradients side by side, as [H, P]; see TableGradients in ffi/attention/backward.h.
_SLOPE, _SINK, _FIRST_BIAS = range(3)
_EXACT_SUM_BYTES = 256  # ffi/common/exact_sum.h
_QUERY_STATE_BYTES = 12


def _table_columns(tables: Tables) -> int:
    if all(table is None for table in tables):
        return 0
    return _FIRST_BIAS + (0 if tables.relative_bias is None else tables.relative_bias.shape[1])


def _side_by_side(tables: Tables, heads: int) -> jax.Array:
    joined = jnp.zeros((heads, _table_columns(tables)), jnp.float32)
    for table, columns in zip(tables, (_SLOPE, slice(_FIRST_BIAS, None), _SINK), strict=True):
        if table is not None:
            joined = joined.at[:, columns].set(table)
    return joined


def _apart(joined: jax.Array) -> Tables:
    return Tables(joined[:, _SLOPE], joined[:, _FIRST_BIAS:], joined[:, _SINK]) if joined.shape[1] else Tables()


class Backward:
    """The backward op of one form."""

    def __init__(self, form: Form) -> None:
        self._form = form
        out, log_sum_exp = form.out_term, form.log_sum_exp_term
        gradients = ", ".join(f"Float[{axes}]" for axes in form.projections.values())
        self._op = Op(
            f"{form.name}_backward",
            f"{form.operand_terms}, out: {out}, log_sum_exp: {log_sum_exp}, d_out: {out}, d_log_sum_exp: {log_sum_exp}?"
            f" -> {gradients}, F32[H P]",
            self._reference,
            independent=form.independent,
            workspace=self._workspace,
            unsupported=empty_heads_obstacle,
            prepare=lambda platform, *operands, **attrs: [
                form.work_list(platform, operands, attrs, by_key) for by_key in (False, True)
            ],
        )

    def with_lse(self, *operands: Operand, **attrs: Any) -> tuple[Operand, ...]:
        """From `(*operands, out, log_sum_exp, d_out, d_log_sum_exp)` to a gradient for each operand."""
        given = self._form.split(operands)
        *d_projections, d_tables = self._op(*operands, P=_table_columns(given.tables), **attrs)
        d_layout, d_seeds = [None] * len(given.layout), None
        return *d_projections, *d_layout, *_apart(d_tables), d_seeds

    def without_lse(self, *operands: Operand, **attrs: Any) -> tuple[Operand, ...]:
        return self.with_lse(*operands, None, **attrs)

    def _workspace(self, problem: Problem, platform: str) -> int:
        queries = math.prod(problem[axis] for axis in self._form.query_axes.split())
        states = _QUERY_STATE_BYTES * queries if platform == "cuda" else 0
        return COUNTER_BYTES + problem["H"] * (_EXACT_SUM_BYTES * problem["P"] + states)

    def _reference(self, *operands: Operand, P: int, **attrs: Any) -> tuple[jax.Array, ...]:
        projections, layout, tables, seeds, rest = self._form.split(operands)
        _saved_out, _saved_log_sum_exp, d_out, d_log_sum_exp = rest
        (out, log_sum_exp), pull_back = jax.vjp(
            lambda projections, tables: self._form.reference(*projections, *layout, *tables, seeds, **attrs),
            projections,
            jax.tree.map(lambda table: table.astype(jnp.float32), tables),
        )
        if d_log_sum_exp is None:
            d_log_sum_exp = jnp.zeros_like(log_sum_exp)
        d_projections, d_tables = pull_back((d_out, d_log_sum_exp))
        return *d_projections, _side_by_side(d_tables, heads=out.shape[-2])
