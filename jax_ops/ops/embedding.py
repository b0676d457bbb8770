"""The layer norm of the sum of three lookups, which begins a BERT."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.arguments import as_real
from jax_ops._core.values import ids_outside
from jax_ops.ops.add_norm import layer_norm_gradients
from jax_ops.ops.norm import column_sums_workspace, normalize
from jax_ops.ops.ragged.batch import look_up

_TABLES = "token_weight: Float[V E], pos_weight: Float[P E], type_weight: Float[K E]"
_IDS = "token_ids: Index[...], pos_ids: Index[...], type_ids: Index[...]"


class _Operands(NamedTuple):
    tables: Sequence[jax.Array]
    norm: Sequence[jax.Array]  # the weight, and in the forward pass the bias
    ids: Sequence[jax.Array]

    @classmethod
    def split(cls, arrays: Sequence[jax.Array]) -> "_Operands":
        return cls(arrays[:3], arrays[3:-3], arrays[-3:])

    def summed_rows(self) -> jax.Array:
        # Widened before the lookup, so that the gradient of a frequent id is summed in float32 too.
        lookups = zip(self.tables, self.ids, strict=True)
        rows = [look_up(table.astype(jnp.float32), ids) for table, ids in lookups]
        return functools.reduce(jnp.add, rows)


def _embedding(*arrays: jax.Array, epsilon: float) -> jax.Array:
    operands = _Operands.split(arrays)
    weight, bias = operands.norm
    return normalize(operands.summed_rows(), weight, bias, epsilon, "layer").astype(operands.tables[0].dtype)


def _embedding_faults(*arrays: jax.Array, epsilon: float) -> Iterator[Fault]:
    operands = _Operands.split(arrays)
    for kind, table, ids in zip(("token", "pos", "type"), operands.tables, operands.ids, strict=True):
        yield ids_outside(f"{kind}_ids", ids, f"{kind}_weight", len(table))


_EMBEDDING = Op(
    "bert_embedding",
    f"{_TABLES}, ln_weight: Weight[E], ln_bias: Weight[E], {_IDS} -> Float[... E]",
    _embedding,
    independent=["..."],
    faults=_embedding_faults,
)


def _embedding_gradients(*arrays: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    operands, cotangent = _Operands.split(arrays[:-1]), arrays[-1]
    (weight,) = operands.norm
    return layer_norm_gradients(operands.summed_rows(), weight, cotangent, epsilon)


_EMBEDDING_BACKWARD = Op(
    "bert_embedding_backward",
    f"{_TABLES}, ln_weight: Weight[E], {_IDS}, cotangent: Float[... E] -> F32[... E], F32[3 E]",
    _embedding_gradients,
    independent=["..."],
    workspace=column_sums_workspace,
)


def _sum_by_id(rows: jax.Array, ids: jax.Array, *, V: int) -> jax.Array:
    sums = jnp.zeros((V, rows.shape[-1]), rows.dtype)
    return sums.at[jnp.where(ids < 0, V, ids)].add(rows, mode="drop")


def _sorting_workspace(problem: Problem, platform: str) -> int:
    """As ffi/embedding/lookup_backward.cu divides it, with a generous bound on what CUB's sort asks for."""
    if platform != "cuda":
        return 0
    count = math.prod(problem["..."])
    return 4 * (8 * count + problem["V"] + count // 64 * problem["E"]) + 2**20


# XLA's scatter would do, but on a GPU it adds in whatever order its atomics land.
_LOOKUP_BACKWARD = Op(
    "lookup_backward",
    "rows: F32[... E], ids: Index[...] -> F32[V E]",
    _sum_by_id,
    independent=["..."],
    workspace=_sorting_workspace,
)


def _embedding_backward(
    *arrays: jax.Array, epsilon: float, implementation: Implementation
) -> tuple[jax.Array | None, ...]:
    operands, cotangent = _Operands.split(arrays[:-1]), arrays[-1]
    weight, _ = operands.norm
    d_sum, (d_weight, d_bias, _) = _EMBEDDING_BACKWARD(
        *operands.tables, weight, *operands.ids, cotangent, epsilon=epsilon, implementation=implementation
    )
    d_tables = [
        _LOOKUP_BACKWARD(d_sum, ids, V=len(table), implementation=implementation)
        for table, ids in zip(operands.tables, operands.ids, strict=True)
    ]
    return *d_tables, d_weight, d_bias, None, None, None


_EMBEDDING.define_vjp(_embedding_backward)


def bert_embedding(
    token_weight: jax.Array,
    pos_weight: jax.Array,
    type_weight: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    token_ids: jax.Array,
    pos_ids: jax.Array,
    type_ids: jax.Array,
    epsilon: float = 1e-5,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """The layer norm of `token_weight[token_ids] + pos_weight[pos_ids] + type_weight[type_ids]`.

    In ixformer: `bert_embedding`.

    Args:
        token_weight, pos_weight, type_weight: Tables of one type, with rows of `E`.
        ln_weight, ln_bias: `[E]`, of the tables' type or float32.
        token_ids, pos_ids, type_ids: All of one shape, `[...]`.
        epsilon: Static.

    Returns:
        `[..., E]`, of the tables' type.
    """
    operands = (token_weight, pos_weight, type_weight, ln_weight, ln_bias, token_ids, pos_ids, type_ids)
    return _EMBEDDING(*operands, epsilon=as_real("bert_embedding", "epsilon", epsilon), implementation=implementation)


ref_bert_embedding = twin(bert_embedding)
