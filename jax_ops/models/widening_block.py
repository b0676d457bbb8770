"""A `Float8Block` for predicting tokens: its weights are widened, and no activation is rounded to float8.

A step's time is that of reading the weights, so rounding its activations would gain nothing, and double the error.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeGuard, cast

import jax

from jax_ops._core import Implementation
from jax_ops.engine.protocol import Cache
from jax_ops.models.attention import Attention
from jax_ops.models.block import Block
from jax_ops.models.float8_block import Float8Block, Float8Linear
from jax_ops.models.fusion import Fusion, Stream
from jax_ops.models.parts import Norm
from jax_ops.ops.linear.widening import widening_linear


def for_predicting(blocks: Sequence[Block]) -> list[Block]:
    """With a `WideningBlock` for each quantised one."""
    return [cast(Block, WideningBlock(block)) if _can_widen(block) else block for block in blocks]


def _can_widen(block: object) -> TypeGuard[Float8Block]:
    return isinstance(block, Float8Block) and block.spec.causal and block.spec.norm_place != "after"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WideningBlock:
    block: Float8Block

    def advance(
        self,
        stream: Stream,
        attention: Attention,
        cache: Cache | None,
        following: object,
        dropout_key: None,
        implementation: Implementation,
    ) -> tuple[Stream, Cache | None]:
        block, spec, x = self.block, self.block.spec, stream.x
        qkv = self._norm_linear(x, block.qkv, implementation)
        qkv = Fusion(implementation).heads(spec, block.query_norm, block.key_norm, attention.rotation(spec), qkv)
        context, cache = attention(spec, qkv, cache, None, implementation)
        context = jax.lax.collapse(context, 1)
        x = self._linear_norm_add(context, block.attention_out, block.attention_out_norm, x, implementation)
        inner = self._norm_linear(x, block.up, implementation, spec.activation, block.inner_scale[...])
        return Stream(self._linear_norm_add(inner, block.down, block.down_norm, x, implementation)), cache

    def _norm_linear(
        self,
        x: jax.Array,
        linear: Float8Linear,
        implementation: Implementation,
        activation: str = "none",
        out_scale: jax.Array | None = None,
    ) -> jax.Array:
        # The norm may be a kernel of its own, for which whoever insists on kernels must not be refused.
        return widening_linear(
            x,
            *linear.operands(x.dtype),
            norm=self.block.spec.norm.kind,
            epsilon=self.block.spec.norm.epsilon,
            activation=activation,
            out_scale=out_scale,
            implementation=None if implementation == "kernel" else implementation,
        )

    def _linear_norm_add(
        self, x: jax.Array, linear: Float8Linear, norm: Norm | None, residual: jax.Array, implementation: Implementation
    ) -> jax.Array:
        operands, shard_axis = linear.operands(x.dtype), self.block.spec.shard_axis
        if norm is None and shard_axis is None:
            return widening_linear(x, *operands, residual=residual, implementation=implementation)
        product = widening_linear(x, *operands, implementation=implementation)
        if shard_axis is not None:
            product = jax.lax.psum(product, shard_axis)
        return residual + Fusion(implementation).norm(norm, product)
