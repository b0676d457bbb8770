"""BERT's layer norms: of a residual sum, and of three embeddings."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import as_real
from jax_ops._core.values import ids_outside
from jax_ops.ops.packed import take_rows


def layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    """In float32. Relative to the row's first value, so that a large common offset costs no digits."""
    x = x - jax.lax.stop_gradient(x[..., :1])
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * weight.astype(x.dtype) + bias.astype(
        x.dtype
    )


def _add_norm(
    input: jax.Array, residual: jax.Array, weight: jax.Array, bias: jax.Array, *, epsilon: float
) -> jax.Array:
    return layer_norm(input.astype(jnp.float32) + residual.astype(jnp.float32), weight, bias, epsilon).astype(
        input.dtype
    )


_ADD_NORM = Op(
    "bert_add_norm",
    "input: Float[... E], residual: Float[... E], ln_weight: Weight[E], ln_bias: Weight[E] -> Float[... E]",
    _add_norm,
    independent=["..."],
)


def _add_norm_gradients(
    input: jax.Array, residual: jax.Array, weight: jax.Array, cotangent: jax.Array, *, epsilon: float
) -> Any:
    weight = weight.astype(jnp.float32)
    return jax.vjp(lambda x, w, b: _add_norm(x, residual, w, b, epsilon=epsilon), input, weight, weight)[1](cotangent)


_ADD_NORM_BACKWARD = Op(
    "bert_add_norm_backward",
    "input: Float[... E], residual: Float[... E], ln_weight: Weight[E], cotangent: Float[... E]"
    " -> Float[... E], F32[E], F32[E]",
    _add_norm_gradients,
    independent=["..."],
)


def _add_norm_backward(input: Any, residual: Any, weight: Any, bias: Any, cotangent: Any, **attrs: Any) -> Any:
    d_sum, d_weight, d_bias = _ADD_NORM_BACKWARD(input, residual, weight, cotangent, **attrs)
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


def _embedding(*operands: jax.Array, epsilon: float) -> jax.Array:
    tables, (weight, bias), ids = operands[:3], operands[3:5], operands[5:]
    # Widened before the lookup, so that the gradient of a frequent id is summed in float32 too.
    rows = [take_rows(table.astype(jnp.float32), i, True, jnp.nan) for table, i in zip(tables, ids, strict=True)]
    return layer_norm(functools.reduce(jnp.add, rows), weight, bias, epsilon).astype(tables[0].dtype)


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
