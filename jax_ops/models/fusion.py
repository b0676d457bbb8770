"""Neighbouring modules as one kernel, where they are our own classes.

Any other module in their place, such as a wrapper or a subclass, is called with the input alone, and so takes effect.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.models.parts import Dropout, Linear, Norm
from jax_ops.models.spec import Spec
from jax_ops.ops.add_norm import dropout_add_norm
from jax_ops.ops.attention.heads import prepare_heads
from jax_ops.ops.linear.add_norm import linear_add_and_norm
from jax_ops.ops.linear.post_norm import FEED_FORWARD_ADD_NORM, LINEAR_AND_INPUT, LINEAR_DROPOUT_ADD_NORM
from jax_ops.ops.linear.reference import ACTIVATIONS
from jax_ops.ops.linear.step import MOST_STEP_ROWS, step_linear
from jax_ops.ops.norm import norm_and_sum

Part = Callable[[jax.Array], jax.Array]


class Stream(NamedTuple):
    """The residual stream `x[T, E]`, and the norm that comes next if the kernel that made `x` has applied it too."""

    x: jax.Array
    normed: jax.Array | None = None

    def pending(self, norm: Part | None) -> tuple[Part | None, jax.Array]:
        """What is left of `norm`, and its input."""
        return (norm, self.x) if self.normed is None else (None, self.normed)


class _LayerNorm(NamedTuple):
    weight: jax.Array
    bias: jax.Array
    epsilon: float


def is_own_linear(part: object) -> TypeGuard[Linear]:
    return type(part) is Linear


def is_own_norm(part: object) -> TypeGuard[Norm]:
    return type(part) is Norm


def without_insisting(implementation: Implementation) -> Implementation:
    """For an op that only saves a pass, so that whoever insists on kernels is not refused for the lack of its own."""
    return None if implementation == "kernel" else implementation


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Each method's name lists its steps. A result has the type of the input, whatever a wrapper returns.

    Attributes:
        shard_axis: The mesh axis over which a product that ends half a block is only a partial sum.
    """

    implementation: Implementation = None
    shard_axis: str | None = None

    def norm(self, norm: Part | None, x: jax.Array) -> jax.Array:
        if norm is None:
            return x
        return norm(x, self.implementation) if is_own_norm(norm) else norm(x).astype(x.dtype)

    def sum_norm(self, norm: Part | None, product: jax.Array) -> jax.Array:
        """The sum is over the shards, if there are any."""
        return self.norm(norm, product if self.shard_axis is None else jax.lax.psum(product, self.shard_axis))

    def linear(self, linear: Part, x: jax.Array, activation: str | None = None) -> jax.Array:
        if is_own_linear(linear):
            return linear(x, activation, self.implementation)
        return ACTIVATIONS[activation or "none"](linear(x).astype(jnp.float32)).astype(x.dtype)

    def norm_linear(self, norm: Part | None, x: jax.Array, linear: Part, activation: str | None = None) -> jax.Array:
        if is_own_linear(linear):
            return self.norm_product(norm, x, *linear.operands(x.dtype), activation)
        return self.linear(linear, self.norm(norm, x), activation)

    def norm_product(
        self, norm: Part | None, x: jax.Array, weight: jax.Array, bias: jax.Array | None, activation: str | None = None
    ) -> jax.Array:
        activation = activation or "none"
        if not is_own_norm(norm):
            normed = self.norm(norm, x)
            return step_linear(normed, weight, bias, activation=activation, implementation=self.implementation)
        norm_weight, norm_bias = norm.operands(x.dtype)
        return step_linear(
            x,
            weight,
            bias,
            norm=norm.spec.kind,
            norm_weight=norm_weight,
            norm_bias=norm_bias,
            epsilon=norm.spec.epsilon,
            activation=activation,
            implementation=self.implementation,
        )

    def heads(
        self,
        spec: Spec,
        query_norm: Part | None,
        key_norm: Part | None,
        rotation: jax.Array | None,
        projected: jax.Array,
        *,
        queries: int | None = None,
        keys: int | None = None,
    ) -> jax.Array:
        """Splits a projection into heads, and norms and turns the `queries` and `keys`. By default it has all."""
        qkv = projected.reshape(len(projected), projected.shape[1] // spec.head_size, spec.head_size)
        queries, keys = spec.num_heads if queries is None else queries, spec.num_kv_heads if keys is None else keys
        query_weight, key_weight = (_rms_weight(norm, spec, qkv) for norm in (query_norm, key_norm))
        if (query_weight is None, key_weight is None) != (query_norm is None, key_norm is None):  # one is not ours
            q, k, v = jnp.split(qkv, [queries, queries + keys], axis=1)
            qkv = jnp.concatenate([self.norm(query_norm, q), self.norm(key_norm, k), v], axis=1)
            query_weight = key_weight = None
        operands = query_weight, key_weight, rotation
        if all(operand is None for operand in operands):
            return qkv
        how = without_insisting(self.implementation)  # attention's kernels take any head size
        return prepare_heads(qkv, *operands, queries=queries, keys=keys, epsilon=spec.norm.epsilon, implementation=how)

    def linear_norm_add(
        self, linear: Part, norm: Part | None, dropout: Dropout, x: jax.Array, residual: jax.Array, then: Part | None
    ) -> Stream:
        """`then` is the norm that will read the sum. For a few rows, the product after that norm applies it."""
        if not is_own_linear(linear) or dropout.drops:
            return Stream(residual + dropout(self.sum_norm(norm, self.norm_linear(None, x, linear))))
        if norm is not None or self.shard_axis is not None:
            return self._add_norm(self.sum_norm(norm, self.norm_linear(None, x, linear)), residual, then)
        weight, bias = linear.operands(x.dtype)
        if is_own_norm(then) and self.implementation != "kernel" and len(x) > MOST_STEP_ROWS:
            operands = x, weight, bias, residual, *then.wide_operands(x.dtype), then.spec.epsilon, then.spec.kind
            return Stream(*linear_add_and_norm(*operands, implementation=self.implementation))
        return Stream(step_linear(x, weight, bias, residual=residual, implementation=self.implementation))

    def linear_and_input(self, linear: Part, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whoever takes `x` from here as the residual has its cotangent added inside the backward product."""
        if not self._joins(linear):
            return self.linear(linear, x), x
        out, x = LINEAR_AND_INPUT(x, *linear.operands(x.dtype), implementation=self.implementation)
        return out, x

    def linear_add_norm(
        self, linear: Part, dropout: Dropout, norm: Part | None, x: jax.Array, residual: jax.Array
    ) -> jax.Array:
        if (ln := _biased_layer_norm(norm, x)) is None:
            return self.norm(norm, dropout(self.linear(linear, x)) + residual)
        if not self._joins(linear):
            return dropout_add_norm(self.linear(linear, x), residual, *ln, *dropout, implementation=self.implementation)
        return self._ending_in_norm(LINEAR_DROPOUT_ADD_NORM, dropout, ln, x, *linear.operands(x.dtype), residual)

    def feed_forward_add_norm(
        self, up: Part, activation: str, inner: Dropout, down: Part, dropout: Dropout, norm: Part | None, x: jax.Array
    ) -> jax.Array:
        ln = _biased_layer_norm(norm, x)
        if ln is None or inner.drops or not self._joins(up) or not self._joins(down):
            return self.linear_add_norm(down, dropout, norm, inner(self.linear(up, x, activation)), x)
        weights = *up.operands(x.dtype), *down.operands(x.dtype)
        return self._ending_in_norm(
            functools.partial(FEED_FORWARD_ADD_NORM, activation=activation), dropout, ln, x, *weights
        )

    def _add_norm(self, x: jax.Array, residual: jax.Array, norm: Part | None) -> Stream:
        """A sum by XLA would end a chain."""
        if not is_own_norm(norm):
            return Stream(residual + x)
        operands = x, residual, *norm.wide_operands(x.dtype), norm.spec.epsilon
        normed, total = norm_and_sum(norm.spec.kind, *operands, self.implementation)
        return Stream(total, normed)

    def _joins(self, linear: Part) -> TypeGuard[Linear]:
        """A joined op picks its kernels by the shapes, so whoever insists on kernels gets the single ones."""
        return is_own_linear(linear) and self.implementation != "kernel"

    def _ending_in_norm(
        self, op: Callable[..., jax.Array], dropout: Dropout, ln: _LayerNorm, *operands: jax.Array | None
    ) -> jax.Array:
        options = {"epsilon": ln.epsilon, "rate": dropout.rate, "implementation": self.implementation}
        return op(*operands, ln.weight, ln.bias, dropout.row_seeds, **options)


def _rms_weight(norm: Part | None, spec: Spec, x: jax.Array) -> jax.Array | None:
    """Of the one kind of norm that is fused with RoPE."""
    if is_own_norm(norm) and norm.spec.kind == "rms" and norm.spec.epsilon == spec.norm.epsilon:
        return norm.wide_operands(x.dtype)[0]
    return None


def _biased_layer_norm(norm: Part | None, x: jax.Array) -> _LayerNorm | None:
    """The one kind of norm that is fused with a residual sum."""
    if not is_own_norm(norm) or norm.spec.kind != "layer":
        return None
    weight, bias = norm.wide_operands(x.dtype)
    return None if bias is None else _LayerNorm(weight, bias, float(norm.spec.epsilon))
