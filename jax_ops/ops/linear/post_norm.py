"""The stretches of a post-norm block that are differentiated as a whole, so that their backward passes are fused.

They have no kernels of their own, and run as their steps. Differentiated step by step, they would spend a pass over
memory on each of the activation's slope, the sum of the residual's two cotangents, and a bias's gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_ops._core import Implementation, Op
from jax_ops.ops.add_norm import add_norm_gradients, dropout_add_norm
from jax_ops.ops.linear.add_norm import linear_add_norm
from jax_ops.ops.linear.backward import (
    activation_gradients_through,
    column_sums,
    linear_backward_add,
    product_gradients,
    weight_gradient,
)
from jax_ops.ops.linear.forward import linear, linear_saving_sums
from jax_ops.ops.linear.reference import sums_per_output
from jax_ops.ops.linear.step import step_linear

Arrays = tuple[jax.Array, ...]
Gradients = tuple[jax.Array | None, ...]


def _stretch(name: str, signature: str, steps: Callable[..., Any]) -> Op:
    return Op(name, signature, functools.partial(steps, implementation="reference"), independent=["..."], unfused=steps)


# ---- A linear layer whose input goes on as the residual


def _linear_and_input(
    input: jax.Array, weight: jax.Array, bias: jax.Array | None, *, implementation: Implementation = None
) -> Arrays:
    return step_linear(input, weight, bias, implementation=implementation), input


def _linear_and_input_backward(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    d_sums: jax.Array,
    d_residual: jax.Array,
    *,
    implementation: Implementation,
) -> Gradients:
    d_input = linear_backward_add(d_sums, weight, d_residual, implementation=implementation)
    return d_input, weight_gradient(input, d_sums), column_sums(d_sums)


LINEAR_AND_INPUT = _stretch(
    "linear_and_input",
    "input: Float[... k], weight: Float[n k], bias: Float[n]? -> Float[... n], Float[... k]",
    _linear_and_input,
)
LINEAR_AND_INPUT.define_vjp(_linear_and_input_backward)


# ---- norm(dropout(linear(input)) + residual)


def _merge(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    row_seeds: jax.Array | None,
    *,
    epsilon: float,
    rate: float,
    implementation: Implementation = None,
) -> jax.Array:
    operands = input, weight, bias, residual, ln_weight, ln_bias
    if row_seeds is None:
        return linear_add_norm(*operands, epsilon, implementation=implementation)
    out, _ = _merge_saving(*operands, row_seeds, epsilon=epsilon, rate=rate, implementation=implementation)
    return out


def _merge_saving(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    row_seeds: jax.Array | None,
    *,
    epsilon: float,
    rate: float,
    implementation: Implementation,
) -> tuple[jax.Array, Arrays]:
    projected = linear(input, weight, bias, implementation=implementation)
    norm = ln_weight, ln_bias, epsilon
    return dropout_add_norm(projected, residual, *norm, row_seeds, rate, implementation=implementation), (projected,)


def _merge_backward(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    row_seeds: jax.Array | None,
    projected: jax.Array,
    cotangent: jax.Array,
    **options: Any,
) -> Gradients:
    d = add_norm_gradients(projected, residual, ln_weight, row_seeds, cotangent, **options)
    return *product_gradients(input, weight, d.input), d.input_bias, d.residual, d.ln_weight, d.ln_bias, None


_NORM_TERMS = "ln_weight: Weight[E], ln_bias: Weight[E], row_seeds: U32[...]?"
LINEAR_DROPOUT_ADD_NORM = _stretch(
    "linear_dropout_add_norm",
    f"input: Float[... k], weight: Float[E k], bias: Float[E]?, residual: Float[... E], {_NORM_TERMS} -> Float[... E]",
    _merge,
)
LINEAR_DROPOUT_ADD_NORM.define_vjp(_merge_backward, _merge_saving)


# ---- norm(dropout(down(activation(up(input)))) + input)


def _feed_forward(
    input: jax.Array,
    up: jax.Array,
    up_bias: jax.Array | None,
    down: jax.Array,
    down_bias: jax.Array | None,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    row_seeds: jax.Array | None,
    *,
    activation: str,
    implementation: Implementation = None,
    **options: Any,
) -> jax.Array:
    inner = step_linear(input, up, up_bias, activation=activation, implementation=implementation)
    operands = inner, down, down_bias, input, ln_weight, ln_bias, row_seeds
    return _merge(*operands, implementation=implementation, **options)


def _feed_forward_saving(
    input: jax.Array,
    up: jax.Array,
    up_bias: jax.Array | None,
    down: jax.Array,
    down_bias: jax.Array | None,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    row_seeds: jax.Array | None,
    *,
    activation: str,
    implementation: Implementation,
    **options: Any,
) -> tuple[jax.Array, Arrays]:
    inner, (sums,) = linear_saving_sums(
        input, up, up_bias, activation=activation, parts=sums_per_output(activation), implementation=implementation
    )
    operands = inner, down, down_bias, input, ln_weight, ln_bias, row_seeds
    out, (projected,) = _merge_saving(*operands, implementation=implementation, **options)
    return out, (sums, inner, projected)


def _feed_forward_backward(
    input: jax.Array,
    up: jax.Array,
    up_bias: jax.Array | None,
    down: jax.Array,
    down_bias: jax.Array | None,
    ln_weight: jax.Array,
    ln_bias: jax.Array,
    row_seeds: jax.Array | None,
    sums: jax.Array,
    inner: jax.Array,
    projected: jax.Array,
    cotangent: jax.Array,
    *,
    activation: str,
    implementation: Implementation,
    **options: Any,
) -> Gradients:
    d = add_norm_gradients(projected, input, ln_weight, row_seeds, cotangent, implementation=implementation, **options)
    d_sums, d_up_bias = activation_gradients_through(d.input, down, sums, activation, implementation=implementation)
    d_input = linear_backward_add(d_sums, up, d.residual, implementation=implementation)
    d_up, d_down = weight_gradient(input, d_sums), weight_gradient(inner, d.input)
    return d_input, d_up, d_up_bias, d_down, d.input_bias, d.ln_weight, d.ln_bias, None


FEED_FORWARD_ADD_NORM = _stretch(
    "feed_forward_add_norm",
    f"input: Float[... E], up: Float[n E], up_bias: Float[n]?, down: Float[E k], down_bias: Float[E]?, {_NORM_TERMS}"
    " -> Float[... E]",
    _feed_forward,
)
FEED_FORWARD_ADD_NORM.define_vjp(_feed_forward_backward, _feed_forward_saving)
