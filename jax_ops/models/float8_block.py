"""A block whose products are in float8, for inference. quantizing.py makes one, and explains its scales."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core import Implementation
from jax_ops._core.signature import FLOAT8
from jax_ops.engine.protocol import Cache
from jax_ops.models.attention import Attention, Sequences
from jax_ops.models.block import Block
from jax_ops.models.fusion import Fusion, Stream
from jax_ops.models.parts import Norm
from jax_ops.ops import float8
from jax_ops.ops.linear.forward import linear


class Float8Linear(nnx.Module):
    """`weight[n, k]` is float8, and has a float32 `scale` for each row."""

    def __init__(self, weight: jax.Array, scale: jax.Array, bias: jax.Array) -> None:
        self.weight, self.scale, self.bias = nnx.Param(weight), nnx.Param(scale), nnx.Param(bias)

    def operands(self, dtype: jnp.dtype, rows: slice = slice(None)) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.weight[rows], self.scale[rows], self.bias[rows].astype(dtype)

    def widened(self, dtype: jnp.dtype, rows: slice = slice(None)) -> tuple[jax.Array, jax.Array]:
        weight, scale, bias = self.operands(dtype, rows)
        return (weight.astype(jnp.float32) * scale[:, None]).astype(dtype), bias


class Float8Block(nnx.Module):
    """It has the methods of a `Block`, and `Stream.normed` holds what `float8_norm` gives.

    A norm's weight and bias lie in the linear layer that reads it. So the norms here are those of the heads, and those
    whose results go into the residual stream.

    Attributes:
        reads_wide: No norm bounds its input, so the attention half only stores its weights in float8.
        inner_scale: Of each column between `up` and `down`.
    """

    def __init__(self, block: Block, linears: list[Float8Linear], inner_scale: jax.Array, reads_wide: bool) -> None:
        self.spec, self.reads_wide = block.spec, reads_wide
        self.qkv, self.attention_out, self.up, self.down = linears
        self.inner_scale = nnx.Param(inner_scale)
        self.query_norm, self.key_norm = block.query_norm, block.key_norm
        self.attention_out_norm = block.attention_norm if block.spec.norm_place == "after" else block.attention_out_norm
        self.down_norm = block.down_norm

    def advance(
        self,
        stream: Stream,
        attention: Attention,
        cache: Cache | None,
        following: object,
        dropout_key: None,
        implementation: Implementation,
    ) -> tuple[Stream, Cache | None]:
        spec, qkv = self.spec, self.project(stream, slice(None), implementation)
        norms = self.query_norm, self.key_norm
        qkv = Fusion(implementation).heads(spec, *norms, attention.rotation(spec), qkv)
        if isinstance(attention, Sequences) and not self.reads_wide:
            context = attention.to_float8(spec, qkv, implementation)
        else:
            context, cache = attention(spec, qkv, cache, None, implementation)
        return self.finish(jax.lax.collapse(context, 1), stream.x, implementation), cache

    def project(self, stream: Stream, rows: slice, implementation: Implementation) -> jax.Array:
        x, narrow = stream
        if self.reads_wide:
            return linear(x, *self.qkv.widened(x.dtype, rows), implementation=implementation)
        if narrow is None:
            if self.spec.norm_place == "after":
                raise ValueError("a quantised layer needs the one before it: choose the layers first, then quantize")
            norm = self.spec.norm
            _, narrow = float8.float8_norm(x, None, None, None, norm.epsilon, norm.kind, implementation=implementation)
        return float8.float8_linear(narrow, *self.qkv.operands(x.dtype, rows), implementation=implementation)

    def finish(self, context: jax.Array, x: jax.Array, implementation: Implementation) -> Stream:
        context = context if self.reads_wide else context.astype(FLOAT8)
        x, narrow = self._merge(self.attention_out, self.attention_out_norm, context, x, implementation)
        operands = narrow, *self.up.operands(x.dtype), self.inner_scale[...], self.spec.activation
        inner = float8.float8_linear_activate(*operands, implementation=implementation)
        return Stream(*self._merge(self.down, self.down_norm, inner, x, implementation))

    def _merge(
        self, part: Float8Linear, norm: Norm | None, input: jax.Array, x: jax.Array, implementation: Implementation
    ) -> float8.WideAndNarrow:
        """The end of either half."""
        statistics = self.spec.norm.epsilon, self.spec.norm.kind
        if self.spec.norm_place == "around" or self.spec.shard_axis is not None:
            product = float8.float8_linear(input, *part.operands(x.dtype), implementation=implementation)
            normed = Fusion(implementation, self.spec.shard_axis).sum_norm(norm, product)
            return float8.float8_norm(normed, x, None, None, *statistics, implementation=implementation)
        scale: jax.Array | None = None
        if input.dtype == FLOAT8:
            weight, scale, bias = part.operands(x.dtype)
        else:
            weight, bias = part.widened(x.dtype)
        affine = (None, None) if norm is None else norm.wide_operands(x.dtype)
        operands = input, weight, scale, bias, x, affine[0], affine[1]
        return float8.float8_linear_add_norm(*operands, *statistics, implementation=implementation)
