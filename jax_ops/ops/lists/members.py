"""Ops on Python lists of arrays. One handler call serves a whole list, whatever the shapes of its members."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.arguments import as_factor, as_index, as_real
from jax_ops.ops.attention.reference import contract
from jax_ops.ops.attention.variant import masked_softmax
from jax_ops.ops.lists import costs as list_costs
from jax_ops.ops.ragged.many_arrays import concatenate_many, split_many

Arrays = Sequence[jax.Array]
_AROUND_AXIS = ["*outer", "*inner"]
_LARGEST_CUDA_HEAD = 128


def _is_empty(members: Sequence[jax.Array | None]) -> bool:
    return isinstance(members, list | tuple) and not members


_SPLIT = Op(
    "split_batch",
    "x: Data[*outer N *inner] -> Data[*outer 1 *inner]*N",
    lambda x, axis: split_many(x, [1] * x.shape[axis], axis % x.ndim),
    independent=_AROUND_AXIS,
)


def split_batch(x: jax.Array, axis: int = -1, *, implementation: Implementation = None) -> list[jax.Array]:
    """`jnp.split(x, x.shape[axis], axis)`.

    In fastllm: `SplitBatch`.

    Args:
        x: An array of any type.
        axis: Static.

    Returns:
        A list of the slices, each keeping `axis` with size 1.
    """
    return _SPLIT(x, axis=axis, implementation=implementation)


_CAT = Op(
    "cat_batch", "xs: Data[*outer 1 *inner]*N -> Data[*outer N *inner]", concatenate_many, independent=_AROUND_AXIS
)


def cat_batch(xs: Arrays, axis: int = -1, *, implementation: Implementation = None) -> jax.Array:
    """`jnp.concatenate(xs, axis)`: the inverse of `split_batch`.

    In fastllm: `CatBatch`.

    Args:
        xs: At least one array. They share a type and a shape, with size 1 on `axis`.
        axis: Static.

    Returns:
        An array with size `len(xs)` on `axis`.
    """
    if _is_empty(xs):
        raise ValueError("cat_batch: xs must have a member to give the result its shape, got an empty list")
    return _CAT(xs, axis=axis, implementation=implementation)


def _write(buffers: Arrays, news: Arrays, lengths: jax.Array, *, axis: int) -> list[jax.Array]:
    def write(buffer: jax.Array, new: jax.Array, length: jax.Array) -> jax.Array:
        capacity = buffer.shape[axis]
        start = jnp.where(length < 0, capacity, jnp.minimum(length, capacity))
        places = start + jnp.arange(new.shape[axis])
        outer_axes = [slice(None)] * (axis % buffer.ndim)
        return buffer.at[*outer_axes, places].set(new, mode="drop")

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
    """Writes each `news[i]` into `buffers[i]`, along `axis` from `lengths[i]` on, and keeps the rest.

    It costs only what it writes when the buffers are donated or carried by a loop.

    In fastllm: `CatDirectBatch`.

    Args:
        buffers: `N` arrays of one type, whose sizes on `axis` are their capacities.
        news: `N` arrays, each shaped like its buffer but on `axis`.
        lengths: One array of integers `[N]`: how much of each buffer is in use.
        axis: Static.

    Returns:
        `(buffers, lengths)`, with the lengths advanced by the sizes of `news`.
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
    """`x * v` for each member, multiplied in float32.

    In fastllm: `MulBatch`.

    Args:
        xs: Arrays of one float type and any shapes.
        v: A number, which may be traced.

    Returns:
        A list of arrays like `xs`.
    """
    return _MUL(xs, as_factor("mul_batch", "v", v), implementation=implementation)


def _matmul_op(name: str, y_axes: str) -> Op:
    subscripts = f"...nm,...{y_axes.replace(' ', '')}->...nk"

    def reference(xs: Arrays, ys: Arrays, alpha: jax.Array) -> list[jax.Array]:
        return [(alpha * contract(subscripts, x, y)).astype(x.dtype) for x, y in zip(xs, ys, strict=True)]

    return Op(
        name,
        f"xs: Float[... n m]*N, ys: Float[... {y_axes}]*N, alpha: F32[] -> Float[... n k]*N",
        reference,
        independent=["...", "n", "k"],
        prefer_reference=list_costs.separate_matmuls_win,
    )


_MATMUL, _MATMUL_TRANSB = _matmul_op("matmul_batch", "m k"), _matmul_op("matmul_transb_batch", "k m")


def matmul_batch(
    xs: Arrays, ys: Arrays, alpha: float | jax.Array = 1.0, *, implementation: Implementation = None
) -> list[jax.Array]:
    """`alpha * x @ y` for each pair of members.

    In fastllm: `MatMulBatch`, whose `alpha` defaults to -1.

    Args:
        xs: Each `[..., n, m]`. Members may differ in sizes and in rank.
        ys: Each `[..., m, k]`, with the leading axes of its `x`.
        alpha: A number, which may be traced.

    Returns:
        A list of `[..., n, k]`.
    """
    return _MATMUL(xs, ys, as_factor("matmul_batch", "alpha", alpha), implementation=implementation)


def matmul_transb_batch(
    xs: Arrays, ys: Arrays, alpha: float | jax.Array = 1.0, *, implementation: Implementation = None
) -> list[jax.Array]:
    """`alpha * x @ y.mT` for each pair of members.

    In fastllm: `MatMulTransBBatch`.

    Args:
        xs: Each `[..., n, m]`. Members may differ in sizes and in rank.
        ys: Each `[..., k, m]`, with the leading axes of its `x`.
        alpha: A number, which may be traced.

    Returns:
        A list of `[..., n, k]`.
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
    """`softmax(x, axis)` for each member.

    In fastllm: `SoftmaxBatch`.

    Args:
        xs: Arrays of one float type and any shapes.
        axis: Static.

    Returns:
        A list of arrays like `xs`. Scores that are all `-inf` give zeros.
    """
    return [] if _is_empty(xs) else _SOFTMAX(xs, axis=axis, implementation=implementation)


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, *, group: int, scale: float, has_scale: bool
) -> jax.Array:
    heads, queries, head_size = q.shape
    if not has_scale:
        scale = max(1, head_size) ** -0.5
    visible = jnp.array(True) if mask is None else mask == 0
    if mask is not None:  # a key that no query sees may hold NaN, which a zero weight would not remove
        k, v = (jnp.where(visible.any(0)[:, None], x, 0) for x in (k, v))
    scores = contract("ghqd,gkd->ghqk", q.reshape(len(k), group, queries, head_size), k)
    weights = masked_softmax(scores * scale, visible).astype(v.dtype)
    out = contract("ghqk,gkd->ghqd", weights, v).astype(v.dtype)
    return out.reshape(heads, queries, v.shape[2])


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
    """`softmax(scale * q[h] @ k[h // group].T) @ v[h // group]` for each member and query head `h`.

    In fastllm: `AttentionBatch`.

    Args:
        qs: Each `[G * group, Lq, D]`. Members may differ in all sizes but `group`.
        ks: Each `[G, Lk, D]`.
        vs: Each `[G, Lk, Dv]`.
        masks: Each `None` or `[Lq, Lk]`, bool or of `q`'s type: True or nonzero where a key is ignored. Nothing is
            causal unless the mask says so. A key that every query ignores may hold anything, NaN too.
        group: Static. How many query heads share a key head.
        scale: Static. By default, each member's `1 / sqrt(D)`.

    Returns:
        A list of `[G * group, Lq, Dv]`, with zeros for a query that sees no key.
    """
    if masks is None:
        masks = [None] * len(qs) if isinstance(qs, list | tuple) else []
    if all(map(_is_empty, (qs, ks, vs, masks))):
        return []
    has_scale = scale is not None
    scale = as_real("attention_batch", "scale", scale) if has_scale else 1.0
    return _ATTENTION(qs, ks, vs, masks, group=group, has_scale=has_scale, scale=scale, implementation=implementation)


ref_split_batch = twin(split_batch)
ref_cat_batch = twin(cat_batch)
ref_cat_direct_batch = twin(cat_direct_batch)
ref_mul_batch = twin(mul_batch)
ref_matmul_batch = twin(matmul_batch)
ref_matmul_transb_batch = twin(matmul_transb_batch)
ref_softmax_batch = twin(softmax_batch)
ref_attention_batch = twin(attention_batch)
