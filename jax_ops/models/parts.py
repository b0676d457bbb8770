"""The smallest modules. Each computes in the type of its input, whatever type its weights have."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_ops._core import Implementation
from jax_ops.models.spec import NormSpec
from jax_ops.ops.dropout import drop, seeds_of_rows
from jax_ops.ops.linear.forward import linear
from jax_ops.ops.norm import norm_of_kind

Param = nnx.Param[jax.Array]


@dataclasses.dataclass(frozen=True)
class Initializer:
    """Makes new weights. Without `rngs` they are only shapes, for a checkpoint to fill."""

    rngs: nnx.Rngs | None
    dtype: DTypeLike
    deviation: float

    def normal(self, *shape: int) -> Param:
        if self.rngs is None:
            return self._outline(shape)
        return nnx.Param(self.deviation * jax.random.normal(self.rngs.params(), shape, self.dtype))

    def full(self, value: float, *shape: int) -> Param:
        return self._outline(shape) if self.rngs is None else nnx.Param(jnp.full(shape, value, self.dtype))

    def _outline(self, shape: tuple[int, ...]) -> Param:
        return nnx.Param(jax.ShapeDtypeStruct(shape, self.dtype))  # type: ignore[arg-type]


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, new: Initializer, *, bias: bool = True) -> None:
        self.weight = new.normal(outputs, inputs)
        self.bias = new.full(0, outputs) if bias else None

    def operands(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
        return self.weight[...].astype(dtype), None if self.bias is None else self.bias[...].astype(dtype)

    def __call__(self, x: jax.Array, activation: str | None = None, implementation: Implementation = None) -> jax.Array:
        return linear(x, *self.operands(x.dtype), activation=activation, implementation=implementation)


class Norm(nnx.Module):
    def __init__(self, size: int, spec: NormSpec, new: Initializer) -> None:
        self.spec = spec
        self.weight = new.full(1 - spec.offset, size)
        self.bias = new.full(0, size) if spec.bias else None

    def operands(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
        weight = self.weight[...]
        if self.spec.offset:
            weight = weight.astype(jnp.float32) + self.spec.offset
        return weight.astype(dtype), None if self.bias is None else self.bias[...].astype(dtype)

    def wide_operands(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
        """For the ops that take float32 weights beside an input of `dtype`, so that none is rounded."""
        return self.operands(dtype if self.weight.dtype == dtype and not self.spec.offset else jnp.float32)

    def without_offset(self) -> "Norm":
        """An equal norm, whose weight the kernels can read as it is."""
        if not self.spec.offset:
            return self
        twin = nnx.clone(self)
        twin.spec, twin.weight = dataclasses.replace(self.spec, offset=0.0), nnx.Param(self.operands(jnp.float32)[0])
        return twin

    def __call__(self, x: jax.Array, implementation: Implementation = None) -> jax.Array:
        return norm_of_kind(self.spec.kind, x, *self.wide_operands(x.dtype), self.spec.epsilon, implementation)


class Dropout(NamedTuple):
    """One draw of dropout for `[T, E]`. Without `row_seeds` it drops nothing."""

    row_seeds: jax.Array | None = None
    rate: float = 0.0

    @classmethod
    def draw(cls, rows: int, rate: float, key: jax.Array | None) -> Self:
        if key is None or not rate:
            return cls()
        return cls(seeds_of_rows(jax.random.bits(key, (), jnp.uint32), jnp.arange(rows)), float(rate))

    @property
    def drops(self) -> bool:
        return self.row_seeds is not None

    def __call__(self, x: jax.Array) -> jax.Array:
        return drop(x, self.row_seeds, self.rate)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    return Dropout.draw(len(x), rate, key)(x)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
