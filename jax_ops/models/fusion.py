"""Neighbouring modules as one kernel, where they are our own classes.

Any other module in their place, such as a wrapper or a subclass, is called with the input alone, and so takes effect.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeGuard

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.models.parts import Linear, Norm
from jax_ops.ops.add_norm import bert_add_norm
from jax_ops.ops.linear.forward import linear_add_norm
from jax_ops.ops.linear.reference import ACTIVATIONS
from jax_ops.ops.linear.step import step_linear

Part = Callable[[jax.Array], jax.Array]


def is_own_linear(part: object) -> TypeGuard[Linear]:
    return type(part) is Linear


def is_own_norm(part: object) -> TypeGuard[Norm]:
    return type(part) is Norm


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Each method's name lists its steps. A result has the type of the input, whatever a wrapper returns."""

    implementation: Implementation = None

    def norm(self, norm: Part | None, x: jax.Array) -> jax.Array:
        if norm is None:
            return x
        return norm(x, self.implementation) if is_own_norm(norm) else norm(x).astype(x.dtype)

    def linear(self, linear: Part, x: jax.Array, activation: str | None = None) -> jax.Array:
        if is_own_linear(linear):
            return linear(x, activation, self.implementation)
        return ACTIVATIONS[activation or "none"](linear(x).astype(jnp.float32)).astype(x.dtype)

    def norm_linear(self, norm: Part | None, linear: Part, x: jax.Array, activation: str | None = None) -> jax.Array:
        if is_own_linear(linear):
            return self.norm_product(norm, *linear.operands(x.dtype), x, activation)
        return self.linear(linear, self.norm(norm, x), activation)

    def norm_product(
        self, norm: Part | None, weight: jax.Array, bias: jax.Array | None, x: jax.Array, activation: str | None = None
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

    def linear_add(self, linear: Part, x: jax.Array, residual: jax.Array) -> jax.Array:
        if is_own_linear(linear):
            return step_linear(x, *linear.operands(x.dtype), residual=residual, implementation=self.implementation)
        return residual + self.linear(linear, x)

    def add_norm(self, norm: Part | None, x: jax.Array, residual: jax.Array) -> jax.Array:
        if (operands := _biased_layer_norm(norm, x)) is None:
            return self.norm(norm, x + residual)
        return bert_add_norm(x, residual, *operands, implementation=self.implementation)

    def linear_add_norm(self, linear: Part, norm: Part | None, x: jax.Array, residual: jax.Array) -> jax.Array:
        operands = _biased_layer_norm(norm, x)
        # The one kernel takes only some widths, so whoever insists on kernels gets the two.
        if operands is None or not is_own_linear(linear) or self.implementation == "kernel":
            return self.add_norm(norm, self.linear(linear, x), residual)
        weight, bias = linear.operands(x.dtype)
        return linear_add_norm(x, weight, bias, residual, *operands, implementation=self.implementation)


def _biased_layer_norm(norm: Part | None, x: jax.Array) -> tuple[jax.Array, jax.Array, float] | None:
    """The weight, bias and epsilon of the one kind of norm that is fused with a residual sum."""
    if not is_own_norm(norm) or norm.spec.kind != "layer":
        return None
    weight, bias = norm.wide_operands(x.dtype)
    return None if bias is None else (weight, bias, norm.spec.epsilon)
