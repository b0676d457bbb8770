"""Our side of the attention, add-norm and linear cases, and the twins'."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax_ops
from benchmarks.harness import TEXTS, Row, Timer, Workload
from benchmarks.harness.jax_side import offsets, op_timer, rand
from benchmarks.harness.sizes import ATTENTION_HEADS, TOKENS
from jax_ops.ops.linear.forward import linear


def rows() -> Iterator[Row]:
    for who, implementation in {"jax_ops": None, "jax_ops-reference": "reference"}.items():
        yield Row(f"add_norm/16384x768/{who}", _add_norm, implementation)
        yield Row(f"linear_gelu/3072x768/{who}", _linear, implementation, 3072, 768, "gelu")
        for k in (768, 3072):
            yield Row(f"linear_residual/768x{k}/{who}", _linear_residual, implementation, 768, k)
    for n, k in [(2304, 768), (768, 768), (3072, 768), (768, 3072)]:
        yield Row(f"linear/{n}x{k}/jax_ops", _linear, None, n, k, None)
    for head_dim in (64, 32):
        for name, workload in TEXTS.items():
            yield Row(f"attention/d{head_dim}/{name}/jax_ops", _attention, head_dim, workload)


def _checked(op: Callable[..., Any], implementation: str | None, make_args: Callable[[], Any], **how: Any) -> Timer:
    twin = None if implementation else functools.partial(op, implementation="reference")
    return op_timer(functools.partial(op, implementation=implementation), make_args, twin=twin, **how)


def _add_norm(implementation: str | None) -> Timer:
    make_args = lambda: [rand(TOKENS, 768), rand(TOKENS, 768)]
    return _checked(jax_ops.bert_add_norm, implementation, make_args, shared=[rand(768), rand(768)])


def _linear(implementation: str | None, n: int, k: int, activation: str | None) -> Timer:
    layer = functools.partial(linear, activation=activation)
    return _checked(layer, implementation, lambda: [rand(TOKENS, k)], shared=[rand(n, k, scale=0.03), rand(n)])


def _linear_residual(implementation: str | None, n: int, k: int) -> Timer:
    layer = lambda x, out, weight, bias, **how: jax_ops.bert_linear_residual(x, weight, bias, out, **how)
    make_args = lambda: [rand(TOKENS, k), rand(TOKENS, n)]
    return _checked(layer, implementation, make_args, shared=[rand(n, k, scale=0.03), rand(n)], donate={1: 0})


def _attention(head_dim: int, workload: Workload) -> Timer:
    attend = functools.partial(jax_ops.varlen_attention_qkv, max_seq_len=workload.max_len)
    make_args = lambda: [rand(sum(workload.lengths), 3 * ATTENTION_HEADS, head_dim)]
    return _checked(attend, None, make_args, shared=[offsets(workload.lengths)])
