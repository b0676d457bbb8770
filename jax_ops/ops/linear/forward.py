"""Linear layers with a fused epilogue: our own GEMM where it can, and XLA's dot elsewhere."""

import functools

import jax
import jax.numpy as jnp

from jax_ops._core import Chainable, Implementation, Op, Problem, twin
from jax_ops.ops.linear.backward import linear_backward, linear_residual_backward
from jax_ops.ops.linear.limits import gemm_unsupported
from jax_ops.ops.linear.reference import ACTIVATIONS, matmul_precision, sums_per_output, unrounded_sums


def _rounded_product(input: jax.Array, weight: jax.Array) -> jax.Array:
    """Rounding at once lets cuBLAS write the 16-bit result itself."""
    return jnp.einsum("...k,nk->...n", input, weight, precision=matmul_precision())


def _linear(input: jax.Array, weight: jax.Array, bias: jax.Array | None, *, activation: str, parts: int) -> jax.Array:
    return ACTIVATIONS[activation](unrounded_sums(input, weight, bias)).astype(input.dtype)


def _linear_with_pre_activation(
    input: jax.Array, weight: jax.Array, bias: jax.Array | None, *, activation: str, parts: int
) -> tuple[jax.Array, jax.Array]:
    sums = unrounded_sums(input, weight, bias)
    return ACTIVATIONS[activation](sums).astype(input.dtype), sums.astype(input.dtype)


def _bias_activation(input: jax.Array, bias: jax.Array | None, *, activation: str, parts: int) -> jax.Array:
    return ACTIVATIONS[activation](input.astype(jnp.float32) + (0 if bias is None else bias)).astype(input.dtype)


def _dot_then_activation(
    input: jax.Array, weight: jax.Array, bias: jax.Array | None, *, activation: str, parts: int
) -> jax.Array:
    product = _rounded_product(input, weight)
    if activation == "none":
        return product if bias is None else product + bias
    return _BIAS_ACTIVATION(product, bias, activation=activation, parts=parts)


def _dot_then_both_results(
    input: jax.Array, weight: jax.Array, bias: jax.Array | None, *, activation: str, parts: int
) -> tuple[jax.Array, jax.Array]:
    """In jnp after the dot, so that XLA writes both in one pass."""
    product = _rounded_product(input, weight)
    out = _bias_activation(product, bias, activation=activation, parts=parts)
    return out, product if bias is None else product + bias


def _check_halves(problem: Problem) -> None:
    if problem["n"] % problem["parts"]:
        raise ValueError(
            f"linear: weight must have an even number of rows for {problem['activation']!r}, the gates' and then"
            f" the values', got {problem['n']}"
        )


_ACTIVATED = "Float[... n//parts]"  # the attribute `parts` is 2 for a gated activation, and otherwise 1
_OPERANDS = "input: Float[... k], weight: Float[n k], bias: Float[n]?"
_gemm = functools.partial(
    Op,
    independent=["..."],
    unsupported=gemm_unsupported,
    chainable=Chainable(awaited=["input"]),
)

_BIAS_ACTIVATION = Op(
    "bias_activation", f"input: Float[... n], bias: Float[n]? -> {_ACTIVATED}", _bias_activation, independent=["..."]
)
_LINEAR = _gemm("linear", f"{_OPERANDS} -> {_ACTIVATED}", _linear, check=_check_halves, unfused=_dot_then_activation)
_LINEAR_WITH_PRE_ACTIVATION = _gemm(
    "linear_with_pre_activation",
    f"{_OPERANDS} -> {_ACTIVATED}, Float[... n]",
    _linear_with_pre_activation,
    unfused=_dot_then_both_results,
    label="linear",
)
_LINEAR_RESIDUAL = _gemm(
    "bert_linear_residual",
    f"{_OPERANDS}, out: Float[... n] -> Float[... n]",
    lambda input, weight, bias, out: (unrounded_sums(input, weight, bias) + out).astype(out.dtype),
    aliases={"out": 0},
    chainable=Chainable(awaited=["input", "out"], overwrites="out"),
)


def linear_saving_sums(
    *operands: jax.Array | None, activation: str, parts: int, implementation: Implementation
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    if activation == "none":
        return _LINEAR(*operands, activation=activation, parts=parts, implementation=implementation), ()
    out, sums = _LINEAR_WITH_PRE_ACTIVATION(
        *operands, activation=activation, parts=parts, implementation=implementation
    )
    return out, (sums,)


_LINEAR.define_vjp(linear_backward, linear_saving_sums)
_LINEAR_RESIDUAL.define_vjp(linear_residual_backward)


def linear_for(
    op_name: str,
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    activation: str,
    implementation: Implementation = None,
) -> jax.Array:
    """`linear` as a step of the op `op_name`, which its errors name. `activation` is a key of `ACTIVATIONS`."""
    parts = sums_per_output(activation)
    op = _LINEAR.labelled(op_name)
    return op(input, weight, bias, activation=activation, parts=parts, implementation=implementation)


def linear(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    activation: str | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(input @ weight.T + bias)`.

    The CPU and Hopper apply the bias and the activation inside the GEMM. Where a GPU
    [takes XLA's dot](#where-the-default-is-not-the-kernel), the product is rounded, and one more pass applies them.

    Args:
        input: `[..., k]`.
        weight: `[n, k]`, as PyTorch stores it.
        bias: `[n]`.
        activation: `"relu"`, `"gelu"` (with erf), `"gelu_tanh"` or `"silu"`. Or a gated one, `"swiglu"`, `"geglu"` or
            `"geglu_tanh"`: the first half of the `n` sums goes through silu, gelu or gelu_tanh, and multiplies the
            second half.

    Returns:
        `[..., n]`, or `[..., n / 2]` with a gated activation.
    """
    names = [name for name in ACTIVATIONS if name != "none"]
    if activation is not None and not (isinstance(activation, str) and activation in names):
        raise ValueError(f"linear: activation must be None or one of {', '.join(map(repr, names))}, got {activation!r}")
    return linear_for("linear", input, weight, bias, activation=activation or "none", implementation=implementation)


def bert_linear_residual(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    out: jax.Array,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`input @ weight.T + bias + out`.

    In ixformer: `bert_linear_residual`.

    Args:
        input: `[..., k]`.
        weight: `[n, k]`.
        bias: `[n]`, or None.
        out: `[..., n]`.

    Returns:
        The sum, in `out`'s buffer.
    """
    return _LINEAR_RESIDUAL(input, weight, bias, out, implementation=implementation)


ref_linear = twin(linear)
ref_bert_linear_residual = twin(bert_linear_residual)
