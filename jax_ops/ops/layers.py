"""All of a BERT's layers as one op, whose kernels overlap their starts and ends on Hopper."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ops._core import Implementation, Op, Problem
from jax_ops._core.values import wrong_offsets
from jax_ops.ops.attention import varlen_attention_qkv
from jax_ops.ops.attention.schedule import packed_schedule
from jax_ops.ops.attention.variant import Window
from jax_ops.ops.linear.forward import dot_is_faster, fuses_norm, gemm_obstacle, linear, linear_add_norm


class LayerWeights(NamedTuple):
    qkv_weight: jax.Array
    qkv_bias: jax.Array
    out_weight: jax.Array
    out_bias: jax.Array
    out_norm_weight: jax.Array
    out_norm_bias: jax.Array
    up_weight: jax.Array
    up_bias: jax.Array
    down_weight: jax.Array
    down_bias: jax.Array
    down_norm_weight: jax.Array
    down_norm_bias: jax.Array


def _op_by_op(
    implementation: Implementation,
    x: jax.Array,
    offsets: jax.Array,
    *parts: list[jax.Array],
    heads: int,
    max_seq_len: int,
    activation: str,
    epsilon: float,
    fuses_norm: bool,
) -> jax.Array:
    how: dict[str, Any] = {"implementation": implementation}
    for w in map(LayerWeights._make, zip(*parts, strict=True)):
        qkv = linear(x, w.qkv_weight, w.qkv_bias, **how).reshape(len(x), 3 * heads, x.shape[1] // heads)
        attended = varlen_attention_qkv(qkv, offsets, max_seq_len=max_seq_len, **how).reshape(x.shape)
        x = linear_add_norm(attended, w.out_weight, w.out_bias, x, w.out_norm_weight, w.out_norm_bias, epsilon, **how)
        inner = linear(x, w.up_weight, w.up_bias, activation=activation, **how)
        x = linear_add_norm(inner, w.down_weight, w.down_bias, x, w.down_norm_weight, w.down_norm_bias, epsilon, **how)
    return x


def _inner_size(problem: Problem) -> int:
    sizes = {member["I"] for member in problem.members}
    if len(sizes) != 1:
        raise ValueError(f"bert_layers: the layers must share one intermediate size, got {sorted(sizes)}")
    return sizes.pop()


def _unsupported(problem: Problem, platform: str) -> str | None:
    if platform != "cuda":
        return None
    if problem["E"] not in (32 * problem["heads"], 64 * problem["heads"]):
        return "only the attention kernel for head sizes 32 and 64 can be chained"
    return gemm_obstacle(problem, _inner_size(problem), problem["E"])


def _schedule(platform: str, x: jax.Array, offsets: jax.Array, *_: object, **attrs: object) -> list[jax.Array | None]:
    if platform != "cuda":
        return [None]
    return [packed_schedule(offsets, offsets, queries=len(x), keys=len(x), window=Window(), by_key=False)]


_LAYERS = Op(
    "bert_layers",
    "hidden: Float[T E], offsets: Index[B+1], qkv_weight: Float[3*E E]*N, qkv_bias: Float[3*E]*N,"
    " out_weight: Float[E E]*N, out_bias: Float[E]*N, out_norm_weight: Weight[E]*N, out_norm_bias: Weight[E]*N,"
    " up_weight: Float[I E]*N, up_bias: Float[I]*N, down_weight: Float[E I]*N, down_bias: Float[E]*N,"
    " down_norm_weight: Weight[E]*N, down_norm_bias: Weight[E]*N -> Float[T E]",
    functools.partial(_op_by_op, "reference"),
    unfused=functools.partial(_op_by_op, None),
    faults=lambda x, offsets, *_, max_seq_len, **attrs: wrong_offsets(
        "offsets", offsets, len(x), max_seq_len=max_seq_len
    ),
    prepare=_schedule,
    workspace=lambda p, platform: p["T"] * (p["E"] + max(3 * p["E"], _inner_size(p))) * p["Float"].itemsize,
    unsupported=_unsupported,
    prefer_reference=lambda p, platform: platform != "cuda" or dot_is_faster(_inner_size(p), p["E"]),
)


def bert_layers(
    hidden: jax.Array,
    offsets: jax.Array,
    layers: Sequence[LayerWeights],
    *,
    heads: int,
    max_seq_len: int,
    activation: str,
    epsilon: float,
    implementation: Implementation = None,
) -> jax.Array:
    """Packed `hidden[T, E]` through post-norm encoder layers. The spare rows of the result may hold anything."""
    if not layers:
        return hidden
    return _LAYERS(
        *(hidden, offsets, *zip(*layers, strict=True)),
        heads=heads,
        max_seq_len=max_seq_len,
        activation=activation,
        epsilon=float(epsilon),
        fuses_norm=fuses_norm(*hidden.shape),
        implementation=implementation,
    )
