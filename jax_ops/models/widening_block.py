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
from jax_ops.models.fusion import Fusion, Stream, without_insisting
from jax_ops.models.parts import Norm
from jax_ops.ops.linear.widening import norm_weight, widening_linear
from jax_ops.ops.norm import norm_and_sum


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
        block, spec = self.block, self.block.spec
        qkv = self._norm_linear(stream, block.qkv, implementation)
        qkv = Fusion(implementation).heads(spec, block.query_norm, block.key_norm, attention.rotation(spec), qkv)
        context, cache = attention(spec, qkv, cache, None, implementation)
        context = jax.lax.collapse(context, 1)
        stream = self._linear_norm_add(context, block.attention_out, block.attention_out_norm, stream.x, implementation)
        inner = self._norm_linear(stream, block.up, implementation, spec.activation, block.inner_scale[...])
        return self._linear_norm_add(inner, block.down, block.down_norm, stream.x, implementation), cache

    def _norm_linear(
        self,
        stream: Stream,
        linear: Float8Linear,
        implementation: Implementation,
        activation: str = "none",
        out_scale: jax.Array | None = None,
    ) -> jax.Array:
        norm = self.block.spec.norm
        return widening_linear(
            stream.x if stream.normed is None else stream.normed,
            *linear.operands(stream.x.dtype),
            norm=norm.kind if stream.normed is None else "none",
            epsilon=norm.epsilon,
            activation=activation,
            out_scale=out_scale,
            implementation=without_insisting(implementation),  # the norm may be a kernel of its own
        )

    def _linear_norm_add(
        self, x: jax.Array, linear: Float8Linear, norm: Norm | None, residual: jax.Array, implementation: Implementation
    ) -> Stream:
        operands, spec = linear.operands(x.dtype), self.block.spec
        if norm is None and spec.shard_axis is None:
            return Stream(widening_linear(x, *operands, residual=residual, implementation=implementation))
        product = widening_linear(x, *operands, implementation=implementation)
        terms = Fusion(implementation, spec.shard_axis).sum_norm(norm, product), residual
        normed, total = norm_and_sum(
            spec.norm.kind, *terms, norm_weight(residual), None, spec.norm.epsilon, implementation
        )
        return Stream(total, normed)
