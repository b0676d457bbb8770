"""Signatures with named axes: they check an op's operands and give the shapes of its results.

    input: Float[... E], weight: Weight[E], bias: Float[E]? -> Float[... E]

An axis is a name, a number, a formula such as `B+1`, or one run of any number of axes (`...` or `*name`).
A name may also be that of an integer attribute. `?` allows None. `*N` makes the term a list of N members;
names that occur only in lists may differ from member to member. In `[*outer L *inner]`, the attribute `axis`
says where `L` stands.

    Float            float32, float16 or bfloat16, the same wherever it occurs
    Weight           the Float type, or float32
    Mask             the Float type, or bool
    Data, Data2...   any type, the same wherever it occurs
    Index            int32 or int64; the op sees int32
    Bool, F32, U32   that type
    F8               float8, as E4M3
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import jax.numpy as jnp
import numpy as np

from jax_ops._core.gpus import Gpu

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16)))
FLOAT8 = np.dtype(jnp.float8_e4m3fn)
_FIXED = {
    "Index": np.dtype("int32"),
    "Bool": np.dtype(bool),
    "F32": np.dtype("float32"),
    "U32": np.dtype("uint32"),
    "F8": FLOAT8,
}
_FLOAT_OR = {"Weight": np.dtype("float32"), "Mask": np.dtype(bool)}
_TERM = re.compile(r"(?:(\w+): )?(\w+)\[([^]]*)\](\?)?(?:\*(\w+))?")

# What a name stands for depends on the signature's text: a size, a run's sizes, a dtype, or an attribute.
Scope = dict[str, Any]


class Shaped(Protocol):
    """An array, or its abstract value."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


Matchable = Shaped | Sequence[Shaped | None] | None


def is_run(dim: str) -> bool:
    return dim == "..." or dim.startswith("*")


def _is_formula(dim: str) -> bool:
    return not (dim.isidentifier() or is_run(dim))


@functools.cache
def _axes(dims: tuple[str, ...], rank: int, outer: int) -> list[range] | None:
    """The axes that each of `dims` covers. None if an array of this rank cannot have these dims."""
    run_length = rank - outer - sum(not is_run(dim) for dim in dims)
    axes, start = [], 0
    for dim in dims:
        count = 1
        if is_run(dim):
            count = outer if dim == "*outer" else run_length
        axes.append(range(start, start + count))
        start += count
    return axes if run_length >= 0 and start == rank else None


@dataclasses.dataclass(frozen=True, eq=False)  # two results may be spelled alike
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
    outer: int = 0  # how many axes `*outer` covers, if the term has it

    @property
    def name(self) -> str:
        return self.term.name if self.member is None else f"{self.term.name}[{self.member}]"

    @property
    def axes(self) -> list[range]:
        """For each of the term's dims, by position, the axes that it covers."""
        return _axes(self.term.dims, len(self.shape), self.outer) or []

    def find(self, dims: Sequence[str]) -> range | None:
        """The axes of the first of `dims` that this array has."""
        return next((self.axes[i] for i, dim in enumerate(self.term.dims) if dim in dims), None)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A signature matched to one call. `problem["E"]` is a size, an attribute, or a type such as "Float"."""

    operands: list[Slot]
    results: list[Slot]
    scope: Scope
    members: list[Scope]  # the scope of each member of the op's lists
    gpu: Gpu | None = None  # known once the call is lowered for CUDA

    def __getitem__(self, name: str) -> Any:
        return self.scope[name]


def _parse_terms(text: str) -> list[Term]:
    return [
        Term(name, kind, tuple(dims.split()), optional=bool(question_mark), count=count)
        for name, kind, dims, question_mark, count in _TERM.findall(text)
    ]


class Signature:
    def __init__(self, op_name: str, text: str) -> None:
        self.op_name = op_name
        operands, results = text.split("->")
        self.operands, self.results = _parse_terms(operands), _parse_terms(results)
        single = [term for term in self.operands + self.results if not term.count]
        self._shared = {dim for term in single for dim in term.dims}

    def match(self, operands: Sequence[Matchable], attrs: Mapping[str, object]) -> Problem:
        """Checks `operands`, and derives the results."""
        scope: Scope = dict(attrs)
        slots = list(self._slots(operands, scope))
        count = max((scope.get(term.count, 0) for term in self.operands), default=0)
        own: list[Scope] = [{} for _ in range(count)]
        # Formulas, Weight and Mask refer to what plain names and Float have bound, so they go second.
        for slot in slots:
            self._match_names(slot, scope, scope if slot.member is None else own[slot.member])
            if slot.term.kind not in _FLOAT_OR:
                self._match_type(slot, scope)
        members = [scope | names for names in own]
        for slot in slots:
            self._match_formulas(slot, scope if slot.member is None else members[slot.member])
            if slot.term.kind in _FLOAT_OR:
                self._match_type(slot, scope)
        results = [
            self._result(term, member, members[member] if members and member is not None else scope)
            for term in self.results
            for member in (range(scope[term.count]) if term.count else [None])
        ]
        return Problem(slots, results, scope, members)

    def _slots(self, operands: Sequence[Matchable], scope: Scope) -> Iterator[Slot]:
        for term, operand in zip(self.operands, operands, strict=True):
            for member, array in self._members(term, operand, scope):
                if array is not None:
                    slot = Slot(term, member, tuple(array.shape), np.dtype(array.dtype))
                    yield self._around_axis(slot, scope["axis"]) if "*outer" in term.dims else slot
                elif not term.optional:
                    name = term.name if member is None else f"{term.name}[{member}]"
                    raise TypeError(f"{self.op_name}: {name} must be an array, got None")

    def _members(self, term: Term, operand: Any, scope: Scope) -> Iterable[tuple[int | None, Shaped | None]]:
        """Each array of an operand, with its index if the term is a list."""
        if not term.count:
            return [(None, operand)]
        count = scope.setdefault(term.count, len(operand))
        if len(operand) != count:
            raise ValueError(f"{self.op_name}: {term.name} must have {count} members, got {len(operand)}")
        return enumerate(operand)

    def _around_axis(self, slot: Slot, axis: object) -> Slot:
        if not isinstance(axis, int) or isinstance(axis, bool):
            raise TypeError(f"{self.op_name}: axis must be an integer, got {axis!r}")
        if not -len(slot.shape) <= axis < len(slot.shape):
            raise ValueError(f"{self.op_name}: {slot.name} must have an axis {axis}, got shape {slot.shape}")
        return Slot(slot.term, slot.member, slot.shape, slot.dtype, axis % len(slot.shape))

    def _match_names(self, slot: Slot, shared: Scope, own: Scope) -> None:
        axes = _axes(slot.term.dims, len(slot.shape), slot.outer)
        fits, bound = axes is not None, []
        for dim, span in zip(slot.term.dims, axes or (), strict=False):
            if not _is_formula(dim):
                size = slot.shape[span.start : span.stop] if is_run(dim) else slot.shape[span.start]
                scope = shared if dim in self._shared or dim in shared else own
                if dim not in scope:
                    bound.append(dim)
                fits &= scope.setdefault(dim, size) == size
        if not fits:
            self._refuse_shape(slot, {name: size for name, size in (shared | own).items() if name not in bound})

    def _match_formulas(self, slot: Slot, scope: Scope) -> None:
        for dim, span in zip(slot.term.dims, slot.axes, strict=True):
            if _is_formula(dim):
                size = slot.shape[span.start]
                if (plus := re.fullmatch(r"([A-Za-z_]+)\+(\d+)", dim)) and size >= int(plus[2]):
                    scope.setdefault(plus[1], size - int(plus[2]))
                if (plus and plus[1] not in scope) or _evaluate(dim, scope) != size:
                    self._refuse_shape(slot, scope)

    def _refuse_shape(self, slot: Slot, known: Scope) -> NoReturn:
        dims = slot.term.dims
        names = dict.fromkeys(name for dim in dims for name in ([dim] if is_run(dim) else re.findall(r"\w+", dim)))
        sizes = ", ".join(f"{name} = {known[name]}" for name in names if name in known)
        wanted = f"[{', '.join(dims)}]" + (f" with {sizes}" if sizes else "")
        raise ValueError(f"{self.op_name}: {slot.name} must have shape {wanted}, got {slot.shape}")

    def _match_type(self, slot: Slot, scope: Scope) -> None:
        kind = slot.term.kind
        allowed: Sequence[np.dtype]
        if kind in _FIXED:
            allowed = [_FIXED[kind]]
        elif kind in _FLOAT_OR:
            allowed = list(dict.fromkeys([scope["Float"], _FLOAT_OR[kind]]))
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
        dtype = _FIXED[term.kind] if term.kind in _FIXED else scope[term.kind]
        return Slot(term, member, tuple(shape), dtype, len(scope["*outer"]) if "*outer" in term.dims else 0)


def _evaluate(formula: str, scope: Scope) -> int:
    if formula.isdigit():
        return int(formula)
    return scope[formula] if formula in scope else eval(formula, {"__builtins__": {}}, scope)
