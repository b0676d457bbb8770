"""The reverse-mode rules of packed attention, given the result and log-sum-exp that its forward pass saved."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import Op, Problem
from jax_ops.ops.attention_reference import attend, attend_qkv

_REST = (
    "alibi_slopes: Weight[H]?, dropout_seeds: U32[H]?,"
    " out: Float[T H D], log_sum_exp: F32[H T], cotangent: Float[T H D]"
)


def _gradients_of(reference: Callable[..., jax.Array], floats: int) -> Callable[..., Any]:
    """The twin of a backward kernel, whose first `floats` operands are the projections."""

    def gradients(*operands: Any, **attrs: Any) -> Any:
        *offsets, slopes, seeds, _, log_sum_exp, cotangent = operands[floats:]
        _, pull_back = jax.vjp(
            lambda arrays, slopes: reference(*arrays, *offsets, slopes, seeds, **attrs),
            operands[:floats],
            None if slopes is None else slopes.astype(jnp.float32),
        )
        d_arrays, d_slopes = pull_back(cotangent)
        slope_terms = jnp.zeros_like(log_sum_exp)  # only their sum over the rows counts
        return *d_arrays, slope_terms if slopes is None else slope_terms.at[:, :1].set(d_slopes[:, None])

    return gradients


def _query_states(problem: Problem, platform: str) -> int:
    return 16 * problem["H"] * problem["T"] if platform == "cuda" else 0


_BACKWARD = Op(
    "varlen_attention_backward",
    f"q: Float[T H D], k: Float[Tk G D], v: Float[Tk G D], offsets_q: Index[B+1], offsets_k: Index[B+1], {_REST}"
    " -> Float[T H D], Float[Tk G D], Float[Tk G D], F32[H T]",
    _gradients_of(attend, 3),
    independent=["H G"],
    workspace=_query_states,
    unsupported=lambda problem, platform: None if problem["H"] and problem["D"] else "the heads are empty",
)

_QKV_BACKWARD = Op(
    "varlen_attention_qkv_backward",
    f"qkv: Float[T H+2*G D], offsets: Index[B+1], {_REST} -> Float[T H+2*G D], F32[H T]",
    _gradients_of(attend_qkv, 1),
    workspace=_query_states,
    unsupported=_BACKWARD.unsupported,
)


def attention_backward(*arrays: Any, **attrs: Any) -> tuple[Any, ...]:
    d_q, d_k, d_v, slope_terms = _BACKWARD(*arrays, **attrs)
    return d_q, d_k, d_v, None, None, slope_terms.sum(1), None


def attention_qkv_backward(*arrays: Any, **attrs: Any) -> tuple[Any, ...]:
    d_qkv, slope_terms = _QKV_BACKWARD(*arrays, **attrs)
    return d_qkv, None, slope_terms.sum(1), None
