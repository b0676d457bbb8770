"""Divides a program into runs of chainable kernels, and computes each run by one call."""

from collections.abc import Callable

import jax

from jax_ops._core.chain_call import call_merged, updates
from jax_ops._core.chain_steps import Program, Step, Value

PLATFORMS = ("cuda",)  # a CPU would gain nothing; the tests add it


def evaluate(program: Program, *arrays: jax.Array) -> list[jax.Array | None]:
    for value, array in zip(program.inputs, arrays, strict=True):
        value.array = array
    last_read = {value: position for position, step in enumerate(program.steps) for value in step.operands}
    last_read |= dict.fromkeys(program.outputs, len(program.steps))

    def is_read_from(position: int) -> Callable[[Value], bool]:
        return lambda value: last_read.get(value, -1) >= position

    run = _Run(program.platform)
    for position, step in enumerate(program.steps):
        if run.must_end_before(step):
            run.compute(is_read_from(position))
            run = _Run(program.platform)
        if not run.take(step):
            step.compute()  # it needs nothing of the run, so it goes first
    run.compute(is_read_from(len(program.steps)))
    return [value.array for value in program.outputs]


class _Run:
    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._kernels: list[Step] = []
        self._reshapes: list[Step] = []
        self._sources: dict[Value, Value] = {}  # {each value that the run makes: the kernel's result that holds it}
        self._read: set[Value] = set()
        self._updated: set[Value] = set()

    def must_end_before(self, step: Step) -> bool:
        if step.problem is None:
            return not step.only_reshapes and any(value in self._sources for value in step.operands)
        assert step.call.op.chainable
        slots = zip(step.problem.operands, step.operands, strict=True)
        read_early = [value for slot, value in slots if slot.term.name not in step.call.op.chainable.awaited]
        updated = updates(step).values()
        if any(value in self._sources for value in (*read_early, *updated)):
            return True
        # An array that is updated in place and also read as it was needs a copy, which XLA makes between calls.
        return not (self._read.isdisjoint(updated) and self._updated.isdisjoint(step.operands))

    def take(self, step: Step) -> bool:
        if step.problem is not None:
            self._kernels.append(step)
            self._sources |= {result: result for result in step.results}
            self._read.update(step.operands)
            self._updated.update(updates(step).values())
            return True
        if step.only_reshapes and step.operands[0] in self._sources:
            self._reshapes.append(step)
            self._sources[step.results[0]] = self._sources[step.operands[0]]
            return True
        return False

    def compute(self, is_read_later: Callable[[Value], bool]) -> None:
        if len(self._kernels) == 1:
            self._kernels[0].compute()
        elif self._kernels:
            wanted = {source for value, source in self._sources.items() if is_read_later(value)}
            call_merged(self._kernels, self._sources, wanted, self._platform)
        for step in self._reshapes:
            if step.operands[0].array is not None:
                step.compute()
