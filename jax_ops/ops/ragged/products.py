"""Matrix products of ragged batches: one product on the packed values, with the spare rows kept out of it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Implementation, Op, twin
from jax_ops._core.arguments import as_factor, as_operand, broadcasts_to
from jax_ops._core.signature import Signature
from jax_ops.ops.linear.forward import linear_for
from jax_ops.ops.linear.reference import ACTIVATIONS, matmul_precision
from jax_ops.ops.ragged.batch import Ragged, keep_rows
from jax_ops.ops.ragged.checks import checked_real_rows

# Writes the spare rows alone, where a `where` after a GEMM would be another pass over its whole result.
_ZERO_SPARE_ROWS = Op(
    "zero_spare_rows",
    "values: Float[T ...], real: Bool[T] -> Float[T ...]",
    keep_rows,
    independent=["T", "..."],
    aliases={"values": 0},
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_spare_rows_cleared(
    product: Callable[..., jax.Array], real: jax.Array, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """`product(x, weight, bias)`. Spare rows can reach a real result only through a derivative, so only that pays."""
    return product(x, weight, bias)


@_with_spare_rows_cleared.defjvp
def _cleared_jvp(
    product: Callable[..., jax.Array], primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    real, *operands = primals
    _, *operand_tangents = tangents
    return jax.jvp(lambda x, weight, bias: product(keep_rows(x, real), weight, bias), operands, operand_tangents)


def _check(op_name: str, signature: str, *operands: jax.Array | None) -> list[Any]:
    """The operands as arrays, with errors in the terms of the public op. `signature` says which may be None."""
    parsed = _parse(op_name, signature + " ->")
    arrays = [as_operand(op_name, term, operand) for term, operand in zip(parsed.operands, operands, strict=True)]
    parsed.match([None if x is None else jax.typeof(x) for x in arrays], {})
    return arrays


_parse = functools.cache(Signature)


@functools.partial(jax.jit, static_argnames=("op_name", "transposed", "activation", "implementation"))
def _project(
    op_name: str,
    x: jax.Array,
    real: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    transposed: bool = False,
    activation: str | None = None,
    implementation: Implementation,
) -> jax.Array:
    """For the cases that `linear` serves: a bias for each column, and no scaling."""
    weight = weight.T if transposed else weight
    if bias is not None:
        bias = jnp.broadcast_to(bias.reshape(bias.size), weight.shape[:1])
    product = functools.partial(linear_for, op_name, activation=activation or "none", implementation=implementation)
    out = _with_spare_rows_cleared(product, real, x, weight, bias)
    return _ZERO_SPARE_ROWS(out, real, implementation=implementation)


def nested_linear(
    x: Ragged, weight: jax.Array, bias: jax.Array | None = None, *, implementation: Implementation = None
) -> Ragged:
    """`x @ weight.T + bias`, for each real row.

    In PyTorch: `nested_linear`.

    Args:
        x: Ragged `[T, ..., k]`.
        weight: `[n, k]`, as PyTorch stores it.
        bias: `[n]`.

    Returns:
        Ragged `[T, ..., n]`.
    """
    real = checked_real_rows("nested_linear", x)
    signature = "x: Float[T ... k], weight: Float[n k], bias: Float[n]?"
    values, weight, bias = _check("nested_linear", signature, x.values, weight, bias)
    out = _project("nested_linear", values, real, weight, bias, implementation=implementation)
    return Ragged(out, x.offsets, x.max_len)


def nested_matmul(x: Ragged, other: jax.Array, *, implementation: Implementation = None) -> Ragged:
    """`x @ other`, for each real row.

    In PyTorch: `NestedTensor_matmul`.

    Args:
        x: Ragged `[T, ..., k]`.
        other: `[k, n]`.

    Returns:
        Ragged `[T, ..., n]`.
    """
    real = checked_real_rows("nested_matmul", x)
    values, other = _check("nested_matmul", "x: Float[T ... k], other: Float[k n]", x.values, other)
    out = _project("nested_matmul", values, real, other, None, transposed=True, implementation=implementation)
    return Ragged(out, x.offsets, x.max_len)


def _addmm(
    bias: jax.Array | None,
    x: jax.Array,
    other: jax.Array,
    real: jax.Array,
    beta: jax.Array,
    alpha: jax.Array,
    *,
    activation: str,
) -> jax.Array:
    sums = alpha * jnp.dot(keep_rows(x, real), other, precision=matmul_precision(), preferred_element_type=jnp.float32)
    if bias is not None:
        sums += beta * jnp.where(real[:, None] & (beta != 0), bias, 0)
    return keep_rows(ACTIVATIONS[activation](sums), real).astype(x.dtype)


def _declare_addmm(bias_shape: str) -> Op:
    return Op(
        "nested_addmm",
        f"bias: Float[{bias_shape}]?, x: Float[T k], other: Float[k n], real: Bool[T], beta: F32[], alpha: F32[]"
        " -> Float[T n]",
        _addmm,
        independent=["T"],
        unsupported=lambda problem, platform: "the GEMM takes no scaling, and no bias that differs from row to row",
    )


_ADDMM, _ADDMM_BY_ROWS = _declare_addmm("..."), _declare_addmm("T columns")


def _known_to_be(factor: float | jax.Array, number: float) -> bool:
    return not isinstance(factor, jax.Array) and np.array_equal(factor, number)


def nested_addmm(
    bias: jax.Array,
    x: Ragged,
    other: jax.Array,
    *,
    beta: float | jax.Array = 1,
    alpha: float | jax.Array = 1,
    activation: str | None = None,
    implementation: Implementation = None,
) -> Ragged:
    """`activation(beta * bias + alpha * x @ other)`, for each real row.

    Scaling, or a bias that differs from row to row, takes XLA's dot instead of our GEMM.

    In PyTorch: `NestedTensor_times_Tensor_plus_Tensor_addmm`.

    Args:
        bias: Broadcasts to `[T, n]`. It is not read when `beta` is 0.
        x: Ragged `[T, k]`.
        other: `[k, n]`.
        beta: A number, which may be traced.
        alpha: Likewise.
        activation: `"relu"`, `"gelu"` (with erf) or `"gelu_tanh"`.

    Returns:
        Ragged `[T, n]`.
    """
    real = checked_real_rows("nested_addmm", x)
    if activation not in (None, "relu", "gelu", "gelu_tanh"):
        raise ValueError(f'nested_addmm: activation must be None, "relu", "gelu" or "gelu_tanh", got {activation!r}')
    signature = "x: Float[T k], other: Float[k n], bias: Float[...]?"
    values, other, addend = _check("nested_addmm", signature, x.values, other, None if _known_to_be(beta, 0) else bias)
    wanted, shape = (len(values), other.shape[1]), np.shape(addend)
    if not broadcasts_to(shape, wanted):
        raise ValueError(f"nested_addmm: bias must broadcast to [T, n] = {wanted}, got {shape}")

    by_rows = len(shape) == 2 and shape[0] != 1
    is_plain_bias = addend is None or (_known_to_be(beta, 1) and not by_rows)
    if is_plain_bias and _known_to_be(alpha, 1):
        out = _project(
            "nested_addmm",
            values,
            real,
            other,
            addend,
            transposed=True,
            activation=activation,
            implementation=implementation,
        )
    else:
        factors = as_factor("nested_addmm", "beta", beta), as_factor("nested_addmm", "alpha", alpha)
        op = _ADDMM_BY_ROWS if by_rows else _ADDMM
        out = op(addend, values, other, real, *factors, activation=activation or "none", implementation=implementation)
    return Ragged(out, x.offsets, x.max_len)


ref_nested_linear = twin(nested_linear)
ref_nested_matmul = twin(nested_matmul)
ref_nested_addmm = twin(nested_addmm)
