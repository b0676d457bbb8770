"""Random data and timers for rows written in JAX."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.timing import DEVICE_LOOP, Run, Timer, calls_in_a_run, input_sets

UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}  # for checks: they compile quickly

# Arrays are cut from one pool of normal values, since compiling a generator for each shape takes most of a second.
_POOL_SIZE = 2**21 - 9  # a prime, so that no two rows of an array are the same
_rng = np.random.default_rng(0)


@functools.cache
def _pool(scale: float, dtype: Any) -> tuple[np.ndarray, jax.Array]:
    values = (scale * _rng.standard_normal(2 * _POOL_SIZE, np.float32)).astype(dtype)
    with jax.ensure_compile_time_eval():
        return values, jax.device_put(values)


@functools.partial(jax.jit, static_argnums=2)
def _tiled(pool: jax.Array, start: int, shape: tuple[int, ...]) -> jax.Array:
    places = start + jax.lax.iota(jnp.uint32, math.prod(shape)) % _POOL_SIZE
    return pool.at[places].get(mode="promise_in_bounds").reshape(shape)


def rand(*shape: int, scale: float = 1.0, dtype: Any = jnp.bfloat16) -> jax.Array:
    """Fresh normal values. A large array is made on the device."""
    (on_host, on_device), start, size = _pool(scale, dtype), int(_rng.integers(_POOL_SIZE)), math.prod(shape)
    if size > _POOL_SIZE:
        return _tiled(on_device, start, shape)
    return jax.device_put(on_host[start : start + size].reshape(shape).copy())


def offsets(lengths: Sequence[int]) -> jax.Array:
    return jnp.asarray(np.cumsum([0, *lengths], dtype=np.int32))


def repeat(function: Callable[[], Any]) -> Run:
    """For a `Timer` of one's own: `function` starts JAX work and returns its arrays."""

    def run(times: int) -> None:
        for _ in range(times):
            result = function()
        jax.block_until_ready(result)

    return run


def call_timer(
    function: Callable[..., Any], *args: Any, twin: Callable[..., Any] | None = None, tolerance: float = 0.06
) -> Timer:
    """The wall-clock time of `jit(function)(*args)`, dispatch included: for whole models."""
    jitted = jax.jit(function)
    result = jax.block_until_ready(jitted(*args))
    return Timer(lambda: repeat(lambda: jitted(*args)), facts=_check(result, twin, args, tolerance) if twin else {})


def op_timer(
    function: Callable[..., Any],
    make_args: Callable[[], Sequence[Any]],
    *,
    shared: Sequence[Any] = (),
    donate: Mapping[int, int] | None = None,
    twin: Callable[..., Any] | None = None,
    twin_covers: Callable[[Any], Any] = lambda result: result,
    tolerance: float = 2**-6,
    calls: int | None = None,
    facts: Mapping[str, Any] | None = None,
) -> Timer:
    """The device time of `function(*make_args(), *shared)`, from many calls in one program on rotating inputs.

    Args:
        make_args: Makes one set of arrays, or pytrees of arrays, on the device.
        shared: Arguments that every call reads, such as weights.
        donate: The arguments that results are written into, as `{argument position: result position}`.
        twin: What the result must equal, to within `tolerance` times its largest value.
        twin_covers: Picks the part of the result that `twin` computes, where the whole would be too large for it.
        calls: How many calls the program holds. Give a small number for an op that is slow to compile.
    """
    donate, args = donate or {}, make_args()
    covered = jax.jit(lambda *arguments: twin_covers(function(*arguments)))
    checked = _check(covered(*args, *shared), twin, (*args, *shared), tolerance) if twin else {}
    calls = calls or calls_in_a_run(_nbytes((args, shared, jax.eval_shape(function, *args, *shared))))
    sets = min(calls, input_sets(_nbytes(args)))
    program = jax.jit(functools.partial(_many_calls, function, donate), donate_argnums=0)

    def load() -> Run:
        inputs = [dict(enumerate([*make_args(), *shared])) for _ in range(sets)]
        buffers = [{i: jax.tree.map(jnp.copy, arguments.pop(i)) for i in donate} for arguments in inputs]
        # Each call has parameters of its own, so XLA cannot see that they repeat and merge the calls.
        inputs = [inputs[call % sets] for call in range(calls)]

        def step() -> jax.Array:
            nonlocal buffers
            buffers, witness = program(buffers, inputs)
            return witness

        return repeat(step)

    del args
    load()(1)
    return Timer(load, calls, loop=DEVICE_LOOP, facts={**(facts or {}), **checked})


def _many_calls(
    function: Callable[..., Any], donate: Mapping[int, int], buffers: list[Any], inputs: list[dict[int, Any]]
) -> tuple[list[Any], jax.Array]:
    buffers, fresh = list(buffers), []
    for call, arguments in enumerate(inputs):
        arguments = arguments | buffers[call % len(buffers)]
        # The barrier makes XLA compute the whole result, though one value of it is all that is read.
        results = jax.lax.optimization_barrier(function(*(arguments[i] for i in range(len(arguments)))))
        results = results if isinstance(results, tuple) else (results,)
        buffers[call % len(buffers)] = {argument: results[result] for argument, result in donate.items()}
        fresh += jax.tree.leaves([result for i, result in enumerate(results) if i not in donate.values()])
    corners = [x[(0,) * x.ndim].astype(jnp.float32) for x in fresh if x.size]
    return buffers, functools.reduce(operator.add, corners, jnp.zeros(()))


def _nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _check(result: Any, twin: Callable[..., Any], args: Sequence[Any], tolerance: float) -> dict[str, Any]:
    def largest_difference(result: Any, *args: Any) -> jax.Array:
        return jnp.array(jax.tree.leaves(jax.tree.map(_relative_difference, result, twin(*args)))).max()

    return judge_difference(float(jax.jit(largest_difference, compiler_options=UNTUNED)(result, *args)), tolerance)


def judge_difference(difference: float, tolerance: float) -> dict[str, Any]:
    """A timer's facts, from the largest difference to the twin as a share of its largest value."""
    if difference <= tolerance:
        return {"off_twin": round(difference, 4)}
    return {"error": f"differs from the twin by {difference:.3g} of its largest value; {tolerance:.3g} is allowed"}


def _relative_difference(actual: jax.Array, expected: jax.Array) -> jax.Array:
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return jnp.any(actual != expected).astype(jnp.float32)
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    difference = jnp.where(actual == expected, 0, jnp.nan_to_num(abs(actual - expected), nan=jnp.inf))
    return difference.max(initial=0) / abs(expected).max(initial=1e-30, where=abs(expected) < 1e30)
