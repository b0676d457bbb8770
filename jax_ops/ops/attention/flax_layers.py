"""`dot_product_attention` as Flax's attention layers call it. Nothing here needs Flax itself."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._core import Implementation
from jax_ops._core.arguments import as_static
from jax_ops._core.export import serializable
from jax_ops.ops.attention.padded import dot_product_attention
from jax_ops.ops.attention.variant import WindowSize


@serializable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """The `mask` of a Flax layer that uses `flax_attention`, for documents packed into rows. A pytree.

    Attributes:
        ids: Integers `[..., S]`. A token sees its own run of equal ids. Id 0 is padding, wherever it stands.
        causal: Whether a token sees only itself and those before it. It is static.
    """

    ids: jax.Array
    causal: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "causal", bool(as_static("Segments", "causal", self.causal)))

    @property
    def ndim(self) -> NoReturn:
        """Raises. Flax asks for it to combine masks, as it does with `decode=True`, and those must be dense."""
        raise AttributeError(
            "Segments is not an array, so Flax cannot combine it with other masks, as it does with decode=True;"
            " pass a dense mask or None there"
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, jax.Array]], bool]:
        return [(jax.tree_util.GetAttrKey("ids"), self.ids)], self.causal

    @classmethod
    def tree_unflatten(cls, causal: bool, leaves: Sequence[jax.Array]) -> Self:
        return cls(leaves[0], causal)


def _one_batch_axis(name: str, x: jax.Array, batch_shape: tuple[int, ...], rank: int) -> jax.Array:
    """`x`, whose axes before the last `rank` are the batch's, with those merged."""
    shape = np.shape(x)
    if len(shape) < rank or shape[:-rank] != batch_shape:
        raise ValueError(
            f"flax_attention: {name} must have the queries' batch axes {batch_shape} and {rank} more, got {shape}"
        )
    return x if len(batch_shape) == 1 else x.reshape(math.prod(batch_shape), *shape[-rank:])


def _dense_on_one_batch_axis(name: str, dense: jax.Array, batch_shape: tuple[int, ...]) -> jax.Array:
    shape = np.shape(dense)
    if len(shape) <= 3 or len(batch_shape) == 1:
        return dense
    try:
        dense = jnp.broadcast_to(dense, (*batch_shape, *shape[-3:]))
    except ValueError:
        raise ValueError(
            f"flax_attention: {name} must broadcast to [..., H, S, Sk] with the batch axes {batch_shape}, got {shape}"
        ) from None
    return _one_batch_axis(name, dense, batch_shape, 3)


def _refuse_positions(**variants: object) -> None:
    """For a step of `decode=True`, whose query would otherwise be taken to stand at the first key."""
    for name, variant in variants.items():
        if variant is not None:
            raise NotImplementedError(
                f"flax_attention: {name} needs the query's position, which a layer with decode=True does not pass;"
                " use decode_attention with a cache of your own"
            )


def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | Segments | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    force_fp32_for_softmax: bool = False,
    is_causal: bool = False,
    module: object = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    scale: float | None = None,
    local_window_size: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    relative_bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    Computes `softmax(query @ key.T / sqrt(D)) @ value` for each head with `dot_product_attention`. Without dropout the
    numbers are Flax's own, except that a query which sees no key gives zeros, where Flax gives the mean of the values.

    The layer passes the arguments before `scale`. The rest are set with
    `functools.partial(flax_attention, softcap=30.0)`. With `decode=True` the layer does not tell the query's position,
    so a window, ALiBi and a relative bias are errors there.

    Args:
        query: `[..., S, H, D]`.
        key: `[..., Sk, G, D]`, where `G` divides `H`.
        value: `[..., Sk, G, D]`.
        bias: Broadcasts to `[..., H, S, Sk]`, and takes the twin.
        mask: `None`, `Segments`, or a dense mask that broadcasts to `[..., H, S, Sk]`. A dense one takes the twin, and
            so does `decode=True`, for which the layer makes one.
        dropout_rng: Decides the dropout mask, which is not the one that Flax would draw.
        dropout_rate, broadcast_dropout, deterministic: As in Flax.
        dtype: The type to compute in. By default, the common type of `query`, `key` and `value`.
        precision, force_fp32_for_softmax: Change nothing: sums and softmax always run in full float32.
        module: Must be `None`. With `sow_weights=True` it is an error, as the weights are never stored.
        qk_attn_weights_einsum, attn_weights_value_einsum: Must be `None`: the products are the kernel's.
        is_causal, scale, local_window_size, softcap, alibi_slopes, relative_bias, sinks: As in `dot_product_attention`.

    Returns:
        `[..., S, H, D]`, of type `dtype`.
    """
    if module is not None:
        raise NotImplementedError(
            "flax_attention: sow_weights=True needs the attention weights, which the kernels never store;"
            " use Flax's own attention_fn to look at them"
        )
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError(
            "flax_attention: the kernels make their own products, so they cannot use qk_attn_weights_einsum_cls or"
            " attn_weights_value_einsum_cls"
        )
    if deterministic:
        dropout_rate = 0.0
    if dropout_rate and dropout_rng is None:
        raise ValueError(f"flax_attention: dropout_rate = {dropout_rate} needs a dropout_rng, or deterministic=True")

    batch_shape = np.shape(query)[:-3]
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    projections = {"query": query, "key": key, "value": value}
    q, k, v = (_one_batch_axis(name, jnp.asarray(x, dtype), batch_shape, 3) for name, x in projections.items())
    segment_ids = dense_mask = None
    if isinstance(mask, Segments):
        segment_ids = _one_batch_axis("Segments.ids", mask.ids, batch_shape, 1)
        is_causal = is_causal or mask.causal
    elif mask is not None:  # Flax's own masks are floats
        dense_mask = _dense_on_one_batch_axis("mask", jnp.asarray(mask, bool), batch_shape)
        if q.shape[1] == 1 < k.shape[1]:
            _refuse_positions(
                local_window_size=local_window_size, alibi_slopes=alibi_slopes, relative_bias=relative_bias
            )
    out = dot_product_attention(
        q,
        k,
        v,
        None if bias is None else _dense_on_one_batch_axis("bias", bias, batch_shape),
        dense_mask,
        scale=scale,
        is_causal=is_causal,
        segment_ids=segment_ids,
        local_window_size=local_window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        relative_bias=relative_bias,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        implementation=implementation,
    )
    return out.reshape(np.shape(query))
