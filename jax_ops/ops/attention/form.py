"""What sets one form of attention apart from the others. ffi/attention/handlers.cc lists the same forms."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import jax

from jax_ops._core import Problem
from jax_ops.ops.attention.variant import TABLE_TERMS, Tables, Variant, Window

Operand = jax.Array | None

COUNTER_BYTES = 256  # kCounterBytes: the start of a workspace, through which blocks share out the work


class VariantAttrs(TypedDict):
    """The static fields of a `Variant`, as an op's reference gets them."""

    scale: float
    softcap: float
    left: int
    right: int
    dropout_rate: float


class Operands(NamedTuple):
    projections: Sequence[Operand]
    layout: Sequence[Operand]
    tables: Tables
    dropout_seeds: Operand
    rest: Sequence[Operand]  # those that only the backward pass has


@dataclasses.dataclass(frozen=True)
class Form:
    """
    Attributes:
        name: Of the public op, and of its plain handler.
        projections: The axes of the queries, keys and values, by their names.
        layout: The terms of the signature that say where the sequences lie.
        query_axes: The axes of the result before its heads.
        seed_axes: Those of the dropout seeds.
        independent: As for `Op`.
        twin: From `(*projections, *layout, variant, **the form's own attributes)` to the result and log-sum-exp.
        schedule: From `(*projections, *layout, window=, by_key=)` to a work list for the CUDA kernels.
    """

    name: str
    projections: Mapping[str, str]
    layout: Sequence[str]
    query_axes: str
    twin: Callable[..., tuple[jax.Array, jax.Array]]
    schedule: Callable[..., jax.Array]
    seed_axes: str = "H"
    independent: Sequence[str] = ()

    @property
    def operand_terms(self) -> str:
        projections = [f"{name}: Float[{axes}]" for name, axes in self.projections.items()]
        return ", ".join([*projections, *self.layout, TABLE_TERMS, f"dropout_seeds: U32[{self.seed_axes}]?"])

    @property
    def out_term(self) -> str:
        return f"Float[{self.query_axes} H D]"

    @property
    def log_sum_exp_term(self) -> str:
        return f"F32[{self.query_axes} H]"

    def split(self, operands: Sequence[Operand]) -> Operands:
        layout_start = len(self.projections)
        layout_end = layout_start + len(self.layout)
        slopes, relative_bias, sinks, seeds, *rest = operands[layout_end:]
        tables = Tables(slopes, relative_bias, sinks)
        return Operands(operands[:layout_start], operands[layout_start:layout_end], tables, seeds, rest)

    def reference(
        self,
        *operands: Operand,
        scale: float,
        softcap: float,
        left: int,
        right: int,
        dropout_rate: float,
        **own: int | Operand,
    ) -> tuple[jax.Array, jax.Array]:
        """The twin, called as the ops are."""
        projections, layout, tables, seeds, _ = self.split(operands)
        variant = Variant(tables, seeds, scale, softcap, left, right, dropout_rate)
        return self.twin(*projections, *layout, variant, **own)

    def work_list(self, platform: str, operands: Sequence[Operand], attrs: Mapping[str, int], by_key: bool) -> Operand:
        if platform != "cuda":
            return None
        projections, layout, *_ = self.split(operands)
        return self.schedule(*projections, *layout, window=Window(attrs["left"], attrs["right"]), by_key=by_key)


def empty_heads_obstacle(problem: Problem, platform: str) -> str | None:
    """For ops that have results to write even then."""
    return None if problem["H"] and problem["D"] else "the heads are empty"
