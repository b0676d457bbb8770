"""The static half of one use of an op: the single parameter of its primitive."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax

from jax_ops._core.signature import Problem

if TYPE_CHECKING:
    from jax_ops._core.op import Op

Implementation = Literal["kernel", "reference"] | None


@dataclasses.dataclass(frozen=True)
class Call:
    op: "Op"
    implementation: Implementation
    attr_items: tuple[tuple[str, Any], ...]
    tree: Any  # how the flat arrays nest into the op's operands, with their lists and Nones

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={value!r}' for name, value in self.attr_items)})"

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self.attr_items)

    def operands(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return jax.tree.unflatten(self.tree, arrays)

    def problem(self, arrays: Sequence[Any]) -> Problem:
        return self.op.signature.match(self.operands(arrays), self.attrs)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.op.reference(*self.operands(arrays), **self.attrs))

    def unfused(self, *arrays: jax.Array) -> list[jax.Array]:
        assert self.op.unfused
        return jax.tree.leaves(self.op.unfused(*self.operands(arrays), **self.attrs))

    def bind(self, *arrays: jax.Array) -> list[jax.Array]:
        return self.op.primitive.bind(*arrays, call=self)
