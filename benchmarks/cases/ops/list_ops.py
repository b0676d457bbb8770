"""The list ops on 64 members, at the sizes of a step of batched decoding, and on enough data to fill the memory bus.

The members have eight different lengths, because XLA tunes the twin's products for seconds for each new shape.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.harness import Row, Timer
from benchmarks.harness.jax_side import call_timer, rand, repeat
from benchmarks.harness.sizes import sized
from benchmarks.harness.timing import DEVICE_LOOP, Run

LENGTHS = sized([37, 90, 141, 200, 263, 384, 515, 770] * 8, [3, 8])
KV_HEADS, GROUP, SIZE = sized((2, 16, 128), (1, 2, 8))  # ChatGLM2's, the model that these ops were first made for
WIDE = sized(32, 1)
IMPLEMENTATIONS = {"jax_ops-kernel": "kernel", "jax_ops": None, "jax_ops-reference": "reference"}


def _each(*shape: int | None, scale: float = 1.0) -> list[jax.Array]:
    """One array for each length, which takes the place of None."""
    return [rand(*(length if size is None else size for size in shape), scale=scale) for length in LENGTHS]


def _causal_masks() -> list[jax.Array]:
    return [~jnp.tri(length, dtype=bool) for length in LENGTHS]


def _appending() -> list[Any]:
    return [_each(KV_HEADS, None, SIZE), _each(KV_HEADS, 1, SIZE), jnp.array(LENGTHS) // 2]


class Case(NamedTuple):
    make_args: Callable[[], list[Any]]
    options: dict[str, Any] | None = None
    memory_bound: bool = True
    unequal: bool = False  # whether this is the row on which the op has to beat its twin threefold


CASES = {
    "split_batch": Case(lambda: [rand(len(LENGTHS), 16 * WIDE, 32 * WIDE)], {"axis": 0}),
    "split_batch:last-axis": Case(lambda: [rand(16 * WIDE, 32 * WIDE, len(LENGTHS))]),
    "cat_batch": Case(lambda: [_each(1, 16 * WIDE, 32 * WIDE)], {"axis": 0}),
    "cat_batch:last-axis": Case(lambda: [_each(16 * WIDE, 32 * WIDE, 1)]),
    "cat_direct_batch": Case(_appending, {"axis": 1}, unequal=True),
    "mul_batch": Case(lambda: [_each(KV_HEADS, GROUP, None)], {"v": -1.0}, unequal=True),
    "mul_batch:large": Case(lambda: [_each(WIDE, SIZE, None)], {"v": -1.0}),
    "softmax_batch": Case(lambda: [_each(KV_HEADS, GROUP, None)], unequal=True),
    "softmax_batch:large": Case(lambda: [_each(WIDE, SIZE, None)]),
    "matmul_batch": Case(lambda: [_each(KV_HEADS, GROUP, None), _each(KV_HEADS, None, SIZE)], unequal=True),
    "matmul_transb_batch": Case(lambda: [_each(KV_HEADS, GROUP, SIZE), _each(KV_HEADS, None, SIZE)], unequal=True),
    "attention_batch": Case(
        lambda: [_each(KV_HEADS * GROUP, 1, SIZE), _each(KV_HEADS, None, SIZE), _each(KV_HEADS, None, SIZE)],
        {"group": GROUP},
        unequal=True,
    ),
    "attention_batch:large": Case(lambda: [_each(WIDE, 1, SIZE), _each(WIDE, None, SIZE), _each(WIDE, None, SIZE)]),
    "attention_batch:prefill": Case(
        lambda: [*(_each(heads, None, SIZE) for heads in (4 * KV_HEADS, KV_HEADS, KV_HEADS)), _causal_masks()],
        {"group": 4},
        memory_bound=False,
    ),
}


def rows() -> Iterator[Row]:
    for name, who in itertools.product(CASES, IMPLEMENTATIONS):
        yield Row(f"op/{name}/{who}", _timer, name, IMPLEMENTATIONS[who])


def _timer(name: str, implementation: str | None) -> Timer:
    """Times a loop on the device. Passing hundreds of arrays to each call would time the host instead."""
    case, in_place = CASES[name], name == "cat_direct_batch"
    op = functools.partial(getattr(jax_ops, name.partition(":")[0]), **(case.options or {}))
    function, twin = (functools.partial(op, implementation=how) for how in (implementation, "reference"))
    # XLA records a loop's body as a CUDA graph only if it has five kernels or more, as any model's step has.
    steps, calls_in_step = sized((100, 4) if case.unequal else (40, 1), (2, 2))

    def step(_: int, state: Any) -> Any:
        args, kept = state[0], []
        for _ in range(calls_in_step):
            args = jax.lax.optimization_barrier(args)  # or XLA would merge the calls and hoist them out of the loop
            results = function(*args)
            if in_place:
                args = [results[0], *args[1:]]
            else:
                kept.append(results)
        return args, kept

    program = jax.jit(lambda state: jax.lax.fori_loop(0, steps, step, state), donate_argnums=0)

    def load() -> Run:
        args = case.make_args()
        state = (args, jax.tree.map(jnp.zeros_like, [] if in_place else [results] * calls_in_step))

        def run() -> Any:
            nonlocal state
            state = program(state)
            return state

        return repeat(run)

    args = case.make_args()
    results = jax.eval_shape(function, *args)
    moved = jax.tree.leaves([args[1]] * 2 if in_place else [args, results])
    facts: dict[str, Any] = {"bytes": sum(x.size * x.dtype.itemsize for x in moved), "memory_bound": case.memory_bound}
    facts |= {"members": len(LENGTHS)} if case.unequal else {}
    facts |= call_timer(function, *args, twin=twin, tolerance=2**-6).facts if implementation == "kernel" else {}
    load()(1)
    return Timer(load, steps * calls_in_step, loop=DEVICE_LOOP, facts=facts)
