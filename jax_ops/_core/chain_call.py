"""Writes a run of kernels as one custom call, in the form that ffi/common/chain_handlers.cc reads."""

import dataclasses
import hashlib
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_ops._core import chain_plan, lowering
from jax_ops._core.call import Call
from jax_ops._core.chain_steps import Step, Value
from jax_ops._core.signature import FLOAT8

# As `Type` in ffi/common/tensor.h numbers them. Chainable ops have float results, and scratch memory of bytes.
_TYPES = {
    np.dtype(jnp.float32): 0,
    np.dtype(jnp.float16): 1,
    np.dtype(jnp.bfloat16): 2,
    np.dtype(jnp.uint8): 6,
    FLOAT8: 7,
}


@dataclasses.dataclass
class _Launch:
    """A step as its handler gets it."""

    step: Step
    operands: list[Value | None]
    scratch: Value | None

    @property
    def writes(self) -> list[Value]:
        return [*self.step.results, self.scratch] if self.scratch else self.step.results


def updates(step: Step) -> dict[Value, Value]:
    """`{result: operand}` where the handler needs the two in one buffer, as for a cache."""
    assert step.problem and step.call.op.chainable
    return {
        step.results[result]: step.operands[operand]
        for operand, result in lowering.aliased_results(step.call, step.problem).items()
        if step.problem.operands[operand].term.name != step.call.op.chainable.overwrites
    }


def call_merged(
    steps: Sequence[Step], sources: Mapping[Value, Value], wanted: Collection[Value], platform: str
) -> None:
    """Computes the `wanted` results of `steps`. `sources` maps these results, and reshapes of them, to the former."""
    launches = _launches(steps, platform)
    updated = {result: operand for step in steps for result, operand in updates(step).items()}
    results = [*updated, *(x for step in steps for x in step.results if x in wanted and x not in updated)]
    read = [x for launch in launches for x in launch.operands if x and x not in sources and x not in updated.values()]
    outside = dict.fromkeys(x.within[0] if x.within else x for x in read)
    operands = [*updated.values(), *outside]

    sizes = {value: value.bytes for launch in launches for value in launch.writes}
    buffers = chain_plan.plan([_access(launch, sources) for launch in launches], sizes, set(results))
    tensors = _Tensors(operands, results, buffers, sources)
    kinds: dict[Call, int] = {}
    words: list[int] = []
    for launch in launches:
        words.append(kinds.setdefault(launch.step.call, len(kinds)))
        for values in (launch.operands, launch.step.results):
            words += [len(values), *map(tensors.number, values)]
        words.append(tensors.number(launch.scratch))

    attrs = {
        f"kind{kind}": {"handler": call.op.name, **lowering.without_none(call.attrs)} for call, kind in kinds.items()
    }
    views, avals = tensors.views(), [(value.aval.shape, value.aval.dtype) for value in (*operands, *results)]
    fingerprint = hashlib.sha256(repr((words, views.tolist(), attrs, avals)).encode()).hexdigest()
    arrays = lowering.call_handler(
        "chain",
        [value.aval for value in results],
        [value.array for value in operands],
        {"steps": np.array(words, np.int64), "views": views, "kinds": len(kinds), "fingerprint": fingerprint, **attrs},
        aliases={position: position for position in range(len(updated))},
        workspace_bytes=chain_plan.workspace_bytes(buffers),
    )
    for value, array in zip(results, arrays, strict=True):
        value.array = array


def _launches(steps: Sequence[Step], platform: str) -> list[_Launch]:
    prepared: dict[tuple[object, ...], list[Value | None]] = {}
    launches = []
    for step in steps:
        call = step.call
        key = (call, *(value.aval if value.array is None else value for value in step.operands))
        if key not in prepared:  # layers share their schedule
            prepared[key] = _prepare(step, platform)
        operands = jax.tree.leaves(call.operands(step.operands), is_leaf=lambda x: x is None)
        launches.append(_Launch(step, operands + prepared[key], _scratch(step, platform)))
    return launches


def _prepare(step: Step, platform: str) -> list[Value | None]:
    """Of an operand that the run makes, `Op.prepare` sees only the shape and the type."""
    call = step.call
    arrays = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if x.array is None else x.array for x in step.operands]
    further = call.op.prepare(platform, *call.operands(arrays), **call.attrs)
    return [None if array is None else Value(jax.typeof(array), array) for array in further]


def _scratch(step: Step, platform: str) -> Value | None:
    assert step.problem
    workspace = step.call.op.workspace
    # Of just the size that a plain call gets, since a kernel may divide its work by that.
    return Value(ShapedArray((max(1, workspace(step.problem, platform)),), np.dtype(np.uint8))) if workspace else None


def _operand_named(step: Step, name: str | None) -> Value | None:
    assert step.problem
    slots = zip(step.problem.operands, step.operands, strict=True)
    return next((value for slot, value in slots if slot.term.name == name), None)


def _access(launch: _Launch, sources: Mapping[Value, Value]) -> chain_plan.Access[Value]:
    step = launch.step
    assert step.call.op.chainable
    reads = [sources[value] for value in step.operands if value in sources]
    overwritable = _operand_named(step, step.call.op.chainable.overwrites)
    return chain_plan.Access(reads, launch.writes, sources.get(overwritable) if overwritable else None)


class _Tensors:
    """Numbers the call's operands, its results, its workspace, and then views of those."""

    def __init__(
        self,
        operands: Sequence[Value],
        results: Sequence[Value],
        buffers: Mapping[Value, chain_plan.Buffer[Value]],
        sources: Mapping[Value, Value],
    ) -> None:
        self._numbers = {value: number for number, value in enumerate([*operands, *results])}
        self._workspace = len(operands) + len(results)
        self._buffers, self._sources = buffers, sources
        self._views: dict[tuple[int, ...], int] = {}

    def number(self, value: Value | None) -> int:
        if value is None:
            return -1
        if value in self._numbers:
            return self._numbers[value]
        if value.within:
            base, offset = self._numbers[value.within[0]], value.within[1]
        else:
            buffer = self._buffers[self._sources.get(value, value)]
            base, offset = self._workspace if buffer.result is None else self._numbers[buffer.result], buffer.offset
        shape, dtype = value.aval.shape, value.aval.dtype
        view = (base, offset, _TYPES[dtype], dtype.itemsize, len(shape), *shape)
        return self._views.setdefault(view, self._workspace + 1 + len(self._views))

    def views(self) -> np.ndarray:
        return np.array([word for view in self._views for word in view], np.int64)
