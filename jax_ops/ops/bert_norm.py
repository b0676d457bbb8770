"""BERT's layer norms: of a residual sum, and of three embeddings."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.arguments import as_real
from jax_ops._core.values import ids_outside
from jax_ops.ops.norm import column_sums_workspace, normalize
from jax_ops.ops.ragged.batch import take_rows


def _add_norm(
    input: jax.Array, residual: jax.Array, weight: jax.Array, bias: jax.Array, *, epsilon: float
) -> jax.Array:
    sums = input.astype(jnp.float32) + residual.astype(jnp.float32)
    return normalize(sums, weight, bias, epsilon, "layer").astype(input.dtype)


_ADD_NORM = Op(
    "bert_add_norm",
    "input: Float[... E], residual: Float[... E], ln_weight: Weight[E], ln_bias: Weight[E] -> Float[... E]",
    _add_norm,
    independent=["..."],
)


def _norm_gradients(sums: jax.Array, weight: jax.Array, cotangent: jax.Array, epsilon: float) -> Any:
    weight = weight.astype(jnp.float32)
    _, pull_back = jax.vjp(functools.partial(normalize, epsilon=epsilon, kind="layer"), sums, weight, weight)
    d_sums, d_weight, d_bias = pull_back(cotangent.astype(jnp.float32))
    return d_sums, jnp.stack([d_weight, d_bias, d_sums.sum(range(d_sums.ndim - 1))])


def _add_norm_gradients(input: Any, residual: Any, weight: Any, cotangent: Any, *, epsilon: float) -> Any:
    d_sums, sums = _norm_gradients(input.astype(jnp.float32) + residual.astype(jnp.float32), weight, cotangent, epsilon)
    return d_sums.astype(input.dtype), sums


# Gives the gradient of each term, and those of ln_weight, of ln_bias and of a bias that was added to a term.
ADD_NORM_BACKWARD = Op(
    "bert_add_norm_backward",
    "input: Float[... E], residual: Float[... E], ln_weight: Weight[E], cotangent: Float[... E]"
    " -> Float[... E], F32[3 E]",
    _add_norm_gradients,
    independent=["..."],
    workspace=column_sums_workspace,
)


def _add_norm_backward(input: Any, residual: Any, weight: Any, bias: Any, cotangent: Any, **attrs: Any) -> Any:
    d_sum, (d_weight, d_bias, _) = ADD_NORM_BACKWARD(input, residual, weight, cotangent, **attrs)
    return d_sum, d_sum, d_weight, d_bias


_ADD_NORM.define_vjp(_add_norm_backward)


def bert_add_norm(
    input: jax.Array,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    epsilon: float = 1e-5,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Layer norm of `input + residual` over the last axis. The sum is not rounded first.

    In ixformer: `bert_add_norm`.
    """
    epsilon = as_real("bert_add_norm", "epsilon", epsilon)
    return _ADD_NORM(input, residual, ln_weight, ln_bias, epsilon=epsilon, implementation=implementation)


def _look_up(tables: Sequence[jax.Array], ids: Sequence[jax.Array]) -> jax.Array:
    # Widened before the lookup, so that the gradient of a frequent id is summed in float32 too.
    rows = [take_rows(table.astype(jnp.float32), i, True, jnp.nan) for table, i in zip(tables, ids, strict=True)]
    return functools.reduce(jnp.add, rows)


def _embedding(*operands: jax.Array, epsilon: float) -> jax.Array:
    tables, (weight, bias), ids = operands[:3], operands[3:5], operands[5:]
    return normalize(_look_up(tables, ids), weight, bias, epsilon, "layer").astype(tables[0].dtype)


def _embedding_faults(*operands: jax.Array, epsilon: float) -> Iterator[Fault]:
    for kind, table, ids in zip(("token", "pos", "type"), operands[:3], operands[5:], strict=True):
        yield ids_outside(f"{kind}_ids", ids, f"{kind}_weight", len(table))


_EMBEDDING = Op(
    "bert_embedding",
    "token_weight: Float[V E], pos_weight: Float[P E], type_weight: Float[K E], ln_weight: Weight[E],"
    " ln_bias: Weight[E], token_ids: Index[...], pos_ids: Index[...], type_ids: Index[...] -> Float[... E]",
    _embedding,
    independent=["..."],
    faults=_embedding_faults,
)


def _embedding_gradients(*operands: jax.Array, epsilon: float) -> Any:
    return _norm_gradients(_look_up(operands[:3], operands[4:7]), operands[3], operands[7], epsilon)


_EMBEDDING_BACKWARD = Op(
    "bert_embedding_backward",
    "token_weight: Float[V E], pos_weight: Float[P E], type_weight: Float[K E], ln_weight: Weight[E],"
    " token_ids: Index[...], pos_ids: Index[...], type_ids: Index[...], cotangent: Float[... E]"
    " -> F32[... E], F32[3 E]",
    _embedding_gradients,
    independent=["..."],
    workspace=column_sums_workspace,
)


def _sum_by_id(rows: jax.Array, ids: jax.Array, *, V: int) -> jax.Array:
    return jnp.zeros((V, rows.shape[-1]), rows.dtype).at[jnp.where(ids < 0, V, ids)].add(rows, mode="drop")


def _sorting_workspace(problem: Problem, platform: str) -> int:
    """As ffi/bert/lookup_backward.cu divides it, with a generous bound on what CUB's sort asks for."""
    count = math.prod(problem["..."])
    return 4 * (8 * count + problem["V"] + count // 64 * problem["E"]) + 2**20 if platform == "cuda" else 0


# XLA's scatter would do, but on a GPU it adds in whatever order its atomics land.
_LOOKUP_BACKWARD = Op(
    "lookup_backward",
    "rows: F32[... E], ids: Index[...] -> F32[V E]",
    _sum_by_id,
    independent=["..."],
    workspace=_sorting_workspace,
)


def _embedding_backward(*arrays: Any, epsilon: float, implementation: Implementation) -> Any:
    tables, weight, ids, cotangent = arrays[:3], arrays[3], arrays[5:8], arrays[8]
    d_sum, (d_weight, d_bias, _) = _EMBEDDING_BACKWARD(
        *tables, weight, *ids, cotangent, epsilon=epsilon, implementation=implementation
    )
    d_tables = [
        _LOOKUP_BACKWARD(d_sum, i, V=len(table), implementation=implementation)
        for table, i in zip(tables, ids, strict=True)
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
    """Layer norm of the sum of three lookups. The ids share any one shape, and the result adds an axis `E`.

    In ixformer: `bert_embedding`.
    """
    operands = (token_weight, pos_weight, type_weight, ln_weight, ln_bias, token_ids, pos_ids, type_ids)
    return _EMBEDDING(*operands, epsilon=as_real("bert_embedding", "epsilon", epsilon), implementation=implementation)


ref_bert_add_norm = twin(bert_add_norm)
ref_bert_embedding = twin(bert_embedding)
