"""Keeps an op's independent axes sharded, on every kind of mesh axis.

Explicit axes are known while tracing, so they become a `shard_map`. Auto axes are known only to the
compiler, which asks through `custom_partitioning`. On Manual axes the op already sees one shard.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._core.call import Call
from jax_ops._core.signature import Problem

Function = Callable[..., list[jax.Array]]
Cut = dict[int, int]  # one way to divide the work: {position among operands and results: the axis to divide}


def result_types(*operands: ShapedArray, call: Call) -> list[ShapedArray]:
    """Abstract evaluation. Results derive from an operand so that they keep its mesh and varying axes."""
    like = operands[0]
    return [
        like.update(shape=slot.shape, dtype=slot.dtype, weak_type=False, sharding=like.sharding.update(spec=P()))
        for slot in call.problem(operands).results
    ]


def apply(function: Function, call: Call, problem: Problem, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """`function(*arrays)`, shard by shard over the Explicit axes."""
    shardings = [jax.typeof(x).sharding for x in arrays]
    sharded = [sharding for sharding in shardings if any(sharding.spec)]
    if not sharded:
        return function(*_varying_alike(arrays))
    mesh = sharded[0].mesh
    plan = _plan(call, problem, mesh, [sharding.spec for sharding in shardings])
    local = plan.summing(lambda *shards: function(*_varying_alike(shards)))
    arrays = [jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, plan.operands, strict=True)]
    explicit = frozenset(mesh.explicit_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=plan.operands, out_specs=plan.results, axis_names=explicit)(*arrays)


def has_auto_axes(context: "mlir.AxisContext") -> bool:
    """Whether the program that is being lowered leaves its division over several devices to the compiler."""
    # custom_partitioning cannot read the shardings inside a partly manual shard_map; the compiler gathers there.
    mesh = getattr(context, "abstract_mesh", None)
    return mesh is not None and bool(mesh.auto_axes) and getattr(context, "num_devices", 1) > 1


def partitioned(kernel: Function, call: Call, problem: Problem) -> Function:
    """`kernel`, with the rule by which the compiler divides it over the Auto axes."""

    def partition(
        mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], results: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[Mesh, Function, list[NamedSharding], tuple[NamedSharding, ...]]:
        plan = _plan(call, problem, mesh, [operand.sharding.spec for operand in operands])
        result_shardings = [NamedSharding(mesh, spec) for spec in plan.results]
        operand_shardings = tuple(NamedSharding(mesh, spec) for spec in plan.operands)
        return mesh, plan.summing(kernel), result_shardings, operand_shardings

    rule, factor_sizes = _propagation_rule(call, problem)
    function = custom_partitioning(lambda *arrays: kernel(*arrays))
    function.def_partition(partition, sharding_rule=rule, **factor_sizes)
    return function


def _varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    # The transpose of this cast is what sums a replicated weight's gradient over the shards.
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(sorted(union - own)), to="varying") if union - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]


def _cuts(call: Call, problem: Problem) -> Iterator[tuple[Cut, int]]:
    """Each way to divide the work, with the most pieces that it allows."""
    slots = problem.operands + problem.results
    for dims in call.independent:
        found = {position: axes for position, slot in enumerate(slots) if (axes := slot.find(dims)) is not None}
        for depth in range(min(map(len, found.values()), default=0)):
            cut = {position: axes[depth] for position, axes in found.items()}
            if (pieces := math.gcd(*(slots[position].shape[axis] for position, axis in cut.items()))) > 1:
                yield cut, pieces


class _Plan(NamedTuple):
    operands: tuple[P, ...]
    results: list[P]
    sums: list[tuple[str, ...]]  # for each result, the mesh axes over which a shard holds only a partial sum

    def summing(self, function: Function) -> Function:
        return lambda *shards: [
            jax.lax.psum(x, axes) if axes else x for x, axes in zip(function(*shards), self.sums, strict=True)
        ]


def _plan(call: Call, problem: Problem, mesh: Mesh | AbstractMesh, given: Sequence[P]) -> _Plan:
    """Keeps the sharding that the operands have on independent axes, and replicates the rest."""
    count = len(problem.operands)
    specs: list[list[tuple[str, ...] | None]] = [
        [None] * len(slot.shape) for slot in problem.operands + problem.results
    ]
    sums: list[tuple[str, ...]] = [()] * len(problem.results)
    used: set[str] = set()
    for cut, pieces in _cuts(call, problem):
        entries = [given[at][axis] for at, axis in cut.items() if at < count and axis < len(given[at])]
        for entry in filter(None, entries):
            names = (entry,) if isinstance(entry, str) else entry
            if used.isdisjoint(names) and pieces % math.prod(mesh.shape[name] for name in names) == 0:
                used.update(names)
                for position, axis in cut.items():
                    specs[position][axis] = names
                sums = [axes if count + i in cut else axes + names for i, axes in enumerate(sums)]
                break
    return _Plan(tuple(P(*spec) for spec in specs[:count]), [P(*spec) for spec in specs[count:]], sums)


def _propagation_rule(call: Call, problem: Problem) -> tuple[str, dict[str, int]]:
    """Shardy's einsum-like rule, in which only the axes of one cut share a factor."""
    slots = problem.operands + problem.results
    factors = [[f"own{i}_{axis}" for axis in range(len(slot.shape))] for i, slot in enumerate(slots)]
    sizes = {}
    for number, (cut, pieces) in enumerate(_cuts(call, problem)):
        rests = {position: slots[position].shape[axis] // pieces for position, axis in cut.items()}
        if 1 not in rests.values():
            sizes[f"cut{number}"] = pieces
        for position, axis in cut.items():
            if rests[position] == 1:
                factors[position][axis] = f"cut{number}"
            elif rests[position]:
                sizes[factors[position][axis]] = rests[position]
                factors[position][axis] = f"(cut{number} {factors[position][axis]})"
    terms = [" ".join(array) for array in factors]
    count = len(problem.operands)
    return f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}", sizes
