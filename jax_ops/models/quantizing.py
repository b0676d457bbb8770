"""Rounds a model's blocks to float8, with scales under which no input can make an activation overflow.

A normalised row is no longer than the root of its width. So by Cauchy and Schwarz, each sum of the next product has a
bound that follows from the weights alone. An activation makes no value larger, and attention only averages. Each bound
is scaled to the largest float8, and the weights that read the column are divided by as much. Usual values then lie far
below the top, which costs nothing: a float's precision does not depend on its size.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.signature import FLOAT8
from jax_ops.models.block import Block, is_own_block
from jax_ops.models.float8_block import Float8Block, Float8Linear
from jax_ops.models.parts import Linear, Norm
from jax_ops.models.sharded_block import ShardedBlock
from jax_ops.ops.float8 import LARGEST, gain
from jax_ops.ops.linear.reference import sums_per_output

Model = TypeVar("Model", bound=nnx.Module)

_LONGEST_ROW = 1.07 * LARGEST  # after the gain. Rounding adds up to a sixteenth, and the 16-bit steps a little
_MOST_WEIGHT_SPREAD = 1024


def check_format(name: object) -> None:
    if name != "float8":
        raise ValueError(f"the one format to quantize to is 'float8', got {name!r}")


def is_quantized(blocks: Sequence[object]) -> bool:
    return any(isinstance(block.shards if isinstance(block, ShardedBlock) else block, Float8Block) for block in blocks)


def cast_weights(model: Model, dtype: np.dtype) -> Model:
    """All its float arrays but those of quantised blocks, which have types of their own."""

    def is_block(part: object) -> bool:
        return isinstance(part, Float8Block)

    def cast(part: jax.Array) -> jax.Array:
        return part if is_block(part) or not jnp.issubdtype(part.dtype, jnp.floating) else part.astype(dtype)

    cast_model: Model = jax.tree.map(cast, model, is_leaf=is_block)
    return cast_model


def quantize_blocks(blocks: Iterable[Block], dtype: np.dtype) -> Iterator[Float8Block]:
    """Each is finished before the next is asked for, so that wide ones do not pile up on the device."""
    last_norm = None
    for i, block in enumerate(blocks):
        if not is_own_block(block):
            raise ValueError(f"cannot quantize: layers.{i} has a part of another class, such as a wrapper")
        input_norm = last_norm if block.spec.norm_place == "after" else block.attention_norm
        yield jax.block_until_ready(_quantize_block(block, input_norm, dtype))
        last_norm = block.down_norm


class _Affine(NamedTuple):
    """A linear layer in float32, on its way to float8."""

    weight: jax.Array
    bias: jax.Array

    @classmethod
    def of(cls, part: Linear, norm: Norm | None = None) -> "_Affine":
        """With a `norm`, it reads what `float8_norm` gives in place of that norm's result."""
        weight, bias = part.operands(jnp.float32)
        bias = jnp.zeros(len(weight)) if bias is None else bias
        if norm is None:
            return cls(weight, bias)
        factors, addends = norm.operands(jnp.float32)
        folded_bias = bias if addends is None else bias + (weight * addends).sum(axis=1)
        return cls(weight * factors / gain(len(factors)), folded_bias)

    def rounded(self, dtype: np.dtype, factors: jax.Array | float = 1.0) -> Float8Linear:
        """With its sums multiplied by `factors`."""
        weight, scale = self._rounded_weight()
        return Float8Linear(weight, scale * factors, (self.bias * factors).astype(dtype))

    def bounds(self) -> jax.Array:
        weight, scale = self._rounded_weight()
        weight = jax.lax.optimization_barrier(weight)  # or XLA may skip the rounding
        lengths: jax.Array = jnp.linalg.norm(weight.astype(jnp.float32), axis=1)
        return _LONGEST_ROW * scale * lengths + abs(self.bias)

    def _rounded_weight(self) -> tuple[jax.Array, jax.Array]:
        scale = jnp.maximum(abs(self.weight).max(axis=1) / LARGEST, 1e-30)
        return (self.weight / scale[:, None]).astype(FLOAT8), scale


def _factors(bounds: jax.Array, reach: jax.Array) -> jax.Array:
    """For columns with these `bounds`, which weights of the size `reach` read.

    Beside a column of great effect, the others' weights would underflow. Past some ratio, their values shrink instead.
    """
    least_effect = (bounds * reach).max() / _MOST_WEIGHT_SPREAD
    return LARGEST / jnp.maximum(bounds, jnp.where(reach > 0, least_effect / reach, 0)).clip(min=1e-20)


@functools.partial(jax.jit, static_argnames="dtype")
def _quantize_block(block: Block, input_norm: Norm | None, dtype: np.dtype) -> Float8Block:
    spec = block.spec
    qkv, out = _Affine.of(block.qkv, input_norm), _Affine.of(block.attention_out)
    up = _Affine.of(block.up, block.attention_norm if spec.norm_place == "after" else block.mlp_norm)
    down = _Affine.of(block.down)

    qkv_factors = jnp.ones(len(qkv.bias))
    if input_norm is not None:
        values = slice(-spec.num_kv_heads * spec.head_size, None)
        by_group = out.weight.reshape(len(out.weight), spec.num_kv_heads, -1, spec.head_size)
        factors = _factors(qkv.bounds()[values], jnp.linalg.norm(by_group, axis=(0, 2)).ravel())
        qkv_factors = qkv_factors.at[values].set(factors)
        out = out._replace(weight=(by_group / factors.reshape(-1, 1, spec.head_size)).reshape(out.weight.shape))

    inner_bounds = up.bounds().reshape(sums_per_output(spec.activation), -1).prod(axis=0)
    inner_scale = _factors(inner_bounds, jnp.linalg.norm(down.weight, axis=0))
    down = down._replace(weight=down.weight / inner_scale)
    linears = [qkv.rounded(dtype, qkv_factors), out.rounded(dtype), up.rounded(dtype), down.rounded(dtype)]
    return Float8Block(block, linears, inner_scale, reads_wide=input_norm is None)
