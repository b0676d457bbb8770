"""Ops on Python lists of arrays. One handler call serves a whole list, whatever the shapes of its members."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.arguments import as_factor, as_index, as_real
from jax_ops.ops.attention.variant import masked_softmax
from jax_ops.ops.linear.forward import matmul_precision
from jax_ops.ops.lists import costs as list_costs
from jax_ops.ops.ragged.many_arrays import concatenate_many, split_many

Arrays = Sequence[jax.Array]
_AROUND_AXIS = ["*outer", "*inner"]
_LARGEST_CUDA_HEAD = 128


def _is_empty(members: Any) -> bool:
    return isinstance(members, list | tuple) and not members


_SPLIT = Op(
    "split_batch",
    "x: Data[*outer N *inner] -> Data[*outer 1 *inner]*N",
    lambda x, axis: split_many(x, [1] * x.shape[axis], axis % x.ndim),
    independent=_AROUND_AXIS,
)


def split_batch(x: jax.Array, axis: int = -1, *, implementation: Implementation = None) -> list[jax.Array]:
    """A list of the `x.shape[axis]` slices of `x`, each keeping that axis with size 1.

    In fastllm: `SplitBatch`.
    """
    return _SPLIT(x, axis=axis, implementation=implementation)


_CAT = Op(
    "cat_batch", "xs: Data[*outer 1 *inner]*N -> Data[*outer N *inner]", concatenate_many, independent=_AROUND_AXIS
)


def cat_batch(xs: Arrays, axis: int = -1, *, implementation: Implementation = None) -> jax.Array:
    """The inverse of `split_batch`: joins arrays that share one shape, with size 1 on `axis`.

    In fastllm: `CatBatch`.
    """
    if _is_empty(xs):
        raise ValueError("cat_batch: xs must have a member to give the result its shape, got an empty list")
    return _CAT(xs, axis=axis, implementation=implementation)


def _write(buffers: Arrays, news: Arrays, lengths: jax.Array, *, axis: int) -> list[jax.Array]:
    def write(buffer: jax.Array, new: jax.Array, length: jax.Array) -> jax.Array:
        capacity = buffer.shape[axis]
        places = jnp.where(length < 0, capacity, jnp.minimum(length, capacity)) + jnp.arange(new.shape[axis])
        return buffer.at[(slice(None),) * (axis % buffer.ndim) + (places,)].set(new, mode="drop")

    return [write(*member) for member in zip(buffers, news, lengths, strict=True)]


def _sizes(arrays: Arrays, axis: int) -> np.ndarray:
    return np.array([np.shape(x)[axis] for x in arrays], np.int32)


def _write_faults(buffers: Arrays, news: Arrays, lengths: jax.Array, *, axis: int) -> Iterator[Fault]:
    yield Fault.where(lengths < 0, lengths, "lengths must not be negative, got {}")
    overflows = lengths > _sizes(buffers, axis) - _sizes(news, axis)
    yield Fault.where(
        overflows, jnp.arange(len(news)), "news[{}], written from its length on, passes its buffer's capacity"
    )


_CAT_DIRECT = Op(
    "cat_direct_batch",
    "buffers: Data[*outer S *inner]*N, news: Data[*outer A *inner]*N, lengths: Index[N] -> Data[*outer S *inner]*N",
    _write,
    independent=_AROUND_AXIS,
    aliases={"buffers": 0},
    faults=_write_faults,
)


def cat_direct_batch(
    buffers: Arrays, news: Arrays, lengths: jax.Array, axis: int = -1, *, implementation: Implementation = None
) -> tuple[list[jax.Array], jax.Array]:
    """`(buffers, lengths)`, with `news[i]` written into `buffers[i]` along `axis` from `lengths[i]` on.

    The rest of each buffer is kept, and `lengths`, one integer array, is advanced by the sizes of `news`. It costs
    only what it writes when the buffers are donated or carried by a loop.

    In fastllm: `CatDirectBatch`.
    """
    written = _CAT_DIRECT(buffers, news, lengths, axis=axis, implementation=implementation)
    return written, jnp.add(as_index(lengths), _sizes(news, int(axis)))


_MUL = Op(
    "mul_batch",
    "xs: Float[...]*N, v: F32[] -> Float[...]*N",
    lambda xs, v: [(x.astype(jnp.float32) * v).astype(x.dtype) for x in xs],
    independent=["..."],
    prefer_reference=list_costs.separate_scaling_wins,
)


def mul_batch(xs: Arrays, v: float | jax.Array = 1.0, *, implementation: Implementation = None) -> list[jax.Array]:
    """`[x * v for x in xs]`, multiplied in float32. The number `v` may be traced.

    In fastllm: `MulBatch`.
    """
    return _MUL(xs, as_factor("mul_batch", "v", v), implementation=implementation)


def _einsum(subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, x, y, precision=matmul_precision(), preferred_element_type=jnp.float32)


def _matmul_op(name: str, y_axes: str) -> Op:
    subscripts = f"...nm,...{y_axes.replace(' ', '')}->...nk"
    return Op(
        name,
        f"xs: Float[... n m]*N, ys: Float[... {y_axes}]*N, alpha: F32[] -> Float[... n k]*N",
        lambda xs, ys, alpha: [
            (alpha * _einsum(subscripts, x, y)).astype(x.dtype) for x, y in zip(xs, ys, strict=True)
        ],
        independent=["...", "n", "k"],
        prefer_reference=list_costs.separate_matmuls_win,
    )


_MATMUL, _MATMUL_TRANSB = _matmul_op("matmul_batch", "m k"), _matmul_op("matmul_transb_batch", "k m")


def matmul_batch(
    xs: Arrays, ys: Arrays, alpha: float | jax.Array = 1.0, *, implementation: Implementation = None
) -> list[jax.Array]:
    """`[alpha * x @ y]` for `x[..., n, m]` and `y[..., m, k]` with equal leading axes.

    Members may differ in rank, and the number `alpha` may be traced.

    In fastllm: `MatMulBatch`, whose `alpha` defaults to -1.
    """
    return _MATMUL(xs, ys, as_factor("matmul_batch", "alpha", alpha), implementation=implementation)


def matmul_transb_batch(
    xs: Arrays, ys: Arrays, alpha: float | jax.Array = 1.0, *, implementation: Implementation = None
) -> list[jax.Array]:
    """Like `matmul_batch`, for `y[..., k, m]`, which is transposed.

    In fastllm: `MatMulTransBBatch`.
    """
    return _MATMUL_TRANSB(xs, ys, as_factor("matmul_transb_batch", "alpha", alpha), implementation=implementation)


def _softmax(xs: Arrays, *, axis: int) -> list[jax.Array]:
    def softmax(x: jax.Array) -> jax.Array:
        scores = jnp.moveaxis(x, axis, -1).astype(jnp.float32)
        return jnp.moveaxis(masked_softmax(scores, jnp.array(True)), -1, axis).astype(x.dtype)

    return [softmax(x) for x in xs]


_SOFTMAX = Op(
    "softmax_batch",
    "xs: Float[*outer L *inner]*N -> Float[*outer L *inner]*N",
    _softmax,
    independent=_AROUND_AXIS,
    prefer_reference=list_costs.separate_softmax_wins,
)


def softmax_batch(xs: Arrays, axis: int = -1, *, implementation: Implementation = None) -> list[jax.Array]:
    """`[softmax(x, axis) for x in xs]`. Scores that are all minus infinity give zeros.

    In fastllm: `SoftmaxBatch`.
    """
    return [] if _is_empty(xs) else _SOFTMAX(xs, axis=axis, implementation=implementation)


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, *, group: int, scale: float, has_scale: bool
) -> jax.Array:
    visible = jnp.array(True) if mask is None else mask == 0
    if mask is not None:  # a key that no query sees may hold NaN, which a zero weight would not remove
        k, v = (jnp.where(visible.any(0)[:, None], x, 0) for x in (k, v))
    scores = _einsum("ghqd,gkd->ghqk", q.reshape(len(k), group, *q.shape[1:]), k)
    weights = masked_softmax(scores * (scale if has_scale else max(1, q.shape[2]) ** -0.5), visible)
    return _einsum("ghqk,gkd->ghqd", weights.astype(v.dtype), v).astype(v.dtype).reshape(*q.shape[:2], v.shape[2])


def _check_groups(problem: Problem) -> None:
    group = problem["group"]
    if not isinstance(group, int) or isinstance(group, bool):
        raise TypeError(f"attention_batch: group must be an integer, got {group!r}")
    if group < 1:
        raise ValueError(f"attention_batch: group must be at least 1, got {group}")
    for i, member in enumerate(problem.members):
        if member["H"] != member["G"] * group:
            raise ValueError(
                f"attention_batch: qs[{i}] must have {member['G'] * group} heads, group = {group} for each head of "
                f"ks[{i}], got {member['H']}"
            )


def _head_too_large(problem: Problem, platform: str) -> str | None:
    size = max((max(member["D"], member["Dv"]) for member in problem.members), default=0)
    too_large = platform == "cuda" and size > _LARGEST_CUDA_HEAD
    return f"the CUDA kernel takes head sizes up to {_LARGEST_CUDA_HEAD}, got {size}" if too_large else None


_ATTENTION = Op(
    "attention_batch",
    "qs: Float[H Lq D]*N, ks: Float[G Lk D]*N, vs: Float[G Lk Dv]*N, masks: Mask[Lq Lk]?*N -> Float[H Lq Dv]*N",
    lambda *lists, **attrs: list(map(functools.partial(_attend, **attrs), *lists)),
    independent=["H G"],
    check=_check_groups,
    unsupported=_head_too_large,
    prefer_reference=list_costs.separate_attention_wins,
)


def attention_batch(
    qs: Arrays,
    ks: Arrays,
    vs: Arrays,
    masks: Sequence[jax.Array | None] | None = None,
    *,
    group: int = 1,
    scale: float | None = None,
    implementation: Implementation = None,
) -> list[jax.Array]:
    """Attention of each `q[G * group, Lq, D]` over `k[G, Lk, D]` and `v[G, Lk, Dv]`: a list of `[G * group, Lq, Dv]`.

    A mask is `None` or `[Lq, Lk]`, bool or of `q`'s type, and True or nonzero where a key is ignored. Nothing is
    causal unless the mask says so. A key that every query ignores may hold anything, NaN too, and a query with no key
    to see gives zeros. Query head `h` reads key head `h // group`; `scale` defaults to each member's `1 / sqrt(D)`.

    In fastllm: `AttentionBatch`.
    """
    if masks is None:
        masks = [None] * len(qs) if isinstance(qs, list | tuple) else []
    if all(map(_is_empty, (qs, ks, vs, masks))):
        return []
    attrs = {
        "has_scale": scale is not None,
        "scale": 1.0 if scale is None else as_real("attention_batch", "scale", scale),
    }
    return _ATTENTION(qs, ks, vs, masks, group=group, **attrs, implementation=implementation)


ref_split_batch = twin(split_batch)
ref_cat_batch = twin(cat_batch)
ref_cat_direct_batch = twin(cat_direct_batch)
ref_mul_batch = twin(mul_batch)
ref_matmul_batch = twin(matmul_batch)
ref_matmul_transb_batch = twin(matmul_transb_batch)
ref_softmax_batch = twin(softmax_batch)
ref_attention_batch = twin(attention_batch)
