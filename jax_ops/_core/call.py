"""The static half of one use of an op: the single parameter of its primitive."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax

from jax_ops._core.signature import Problem, Slot

if TYPE_CHECKING:
    from jax_ops._core.op import Op

Implementation = Literal["kernel", "reference"] | None


@dataclasses.dataclass(frozen=True)
class Call:
    op: "Op"
    implementation: Implementation
    attr_items: tuple[tuple[str, Any], ...]
    tree: Any  # how the flat arrays nest into the op's operands, with their lists and Nones
    # The vmap axes that fold into none of the op's own, outermost first: for each, which arrays lead with it.
    loops: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        items = [*self.attr_items, ("loops", self.loops)] if self.loops else self.attr_items
        return f"({', '.join(f'{name}={value!r}' for name, value in items)})"

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self.attr_items)

    @property
    def independent(self) -> list[list[str]]:
        return [[f"loop{depth}"] for depth in range(len(self.loops), 0, -1)] + self.op.independent

    @property
    def body(self) -> "Call":
        """One turn of the outermost loop."""
        return dataclasses.replace(self, loops=self.loops[1:])

    @property
    def loop_axes(self) -> tuple[int | None, ...]:
        """The outermost loop, as `in_axes` for `vmap`."""
        return tuple(0 if mapped else None for mapped in self.loops[0])

    def operands(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return jax.tree.unflatten(self.tree, arrays)

    def problem(self, arrays: Sequence[Any]) -> Problem:
        if not self.loops:
            return self.op.signature.match(self.operands(arrays), self.attrs)
        mapped, (dim,) = self.loops[0], self.independent[0]
        size = arrays[mapped.index(True)].shape[0]
        turn = self.body.problem(
            [jax.ShapeDtypeStruct(x.shape[m:], x.dtype) for x, m in zip(arrays, mapped, strict=True)]
        )

        def stacked(slot: Slot) -> Slot:
            term = dataclasses.replace(slot.term, dims=(dim, *slot.term.dims))
            return dataclasses.replace(slot, term=term, shape=(size, *slot.shape))

        operands = [stacked(slot) if m else slot for slot, m in zip(turn.operands, mapped, strict=True)]
        return dataclasses.replace(turn, operands=operands, results=list(map(stacked, turn.results)))

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        return self._apply(self.op.reference, *arrays)

    def unfused(self, *arrays: jax.Array) -> list[jax.Array]:
        return self._apply(self.op.unfused, *arrays)

    def _apply(self, function: Any, *arrays: jax.Array) -> list[jax.Array]:
        if self.loops:
            return jax.vmap(functools.partial(self.body._apply, function), self.loop_axes)(*arrays)
        return jax.tree.leaves(function(*self.operands(arrays), **self.attrs))

    def bind(self, *arrays: jax.Array) -> list[jax.Array]:
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
        meshes = [mesh for mesh in meshes if not mesh.empty]
        may_be_auto = not meshes or any(mesh.auto_axes for mesh in meshes)
        primitive = self.op.primitive if may_be_auto else self.op.primitive_without_devices
        return primitive.bind(*arrays, call=self)
