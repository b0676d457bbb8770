"""Signatures with named axes: they check an op's operands and give the shapes of its results.

    input: Float[... E], weight: Weight[E], bias: Float[E]? -> Float[... E]

An axis is a name, a number, a formula such as `B+1`, or one run of any number of axes (`...` or `*name`).
A name may also be that of an integer attribute. `?` allows None. `*N` makes the term a list of N members;
names that occur only in lists may differ from member to member.

    Float            float32, float16 or bfloat16, the same wherever it occurs
    Weight           the Float type, or float32
    Data, Data2...   any type, the same wherever it occurs
    Index            int32 or int64; the op sees int32
    Bool, F32, U32   that type
"""

import dataclasses
import functools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16)))
_FIXED = {"Index": np.dtype("int32"), "Bool": np.dtype(bool), "F32": np.dtype("float32"), "U32": np.dtype("uint32")}
_TERM = re.compile(r"(?:(\w+): )?(\w+)\[([^]]*)\](\?)?(?:\*(\w+))?")

Scope = MutableMapping[str, Any]


def is_run(dim: str) -> bool:
    return dim == "..." or dim.startswith("*")


@dataclasses.dataclass(frozen=True)
class Term:
    name: str
    kind: str
    dims: tuple[str, ...]
    optional: bool
    count: str  # the name of a list's length; empty for one array


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array among the operands or results of a call."""

    term: Term
    member: int | None
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def name(self) -> str:
        return self.term.name if self.member is None else f"{self.term.name}[{self.member}]"

    @functools.cached_property
    def axes(self) -> dict[int, range]:
        """For each of the term's dims, by position, the axes that it covers."""
        extra, start, axes = len(self.shape) - len(self.term.dims), 0, {}
        for position, dim in enumerate(self.term.dims):
            axes[position] = range(start, start := start + 1 + extra * is_run(dim))
        return axes

    def find(self, dims: Sequence[str]) -> range | None:
        """The axes of the first of `dims` that this array has."""
        return next((self.axes[i] for i, dim in enumerate(self.term.dims) if dim in dims), None)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A signature matched to one call. `problem["E"]` is a size, an attribute, or a type such as "Float"."""

    operands: list[Slot]
    results: list[Slot]
    scope: Mapping[str, Any]
    members: list[Mapping[str, Any]]  # the scope of each member of the op's lists

    def __getitem__(self, name: str) -> Any:
        return self.scope[name]


class Signature:
    def __init__(self, op_name: str, text: str) -> None:
        self.op_name = op_name
        self.operands, self.results = (
            [
                Term(n, kind, tuple(dims.split()), bool(mark), count)
                for n, kind, dims, mark, count in _TERM.findall(side)
            ]
            for side in text.split("->")
        )
        single = [term for term in self.operands + self.results if not term.count]
        self._shared = {"Float", *(term.kind for term in single), *(dim for term in single for dim in term.dims)}

    def match(self, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Problem:
        """Checks `operands` (anything with a shape and a dtype, None, or a list of those), and derives the results."""
        scope = dict(attrs)
        members: list[Scope] = []

        def scope_of(member: int | None) -> Scope:
            members.extend(ChainMap({}, scope) for _ in range(len(members), (member or 0) + 1))
            return scope if member is None else members[member]

        slots = list(self._slots(operands, scope))
        # Formulas and Weight refer to what plain names and Float have bound, so they go second.
        for late in (False, True):
            for slot in slots:
                self._match_shape(slot, scope, scope_of(slot.member), late)
                if late == (slot.term.kind == "Weight"):
                    self._match_type(slot, scope if slot.term.kind in self._shared else scope_of(slot.member))
        results = [
            self._result(term, member, scope_of(member))
            for term in self.results
            for member in (range(scope[term.count]) if term.count else [None])
        ]
        return Problem(slots, results, scope, list(members))

    def _slots(self, operands: Sequence[Any], scope: Scope) -> Iterator[Slot]:
        for term, operand in zip(self.operands, operands, strict=True):
            if term.count and len(operand) != scope.setdefault(term.count, len(operand)):
                raise ValueError(
                    f"{self.op_name}: {term.name} must have {scope[term.count]} members, got {len(operand)}"
                )
            for member, array in enumerate(operand) if term.count else [(None, operand)]:
                if array is not None:
                    yield Slot(term, member, tuple(array.shape), np.dtype(array.dtype))
                elif not term.optional:
                    raise TypeError(f"{self.op_name}: {term.name} must be an array, got None")

    def _match_shape(self, slot: Slot, shared: Scope, own: Scope, late: bool) -> None:
        dims = slot.term.dims
        has_run = any(map(is_run, dims))
        fits = len(slot.shape) >= len(dims) - 1 if has_run else len(slot.shape) == len(dims)
        known = dict(own)
        for position, dim in enumerate(dims if fits else ()):
            axes = slot.axes[position]
            size = slot.shape[axes.start : axes.stop] if is_run(dim) else slot.shape[axes.start]
            scope = shared if dim in self._shared else own
            if is_run(dim) or dim.isidentifier():
                fits &= scope.setdefault(dim, size) == size
            elif late and (plus := re.fullmatch(r"([A-Za-z_]+)\+(\d+)", dim)):
                fits &= scope.setdefault(plus[1], max(0, slot.shape[axes.start] - int(plus[2]))) + int(plus[2]) == size
            elif late:
                fits &= _evaluate(dim, own) == size
        if not fits:
            names = dict.fromkeys(name for dim in dims for name in ([dim] if is_run(dim) else re.findall(r"\w+", dim)))
            sizes = ", ".join(f"{name} = {known[name]}" for name in names if name in known)
            wanted = f"[{', '.join(dims)}]" + (f" with {sizes}" if sizes else "")
            raise ValueError(f"{self.op_name}: {slot.name} must have shape {wanted}, got {slot.shape}")

    def _match_type(self, slot: Slot, scope: Scope) -> None:
        kind = slot.term.kind
        allowed: Sequence[np.dtype]
        if kind in _FIXED:
            allowed = [_FIXED[kind]]
        elif kind == "Weight":
            allowed = list(dict.fromkeys([scope["Float"], FLOATS[0]]))
        elif kind == "Float" and kind not in scope and slot.dtype not in FLOATS:
            allowed = FLOATS
        else:
            allowed = [scope.setdefault(kind, slot.dtype)]
        if slot.dtype not in allowed:
            wanted = "int32 or int64" if kind == "Index" else " or ".join(map(str, allowed))
            why = " like the other arrays" if kind in scope else ""
            raise TypeError(f"{self.op_name}: {slot.name} must be {wanted}{why}, got {slot.dtype}")

    def _result(self, term: Term, member: int | None, scope: Scope) -> Slot:
        shape: list[int] = []
        for dim in term.dims:
            sizes = scope[dim] if is_run(dim) else [_evaluate(dim, scope)]
            if any(not isinstance(size, int) or isinstance(size, bool) for size in sizes):
                raise TypeError(f"{self.op_name}: {dim} must be an integer, got {sizes[0]!r}")
            if min(sizes, default=0) < 0:
                raise ValueError(f"{self.op_name}: {dim} must not be negative, got {sizes[0]}")
            shape += sizes
        return Slot(term, member, tuple(shape), _FIXED[term.kind] if term.kind in _FIXED else scope[term.kind])


def _evaluate(formula: str, scope: Mapping[str, Any]) -> Any:
    return scope[formula] if formula in scope else eval(formula, {"__builtins__": {}}, scope)
