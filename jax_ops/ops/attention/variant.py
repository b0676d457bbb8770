"""Which keys a query sees, and how a score changes: the keywords, their checks, and the twin of variant.h.

A query stands at a position among its keys, and a key lies `ahead` of it by key - position.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.arguments import as_real, as_size, as_static, axis_size
from jax_ops.ops import dropout

UNBOUNDED = 2**29  # Window::kUnbounded in ffi/attention/variant.h
TABLE_TERMS = "alibi_slopes: Weight[H]?, relative_bias: F32[H W]?, sinks: Weight[H]?"

WindowSize = int | tuple[int, int] | None


class Window(NamedTuple):
    """A query sees the keys from `left` before it to `right` after it."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED

    def contains(self, ahead: jax.Array) -> jax.Array:
        return (-self.left <= ahead) & (ahead <= self.right)


class Tables(NamedTuple):
    """The arrays that have an entry for each head, and get gradients."""

    alibi_slopes: jax.Array | None = None
    relative_bias: jax.Array | None = None
    sinks: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Variant:
    """A pytree. Its static fields are the attributes of the handlers."""

    tables: Tables
    dropout_seeds: jax.Array | None
    scale: float = dataclasses.field(metadata={"static": True})
    softcap: float = dataclasses.field(default=0.0, metadata={"static": True})  # 0 for none
    left: int = dataclasses.field(default=UNBOUNDED, metadata={"static": True})
    right: int = dataclasses.field(default=UNBOUNDED, metadata={"static": True})
    dropout_rate: float = dataclasses.field(default=0.0, metadata={"static": True})

    @classmethod
    def from_keywords(
        cls,
        op_name: str,
        q: jax.Array,
        *,
        scale: float | None = None,
        causal: bool = False,
        local_window_size: WindowSize = None,
        softcap: float | None = None,
        alibi_slopes: jax.Array | None = None,
        relative_bias: jax.Array | None = None,
        sinks: jax.Array | None = None,
        dropout_rate: float = 0.0,
        dropout_key: jax.Array | None = None,
        seed_shape: tuple[int, ...] = (),
    ) -> Self:
        """Checks a public op's keywords. Its signature goes on to check the tables' shapes and types.

        `seed_shape` ends with the heads. With a seed for each, the mask does not depend on how they are sharded.
        """
        window = _window(op_name, local_window_size)
        dropout_rate = _dropout_rate(op_name, dropout_rate, dropout_key)
        seeds = None if dropout_key is None or not dropout_rate else jax.random.bits(dropout_key, seed_shape, "uint32")
        return cls(
            Tables(alibi_slopes, _bias_table(op_name, relative_bias, q), sinks),
            seeds,
            scale=softmax_scale(op_name, scale, q),
            softcap=_softcap(op_name, softcap),
            left=window.left,
            right=0 if as_static(op_name, "causal", causal) else window.right,
            dropout_rate=dropout_rate,
        )

    @property
    def attrs(self) -> dict[str, float]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.metadata}

    @property
    def window(self) -> Window:
        return Window(self.left, self.right)

    def scores(self, products: jax.Array, ahead: jax.Array) -> jax.Array:
        """One sequence's float32 `products[H, Sq, Sk]`, scaled, capped and biased. `ahead` is `[Sq, Sk]`."""
        slopes, bias, _ = self.tables
        scores = self.scale * products
        if self.softcap:
            scores = self.softcap * jnp.tanh(scores / self.softcap)
        if slopes is not None:
            scores -= slopes.astype(jnp.float32)[:, None, None] * abs(ahead).astype(jnp.float32)
        if bias is not None:
            radius = bias.shape[1] // 2
            scores += jnp.take(bias, ahead.clip(-radius, radius) + radius, axis=1, mode="clip")
        return scores

    def softmax(self, scores: jax.Array, ahead: jax.Array, allowed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The probabilities `[H, Sq, Sk]` of the `allowed` keys in the window, and the log-sum-exp `[H, Sq]`."""
        sinks = self.tables.sinks
        sink = None if sinks is None else sinks.astype(jnp.float32)[:, None, None]
        return masked_softmax_with_lse(scores, allowed & self.window.contains(ahead), sink)

    def dropped(self, probabilities: jax.Array, rows: jax.Array, places: jax.Array) -> jax.Array:
        """After dropout, for queries in `rows[Sq]` and keys at `places[Sk]` of their sequence."""
        if self.dropout_seeds is None:
            return probabilities
        row_seeds = dropout.seeds_of_rows(self.dropout_seeds[:, None, None], rows[:, None])
        keeps = dropout.keeps(row_seeds, places, self.dropout_rate)
        return jnp.where(keeps, probabilities / (1 - self.dropout_rate), 0)


def masked_softmax(scores: jax.Array, visible: jax.Array) -> jax.Array:
    return masked_softmax_with_lse(scores, visible)[0]


def masked_softmax_with_lse(
    scores: jax.Array, visible: jax.Array, sink: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Softmax over the visible part of the last axis, and the log of its denominator, which includes `exp(sink)`.

    A denominator of 0 gives zeros and -inf, with derivatives of 0.
    """
    scores = jnp.where(visible, scores, -jnp.inf)
    top = scores.max(-1, keepdims=True, initial=-jnp.inf)
    top = jax.lax.stop_gradient(top if sink is None else jnp.maximum(top, sink))
    top = jnp.where(top == -jnp.inf, 0, top)
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    if sink is not None:
        total += jnp.exp(sink - top)
    divisor = jnp.where(total == 0, 1, total)
    return weights / divisor, jnp.where(total == 0, -jnp.inf, top + jnp.log(divisor))[..., 0]


def check_head_groups(op_name: str, heads: int, kv_heads: int) -> None:
    if heads and (kv_heads <= 0 or heads % kv_heads):
        raise ValueError(
            f"{op_name}: the {heads} query heads must be a multiple of the key/value heads, got {kv_heads}"
        )


def softmax_scale(op_name: str, scale: float | None, q: jax.Array) -> float:
    if scale is not None:
        return as_real(op_name, "scale", scale)
    head_size = axis_size(q, -1)
    return 1 / math.sqrt(max(1, head_size))


def _window(op_name: str, size: WindowSize) -> Window:
    if size is None:
        return Window()
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or any(isinstance(side, bool) for side in sides):
        raise ValueError(f"{op_name}: local_window_size must be an integer or a pair (left, right), got {size!r}")
    return Window(*(min(as_size(op_name, "local_window_size", side), UNBOUNDED) for side in sides))


def _softcap(op_name: str, softcap: float | None) -> float:
    if softcap is None:
        return 0.0
    softcap, float32 = as_real(op_name, "softcap", softcap), np.finfo(np.float32)
    if not float(float32.tiny) <= softcap <= float(float32.max):
        raise ValueError(f"{op_name}: softcap must be positive and finite in float32, or None, got {softcap}")
    return softcap


def _bias_table(op_name: str, table: jax.Array | None, q: jax.Array) -> jax.Array | None:
    """The kernels read the table as float32, so one of the queries' type is widened."""
    if table is None:
        return None
    shape = np.shape(table)
    if len(shape) != 2 or shape[1] % 2 == 0:
        raise ValueError(f"{op_name}: relative_bias must have shape [H, 2R + 1], of odd width, got {shape}")
    is_like_queries = hasattr(table, "dtype") and table.dtype == getattr(q, "dtype", None)
    return table.astype(np.float32) if is_like_queries else table


def _dropout_rate(op_name: str, rate: float, key: jax.Array | None) -> float:
    rate = as_real(op_name, "dropout_rate", rate)
    if not 0 <= rate < 1:
        raise ValueError(f"{op_name}: dropout_rate must lie in [0, 1), got {rate}")
    if rate and key is None:
        raise ValueError(f"{op_name}: dropout_rate = {rate} needs a dropout_key, got None")
    return rate
